import math
import random
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastgrpo.config import load_config
from fastgrpo.core.textfiles import read_records
from fastgrpo.tracking.alerts import AlertRules

# SmolLM2-135M-Instruct on chain_sum with the CPU defaults: held-out accuracy rose, and nothing went wrong.
HEALTHY = read_records(Path(__file__).with_name("healthy_run.jsonl"))
CALM = {
    "accuracy": 0.5,
    "reward": 0.7,
    "signal": 0.5,
    "format": 1.0,
    "reward/format": 1.0,
    "truncated": 0.0,
    "length": 40.0,
    "entropy": 1.0,
    "loss": 1e-8,
}
CONFIG = load_config()


def steps(count, **changes):
    """A change to None leaves the metric out."""
    return [{key: value for key, value in (CALM | changes).items() if value is not None}] * count


def alerts_of(rows, config=CONFIG):
    monitor = AlertRules(config)
    alerts = [alert for step, row in enumerate(rows, 1) for alert in monitor.observe(step, row)]
    resolved = config.resolved()
    for alert in alerts:
        settings = re.findall(r"\b(model|task|prompt|rollout|train)\.(\w+)", alert.text)
        assert all(key in resolved[section] for section, key in settings), alert.text
        assert settings or alert.kind == "milestone"
    return alerts


def warnings_of(rows, config=CONFIG):
    return [alert for alert in alerts_of(rows, config) if alert.level == "warning"]


def test_a_real_healthy_run_gets_notes_and_no_warning():
    alerts = alerts_of(HEALTHY)
    assert {alert.level for alert in alerts} == {"info"}
    assert [alert.title for alert in alerts if alert.kind == "milestone"][:3] == [
        f"Reward reached {mark}" for mark in (0.25, 0.5, 0.75)
    ]
    assert [alert.step for alert in alerts if alert.kind == "high_kl_with_gain"] == [20]


@pytest.mark.parametrize("seed", range(8))
def test_the_noise_of_a_long_plateau_raises_no_warning(seed):
    plateau = random.Random(seed).choices(HEALTHY[30:], k=300)
    assert warnings_of(HEALTHY + plateau) == []


@pytest.mark.parametrize(
    ("changes", "said", "unsaid"),
    [
        ({"accuracy": 0.0}, ["all wrong", "task.params"], "cut off"),
        ({"accuracy": 1.0}, ["all right", "task.curriculum"], "all wrong"),
        ({"accuracy": 0.5}, ["always solved or never", "rollout.temperature"], "all wrong"),
        (
            {"accuracy": 0.0, "truncated": 1.0, "format": 0.0, "reward/format": 0.1},
            ["100% of completions are cut off at 16", "rollout.max_tokens"],
            "no tags",
        ),
        ({"accuracy": 0.0, "format": 0.0, "reward/format": 0.0}, ["no tags", "prompt.style"], "cut off"),
        ({"accuracy": 0.0, "truncated": 0.9, "format": 0.0, "reward/format": 0.0}, ["cut off", "no tags"], "all wrong"),
        ({"accuracy": 0.0, "format": 0.0, "reward/format": None}, ["all wrong"], "no tags"),
        ({"accuracy": 0.0, "scorer_errors": 64}, ["scorer fails"], "all wrong"),
        ({"accuracy": None}, ["task.rewards"], "all wrong"),
    ],
)
def test_no_signal_is_told_once_in_the_first_steps_with_its_cause(changes, said, unsaid):
    [alert] = warnings_of(steps(60, signal=0.0, **changes))
    assert (alert.kind, alert.step) == ("no_signal", 4)
    assert all(words in alert.text for words in said), alert.text
    assert unsaid not in alert.text


def test_a_table_gets_advice_that_applies_to_tables():
    config = load_config(task={"data": "owner/sums"})
    [alert] = warnings_of(steps(5, signal=0.0, accuracy=0.0), config)
    assert "task.match" in alert.text
    assert "task.params" not in alert.text


def test_small_batches_are_given_as_many_problems():
    config = load_config(settings={"rollout.prompts_per_step": 1})
    assert [alert.step for alert in warnings_of(steps(40, signal=0.0), config)] == [32]


