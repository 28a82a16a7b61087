"""A signal while something does not return."""

import asyncio
import logging
import os
import re
import signal
import threading
import time

import pytest
from transformers import TrainerCallback

from fastgrpo.core import limits
from tests.episodes.plays import Echo
from tests.resume.rig import During, Steps, checkpoint_names, interrupt, noisy, outcome

HANGS = {
    "waiting": lambda: threading.Event().wait(),
    "regular expression": lambda: re.fullmatch(r"(a+)+b", "a" * 99),
    "async": lambda: asyncio.sleep(10**6),
}


@pytest.fixture
def signal_when_reported(monkeypatch):
    """Sends a signal from the watchdog's report, as a user who reads it would. Returns the reports."""
    for name in ("REPORT_SECONDS", "GRACE_SECONDS", "TICK_SECONDS"):
        monkeypatch.setattr(limits, name, 0.5 if name == "GRACE_SECONDS" else 0.2)
    reports, handler = [], logging.Handler()

    def listen(number):
        def emit(record):
            reports.append(record.getMessage())
            if len(reports) == 1:
                os.kill(os.getpid(), number)

        handler.emit = emit
        limits.log.addHandler(handler)
        return reports

    yield listen
    limits.log.removeHandler(handler)


@pytest.mark.parametrize(
    ("hang", "number", "ending"),
    [
        ("waiting", signal.SIGTERM, SystemExit),
        ("waiting", signal.SIGINT, KeyboardInterrupt),
        ("regular expression", signal.SIGTERM, SystemExit),
        ("async", signal.SIGTERM, SystemExit),
    ],
)
def test_a_hung_reward_is_reported_and_a_signal_saves_the_steps_before_it(
    train, output, signal_when_reported, hang, number, ending
):
    def stuck(completion_ids, trainer_state):
        return HANGS[hang]() if trainer_state.global_step == 3 else noisy(completion_ids)

    reports = signal_when_reported(number)
    with pytest.raises(ending):
        train(task__rewards=[stuck])
    assert re.match(r"The reward 'stuck' has been running for \d+ s", reports[0])
    assert checkpoint_names(output) == ["checkpoint-2", "checkpoint-3"]


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(limits, "GRACE_SECONDS", 0.3)
    monkeypatch.setattr(limits, "TICK_SECONDS", 0.1)


def test_a_reward_that_swallows_the_signal_still_stops_the_run_before_its_step(train, output, short_grace):
    def catches_everything(completion_ids, trainer_state):
        if trainer_state.global_step == 3:
            try:
                time.sleep(0.4)
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(60)
            except BaseException:
                return [0.0] * len(completion_ids)
        return noisy(completion_ids)

    with pytest.raises(SystemExit):
        train(task__rewards=[catches_everything])
    assert checkpoint_names(output) == ["checkpoint-2", "checkpoint-3"]


def test_ctrl_c_does_not_wait_for_the_limit_of_a_game_that_hangs(train, output, short_grace):
    is_stuck, returned = threading.Event(), []

    class Sticky(Echo):
        def reset(self, seed=None):
            if is_stuck.is_set():
                interrupt()
                time.sleep(20)
                returned.append(seed)
            return super().reset(seed)

    task = {"task__data": None, "task__rewards": [], "task__environment": Sticky, "task__tool_seconds": 600}
    with pytest.raises(KeyboardInterrupt):
        train(During(2, is_stuck.set), **task)
    assert (checkpoint_names(output), returned) == (["checkpoint-1"], [])


def test_sigterm_drops_a_slow_step_though_no_single_call_hangs(train, output, undisturbed, short_grace):
    def dawdle():
        signal.raise_signal(signal.SIGTERM)
        for _ in range(200):
            time.sleep(0.1)

    with pytest.raises(SystemExit, match="143"):
        train(During(4, dawdle))
    assert checkpoint_names(output) == ["checkpoint-2", "checkpoint-3"]
    train()
    assert outcome(output) == outcome(undisturbed)


def test_sigterm_in_a_reward_of_the_final_evaluation_is_not_blamed_on_it(train):
    def reward(completion_ids, trainer_state):
        if trainer_state.global_step == 6:
            signal.raise_signal(signal.SIGTERM)
        return noisy(completion_ids)

    with pytest.raises(SystemExit, match="143"):
        train(task__rewards=[reward], eval__size=2)


def test_a_second_interrupt_drops_the_step_and_saves_those_before_it(train, output, undisturbed):
    with pytest.raises(KeyboardInterrupt):
        train(During(4, interrupt), During(4, interrupt), steps := Steps())
    assert (steps.run, checkpoint_names(output)) == ([1, 2, 3], ["checkpoint-2", "checkpoint-3"])
    train()
    assert outcome(output) == outcome(undisturbed)


@pytest.mark.parametrize(("presses", "saved"), [(2, ["checkpoint-1"]), (3, [])])
def test_a_second_interrupt_waits_while_the_weights_change_and_a_third_does_not(train, output, presses, saved):
    class Press(TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(Press())
    assert [path.name for path in output.glob("checkpoints/*")] == saved
