"""Sampling several batches in one call, and more groups than a batch keeps."""

from dataclasses import replace
from datetime import date

import pytest

import fastgrpo
from fastgrpo.backends.vllm_engine import slots
from fastgrpo.config import load_config
from fastgrpo.core.hardware import GIB
from fastgrpo.core.textfiles import read_records
from fastgrpo.problems.mix import Mix
from fastgrpo.rollouts.scorer import TaskScorer
from fastgrpo.rollouts.worker import RolloutWorker
from tests.resume.rig import Crash, During, Steps, crash, interrupt, outcome, table_settings


@pytest.fixture
def run(tiny, tmp_path):
    def train(*callbacks, output="run", **more):
        return fastgrpo.train(output=tmp_path / output, settings=table_settings(tiny(), **more), callbacks=callbacks)

    return train


@pytest.fixture
def calls(monkeypatch):
    """How many prompts each sampling call had."""
    sizes, advance = [], RolloutWorker.advance

    def counted(self, rollouts, *arguments):
        sizes.append(len(rollouts))
        advance(self, rollouts, *arguments)

    monkeypatch.setattr(RolloutWorker, "advance", counted)
    return sizes


def rollouts(result):
    return read_records(result.output / "rollouts.jsonl")


def test_one_call_serves_several_steps_and_none_past_the_last(run, calls):
    ahead = run(rollout__steps_ahead=4, train__learning_rate=0.05, train__epsilon=0.01)
    assert calls == [8, 4]
    assert ["sampler_gap" in line for line in ahead.metrics] == [True, False, False, False, True, False]
    assert [line["clip_fraction"] > 0 for line in ahead.metrics[2:]] == [True, True, False, True]
    plain = run(output="plain")
    assert [(r["step"], r["prompt"]) for r in rollouts(ahead)] == [(r["step"], r["prompt"]) for r in rollouts(plain)]


def test_each_batch_still_gets_all_its_updates(run, calls):
    result = run(rollout__steps_ahead=2, train__updates_per_batch=2, train__steps=5)
    assert calls == [4, 2]
    assert ["signal" in line for line in result.metrics] == [True, False, True, False, True]


@pytest.mark.parametrize(
    ("action", "error", "saved"), [(crash, Crash, [2, 4]), (interrupt, KeyboardInterrupt, [2, 4, 5])]
)
def test_checkpoints_hold_the_queue_and_resume_exactly(run, tmp_path, action, error, saved):
    settings = {"rollout__steps_ahead": 3, "rollout__oversample": 1.5, "train__steps": 8}
    steps = Steps()
    with pytest.raises(error):
        run(steps, During(5, action), **settings)
    assert steps.saved == saved
    assert outcome(run(**settings).output) == outcome(run(output="whole", **settings).output)


def test_an_error_saves_the_rollouts_in_use_and_each_resume_is_exact(run):
    settings = {"rollout__steps_ahead": 3, "train__updates_per_batch": 2, "train__steps": 8, "train__save_every": 0}
    settings |= {"rollout__dynamic_sampling": 1, "train__beta": 0.1}
    steps = Steps()
    for step in (2, 3, 6):  # in the first batch, after it, and in the last one
        with pytest.raises(ZeroDivisionError):
            run(steps, During(step, lambda: 1 / 0), **settings)
    assert outcome(run(steps, **settings).output) == outcome(run(output="whole", **settings).output)
    assert steps.run == list(range(1, 9))


def test_waiting_rollouts_are_dropped_when_a_reward_is_edited(run, tmp_path):
    file = tmp_path / "reward.py"
    settings = {"rollout__steps_ahead": 3, "task__rewards": [f"{file}:constant"], "train__steps": 4}
    file.write_text("def constant(completions):\n    return [1.0] * len(completions)\n")
    with pytest.raises(KeyboardInterrupt):
        run(During(1, interrupt), **settings)
    file.write_text("def constant(completions):\n    return [20.0] * len(completions)\n")
    assert [line["reward"] for line in run(**settings).metrics] == [1, 20, 20, 20]