def test_later_updates_of_a_batch_are_no_new_evidence():
    rows = [row for batch in steps(5, signal=0.0) for row in (batch, {"loss": 0.01}, {"loss": -0.01})]
    assert [alert.step for alert in warnings_of(rows)] == [10]


FAULTS = {
    "no_signal": steps(30, signal=0.0),
    "reward_stuck": steps(30, accuracy=0.0, reward=0.2),
    "truncation": steps(30, truncated=0.6),
    "high_kl": steps(30, kl=0.51),
    "loss_spike": steps(1, loss=-30.0) + steps(3) + steps(1, loss=900.0),
    "entropy_collapse": steps(30, entropy=0.01, signal=0.05),
    "length_blow_up": steps(30, length=200.0),
    "reward_hacking": steps(30, accuracy=0.3, reward=0.74),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_each_fault_fires_once_per_episode(kind):
    calm, fault = steps(90, kl=0.1), FAULTS[kind]
    first, second = warnings_of(calm + fault + steps(5, kl=0.1) + fault + calm + fault)
    assert first.kind == second.kind == kind
    assert 90 < first.step <= 90 + len(fault)
    assert second.step > 185 + 2 * len(fault)


@pytest.mark.parametrize(
    "rows",
    [
        steps(10) + steps(8, signal=0.0) + steps(10),  # a dry spell
        steps(4, accuracy=0.0) + steps(30, accuracy=0.03),  # low, but rising
        steps(4, accuracy=None, reward=-9.0) + steps(30, accuracy=None, reward=-2.0),
        steps(10) + steps(1, loss=0.3),  # many times a loss of 0
        steps(10, loss=4.0) + steps(1, loss=-9.0),
        steps(40) + steps(40, length=200.0, accuracy=0.8),  # longer, and better for it
        steps(40, level=0) + steps(40, level=1, length=200.0, accuracy=0.3, reward=0.74),
        steps(40) + steps(40, entropy=0.01, signal=0.05, accuracy=0.97),
        steps(40) + steps(40, accuracy=0.3, reward=0.5),
        steps(30, kl=0.5),
    ],
)
def test_what_only_resembles_a_fault_is_left_alone(rows):
    assert warnings_of(rows) == []


def test_a_low_reward_is_stuck_where_there_are_no_answers():
    [alert] = warnings_of(steps(30, accuracy=None, reward=0.05))
    assert (alert.kind, alert.step) == ("reward_stuck", 20)


def test_a_high_kl_becomes_a_warning_when_the_gain_is_lost():
    rows = steps(4, reward=0.6) + steps(30) + steps(1, kl=0.8) + steps(30, reward=0.6)
    assert [(alert.kind, alert.level) for alert in alerts_of(rows)] == [
        ("high_kl_with_gain", "info"),
        ("high_kl", "warning"),
    ]


@pytest.mark.parametrize("loss", [math.nan, math.inf, None])
def test_a_loss_that_is_not_finite_is_a_spike_live_and_in_the_log(loss):
    assert [alert.kind for alert in warnings_of([CALM | {"loss": loss}])] == ["loss_spike"]


def test_each_milestone_is_told_once():
    rows = steps(4, reward=0.3) + (steps(4, reward=0.55) + steps(4, reward=0.3)) * 3 + steps(1, reward=3.0)
    assert [alert.title for alert in alerts_of(rows)] == ["Reward reached 0.5", "Reward reached 0.9"]


@given(
    st.lists(
        st.dictionaries(
            st.sampled_from([*CALM, "kl", "level"]),
            st.sampled_from([None, math.nan, math.inf, 0.0, 0.3, 1.0, -1e200, 1e200]),
        ),
        max_size=6,
    )
)
def test_any_metric_may_be_absent_or_not_finite(rows):
    rows = [row | {"signal": 0.0} for row in rows for _ in range(10)]
    alerts = alerts_of(rows)
    assert any(alert.kind == "no_signal" for alert in alerts) == bool(rows)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"accuracy": 0.0, "lenient_accuracy": 0.3}, "unread_answers", "30% of completions state the right answer"),
        ({"signal/strict": 0.0, "reward/strict": 0.0, "signal/soft": 0.5}, "constant_reward", ": 'strict' (mean 0)."),
        ({"signal/judge": 0.0}, "constant_reward", "'judge' (None)"),
        ({"sampler_gap": 0.3}, "sampler_gap", "0.30 nats"),
    ],
)
def test_a_silent_fault_is_named_once_and_early(changes, kind, words):
    [alert] = [alert for alert in warnings_of(steps(60, **changes)) if alert.kind == kind]
    assert words in alert.text
    assert alert.step <= 4


