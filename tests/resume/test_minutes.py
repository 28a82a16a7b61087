"""`train.minutes`, under a clock that the tests move."""

import json
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_scheduler

import fastgrpo
from fastgrpo.config import load_config
from fastgrpo.config.minutes import NO_CEILING, without_default_length
from fastgrpo.core import clock
from fastgrpo.core.textfiles import read_records
from fastgrpo.training.learner import Learner
from fastgrpo.training.pacing import Schedule
from tests.resume.rig import Crash, During, Steps, crash, weights
from tests.resume.timed import Clock, timed_settings
from tests.torchrun import torchrun

PACES = {"even": lambda _: 15, "slowing": lambda step: 8 + step, "quickening": lambda step: max(30 - 2 * step, 10)}


@pytest.fixture
def timed(tiny, output):
    def run(*callbacks, output=output, **more):
        return fastgrpo.train(output=output, settings=timed_settings(tiny(), **more), callbacks=callbacks)

    return run


@pytest.mark.parametrize("pace", PACES)
def test_a_run_fills_its_time_and_completes_its_schedule(timed, output, monkeypatch, pace):
    result = timed(time := Clock(monkeypatch, PACES[pace]))
    assert 0.85 * 600 < time.spent <= 600
    rates = [line["learning_rate"] for line in result.metrics]
    peak = rates.index(0.01)
    assert 0 < peak < len(rates) / 3
    assert rates[: peak + 1] == sorted(rates[: peak + 1])
    assert rates[peak:] == sorted(rates[peak:], reverse=True)
    assert rates[-1] < 0.01 / 10
    validated = [record["step"] for record in read_records(output / "validation.jsonl")]
    assert (validated[0], validated[-1], result.evaluation.last_step) == (0, len(rates), len(rates))
    assert 5 <= len(validated) <= 8
    assert max(after - before for before, after in pairwise(validated)) < len(rates) / 2
    policies = [record["policy"] for record in read_records(output / "eval_problems.jsonl")]
    assert policies == ["base"] * 8 + ["trained"] * 8


def test_steps_that_fit_give_the_run_that_they_give_without_a_budget(timed, tmp_path, monkeypatch):
    within = timed(Clock(monkeypatch, lambda _: 1), train__steps=6)
    plain = timed(output=tmp_path / "plain", train__steps=6, train__minutes=None)
    assert weights(within.output) == weights(plain.output)


def test_a_resume_counts_the_time_spent_and_more_minutes_extend(timed, monkeypatch):
    time = Clock(monkeypatch, lambda _: 20)
    with pytest.raises(Crash):
        timed(During(11, crash), time)
    time.time += 10_000  # no command runs
    timed(time, steps := Steps())
    assert 5 < steps.run[0] <= 11
    assert 0.85 * 600 < time.spent - 10_000 <= 600

    timed(time, again := Steps())
    assert not again.run
    with pytest.raises(fastgrpo.UserError, match="give --steps"):
        timed(train__minutes=None)
    timed(time, again, train__minutes=15)
    assert again.run[0] == steps.run[-1] + 1
    assert 0.85 * 900 < time.spent - 10_000 <= 900
    assert len(timed(train__minutes=None, train__steps=again.run[-1] + 1).metrics) == again.run[-1] + 1


def test_a_resume_without_time_evaluates_its_checkpoint(timed, monkeypatch):
    time = Clock(monkeypatch, lambda _: 20)
    with pytest.raises(Crash):
        timed(During(5, crash), time, train__save_every=2)
    result = timed(time, steps := Steps(), train__minutes=1)
    assert (steps.run, result.evaluation.last_step) == ([], 4)


def test_a_budget_that_is_too_small_is_refused_within_it(timed, monkeypatch):
    time = Clock(monkeypatch, lambda _: 20)
    with pytest.raises(fastgrpo.UserError, match=r"no time to train: 20 s are spent.*well over 2\.\d minutes"):
        timed(time, train__minutes=1)
    assert time.spent < 60
    assert timed(time, train__minutes=4).metrics


def test_the_time_before_the_run_counts(timed, monkeypatch):
    time = Clock(monkeypatch, lambda _: 20)
    with clock.timing_command():
        time.time += 300
        timed(time)
    assert 500 < time.spent <= 600


def test_a_warm_start_that_cannot_fit_is_refused_early_and_goes_on_with_more_time(timed, monkeypatch):
    time = Clock(monkeypatch, lambda _: 20)
    step = Learner.step

    def slow_step(learner, events):
        time.time += 30
        return step(learner, events)

    monkeypatch.setattr(Learner, "step", slow_step)
    rows = [{"prompt": f"{number} + 1?", "solution": str(number + 1)} for number in range(200)]
    warm = {"task__data": rows, "task__solution_column": "solution", "warm_start__steps": 12}
    with pytest.raises(fastgrpo.UserError, match="rest of the warm start needs about 270 s"):
        timed(time, train__minutes=5, **warm)
    assert time.spent == 90
    assert timed(time, train__minutes=16, **warm).evaluation.tasks["dataset"].warm
    assert 0.8 * 960 < time.spent <= 960


def test_only_a_length_that_the_user_gave_is_a_ceiling():
    def length(recipe=None, **settings):
        given = {f"train.{key}": value for key, value in settings.items()}
        train = without_default_length(load_config(recipe, None, given)).train
        return train.steps, train.epochs

    assert length("cpu-needle") == (60, None)
    assert length("cpu-needle", minutes=5) == length(minutes=5) == (NO_CEILING, None)
    assert length(minutes=5, steps=7) == length({"train": {"steps": 7}}, minutes=5) == (7, None)
    assert length(minutes=5, epochs=2)[1] == 2


@given(st.sampled_from(["cosine", "linear", "constant"]), st.sampled_from([0, 0.1, 0.33, 1, 4]), st.integers(5, 60))
def test_the_schedule_of_a_steady_length_is_that_of_transformers(kind, warmup, steps):
    settings = load_config().updated("train", schedule=kind, warmup=warmup, steps=steps).train
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    warmup_steps = warmup if warmup >= 1 else int(-(-warmup * steps // 1))
    [theirs] = get_scheduler(
        kind.replace("constant", "constant_with_warmup"), optimizer, warmup_steps, steps
    ).lr_lambdas
    ours = Schedule(settings)
    assert [ours.factor(done, steps) for done in range(steps)] == pytest.approx(list(map(theirs, range(steps))))


@pytest.mark.slow
def test_ranks_follow_the_writers_clock(tiny, tmp_path):
    torchrun(2, "tests.resume.timed", tiny(), tmp_path)
    (steps, spent), (other_steps, _) = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))
    assert steps == other_steps
    assert 500 < spent <= 600