def notes_a_header(completions, log_extra):
    log_extra("sent", ["Bearer abc123def456ghi789"] * len(completions))
    return [float(len(text)) for text in completions]


def test_waiting_rollouts_hide_what_the_log_hides(run, tmp_path):
    settings = {"rollout__steps_ahead": 2, "task__rewards": [notes_a_header], "train__steps": 2}
    with pytest.raises(KeyboardInterrupt):
        run(During(1, interrupt), **settings)
    saved = (tmp_path / "run/checkpoints/checkpoint-1/training_state.pt").read_bytes()
    assert b"Bearer [hidden]" in saved
    assert b"abc123def456ghi789" not in saved
    assert outcome(run(**settings).output) == outcome(run(output="whole", **settings).output)


def test_a_waiting_tool_call_may_hold_half_a_character_or_a_date(run, tmp_path, monkeypatch):
    def with_call(*arguments):  # a model can write this name as a JSON escape
        message = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"\ud800": 1}}}]}
        message["sent"] = date(2024, 1, 1)
        groups = score(*arguments)
        return [replace(g, trajectories=tuple(t.with_messages([message]) for t in g.trajectories)) for g in groups]

    score = TaskScorer.score
    monkeypatch.setattr(TaskScorer, "score", with_call)
    with pytest.raises(KeyboardInterrupt):
        run(During(1, interrupt), rollout__steps_ahead=2, train__steps=2)
    run(steps := Steps(), rollout__steps_ahead=2, train__steps=2)
    assert steps.run == [2]


def varies_for_every_third(prompts, completions):
    return [at % 3 if int(prompt.split()[0]) % 3 == 0 else 0 for at, prompt in enumerate(prompts)]


def test_oversampling_keeps_the_groups_with_signal_and_reports_the_whole_draw(run, calls):
    result = run(rollout__oversample=3, task__rewards=[varies_for_every_third], train__steps=8)
    assert calls == [6] * 8
    drawn = [{r["prompt"] for r in rollouts(result) if r["step"] == step} for step in range(1, 9)]
    useful = [sum(int(question.split()[0]) % 3 == 0 for question in questions) for questions in drawn]
    assert min(useful) < 2 < max(useful), "the draws should fall on both sides of a full batch"
    assert [line["signal"] for line in result.metrics] == pytest.approx([count / 6 for count in useful])
    assert [line["rows_updated"] for line in result.metrics] == [2 * min(count, 2) for count in useful]
    assert {line["replaced_groups"] for line in result.metrics} == {4}


def test_a_curriculum_sees_the_groups_in_the_order_of_the_draw(run, monkeypatch):
    drawn, seen, draw, observe = [], [], Mix.next_problem, Mix.observe
    monkeypatch.setattr(Mix, "next_problem", lambda self: drawn.append(draw(self)) or drawn[-1])
    monkeypatch.setattr(Mix, "observe", lambda self, groups: seen.extend(groups) or observe(self, groups))
    run(rollout__oversample=2, rollout__dynamic_sampling=1, task__rewards=[varies_for_every_third])
    assert len(seen) > 6 * 4, "some group should have been replaced"
    assert [group.problem for group in seen] == drawn


def test_an_epoch_counts_the_problems_that_are_drawn(run):
    result = run(rollout__oversample=5, train__epochs=1, task__size=20)
    assert len(result.metrics) == 2


@pytest.mark.parametrize(("times", "prompts", "drawn"), [(1, 8, 8), (1.1, 50, 55), (1.1, 4, 5)])
def test_a_fraction_rounds_up(times, prompts, drawn):
    config = load_config("cpu", None, {"rollout.oversample": times, "rollout.prompts_per_step": prompts})
    assert config.rollout.prompts_drawn == drawn


def test_vllm_gets_a_slot_for_every_row_of_the_call():
    config = load_config("t4", None, {"rollout.steps_ahead": 3, "rollout.oversample": 2})
    assert slots(config, True, 15 * GIB) == 3 * 2 * config.rollout.prompts_per_step * config.rollout.num_generations