@pytest.mark.parametrize(
    "rows",
    [
        steps(60, lenient_accuracy=0.9, sampler_gap=0.02),
        steps(1, **{"signal/tags": 0.25}) + steps(60, **{"signal/tags": 0.0, "reward/tags": 1.0}),
        steps(60) + steps(1, **{"signal/tags": 0.0}),
    ],
    ids=["some answers are missed", "a reward was learnt", "earlier steps lack the metric"],
)
def test_their_harmless_neighbours_raise_nothing(rows):
    assert warnings_of(rows) == []


def validation(step, score, error=0.04):
    return {"step": step, "score": score, "error": error, "tasks": {"task": {"accuracy": score, "reward": score}}}


def validated_alerts(rows, score_at, every=12, resumed_after=0):
    """The alerts of a run that validates. With `resumed_after`, those of the command that resumes there."""
    lines = [row | {"step": step} for step, row in enumerate(rows, 1)]
    records = [validation(step, score_at(step)) for step in range(0, len(rows) + 1, every)]
    rules = AlertRules(CONFIG)
    rules.replay(resumed_after, lines, records)
    alerts = []
    for line in lines[resumed_after:]:
        alerts += rules.observe(line["step"], line)
        if line["step"] % every == 0:
            alerts += rules.validated(records[line["step"] // every])
    return [alert for alert in alerts if alert.kind != "milestone"]


GLOOMY = {
    "high_kl": steps(9) + steps(63, kl=0.9),
    "reward_stuck": steps(72, accuracy=0.02, reward=0.2),
    "entropy_collapse": steps(8) + steps(64, entropy=0.01, signal=0.05),
    "length_blow_up": steps(30) + steps(42, length=200.0),
    "reward_hacking": steps(30) + steps(42, accuracy=0.2, reward=1.5),
}


@pytest.mark.parametrize("kind", GLOOMY)
@pytest.mark.parametrize("resumed_after", [0, 11])
def test_no_warning_denies_a_gain_that_validation_shows(kind, resumed_after):
    flat = validated_alerts(GLOOMY[kind], lambda _: 0.2, resumed_after=resumed_after)
    assert [(alert.kind, alert.step % 12) for alert in flat] == [(kind, 0)]
    rising = validated_alerts(GLOOMY[kind], lambda step: 0.2 + step / 110, resumed_after=resumed_after)
    assert [alert for alert in rising if alert.level != "info"] == []


def test_an_alert_comes_once_however_rare_validation_is_and_not_again_after_a_resume():
    rows = steps(200, kl=0.9)
    assert [alert.step for alert in validated_alerts(rows, lambda _: 0.2, every=50)] == [50]
    assert validated_alerts(rows, lambda _: 0.2, every=50, resumed_after=70) == []


def test_no_note_claims_a_gain_while_validation_falls():
    [alert] = validated_alerts(steps(4) + steps(8, reward=1.0, kl=0.9), lambda step: 0.6 - step / 40)
    assert (alert.kind, "validation has fallen" in alert.text) == ("high_kl", True)


@pytest.mark.parametrize(("sampled", "validated"), [(0.0, 0.54), (1.0, 0.4)])
def test_a_diagnosis_owns_up_to_a_validation_that_differs(sampled, validated):
    [alert] = validated_alerts(steps(8, accuracy=sampled, signal=0.0), lambda _: validated)
    assert f"{validated:.0%}" in alert.text
    assert "Answers are all" not in alert.text
