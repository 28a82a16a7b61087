"""Validation is shown from step 0, and `eval.target` ends a run."""

import logging
import re

import pytest
from transformers import TrainerCallback

import fastgrpo
from fastgrpo.config import load_config
from fastgrpo.config.settings import parse_settings
from fastgrpo.tracking.trackers import Tracker
from tests.resume.rig import Crash, Steps, crash, outcome, weights
from tests.resume.test_best import accuracy, guesser, scores, settings  # noqa: F401


@pytest.fixture
def learn(guesser, output):  # noqa: F811
    """Trains a model whose validation is 0 at first, and 1 from step 2 on."""

    def run(*callbacks, output=output, **more):
        return fastgrpo.train(output=output, settings=settings(guesser, **more), callbacks=callbacks)

    return run


def test_each_validation_is_printed_and_tracked_and_the_kept_step_is_named(learn, capfd, monkeypatch):
    tracked = []
    monkeypatch.setattr(Tracker, "log", lambda _, step, metrics: tracked.append((step, metrics)))
    monkeypatch.setattr(logging.getLogger("fastgrpo"), "handlers", [])
    learn(train__steps=4, eval__every=2)
    shown = capfd.readouterr().err
    lines = re.findall(r"Validation at step (\d+), on 6 problems: ([\d.]+)% right", shown)
    assert lines == [("0", "0.0"), ("2", "100.0"), ("4", "100.0")]
    assert re.search(r"Keeping the weights of step 4, the last.*: 100.0% right", shown)
    key = "validation/dataset/accuracy"
    assert [(step, metrics[key]) for step, metrics in tracked if key in metrics] == [(0, 0), (2, 1), (4, 1)]


def test_a_run_ends_at_its_target_and_goes_on_without_it_as_if_it_had_not_stopped(learn, output, tmp_path):
    result = learn(eval__target="80%")
    assert (scores(output), result.evaluation.step, accuracy(result.evaluation)) == ({0: 0, 2: 1}, 2, 1)
    steps = Steps()
    for same in ({}, {"eval__target": 1}, {"train__steps": 20}, {"eval__keep": "best"}):
        assert learn(steps, **same).evaluation == result.evaluation
        assert not steps.run
    assert not list(output.glob("set-aside-*"))

    learn(steps, eval__target=None)
    assert steps.run == [3, 4, 5, 6, 7, 8]
    assert outcome(output) == outcome(learn(output=tmp_path / "plain").output)


def test_a_kill_after_the_target_takes_no_further_step(learn, output):
    class AtTheEnd(TrainerCallback):
        def on_train_end(self, *_, **__):
            crash()

    with pytest.raises(Crash):
        learn(AtTheEnd(), eval__target=0.8)
    steps = Steps()
    assert learn(steps).evaluation.step == 2
    assert not steps.run
    assert weights(output) == weights(output / "checkpoints/checkpoint-2")


def test_a_target_can_be_reached_at_step_0_and_then_be_raised(learn, output):
    half = [{"question": f"What is number {number}?", "answer": "78"[number % 2]} for number in range(200)]
    more = {"task__data": half, "eval__size": 12, "train__steps": 2}
    result = learn(eval__target=0.1, **more)
    assert (result.metrics, result.evaluation.step, list(scores(output))) == ([], 0, [0])
    assert "The run trained on none" in str(result.evaluation)
    assert learn(**more).evaluation == result.evaluation
    assert len(learn(eval__target=1, **more).metrics) == 2


@pytest.mark.parametrize(("typed", "target"), [("0.8", 0.8), ("80%", 0.8), ("57.5 %", 0.575), ("1", 1), ("null", None)])
def test_a_target_is_read_as_it_is_typed(typed, target):
    assert load_config(None, None, parse_settings([f"eval.target={typed}"])).eval.target == target


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (["eval.target=80"], "write 0.8 or 80%"),
        (["eval.target=120%"], "at most 100%"),
        (["eval.target=0"], "greater than 0"),
        (["eval.target=true"], "not true"),
        (["eval.target=0.8", "eval.every=0"], "needs validation"),
        (["eval.target=0.8", "eval.size=0"], "needs validation"),
    ],
)
def test_a_target_that_cannot_work_is_refused(typed, message):
    with pytest.raises(fastgrpo.UserError, match=message):
        load_config(None, None, parse_settings(typed))


def test_the_printed_figure_decides_and_comes_often():
    config = load_config(None, None, {"eval.target": 0.667, "train.steps": 1000})
    assert config.eval.is_reached(2 / 3)
    assert not config.eval.is_reached(0.666)
    assert config.validation_interval == 10
