"""`rollout.overlap`: scoring one part of a step while the next is sampled."""

import threading
import time

import pytest

import fastgrpo
from fastgrpo.backends.sampler import Stream
from fastgrpo.core.textfiles import read_records
from fastgrpo.rollouts.background import in_background
from tests.resume.rig import Crash, During, crash, interrupt, outcome, table_settings

PATIENCE = 60


@pytest.fixture
def run(tiny, tmp_path):
    def train(*callbacks, output="run", **more):
        settings = table_settings(tiny(), **{"rollout__overlap": 2, "rollout__prompts_per_step": 5} | more)
        return fastgrpo.train(output=tmp_path / output, settings=settings, callbacks=callbacks)

    return train


def test_a_reward_runs_on_the_main_thread_while_the_next_part_is_sampled(run, monkeypatch):
    both, sizes, threads, poll = threading.Barrier(2, timeout=PATIENCE), [], [], Stream.poll
    is_scoring = threading.Event()

    def meeting(self):
        if self.unfinished <= 6 and not sizes:  # the first three groups have ended
            sizes.append(self.slots)
            both.wait()
        poll(self)

    def reward(completions, trainer_state):
        if is_scoring.is_set() and not threads:
            threads.append(threading.current_thread())
            both.wait()
        return list(range(len(completions)))

    monkeypatch.setattr(Stream, "poll", meeting)
    run(During(1, is_scoring.set), task__rewards=[reward], train__steps=1)
    assert (sizes, threads) == ([3 * 3], [threading.main_thread()])


def test_the_steps_keep_their_problems_and_stay_on_policy(run):
    parts, whole = run(train__learning_rate=0.05), run(output="whole", rollout__overlap=1)
    prompts = [[r["prompt"] for r in read_records(each.output / "rollouts.jsonl")] for each in (parts, whole)]
    assert prompts[0] == prompts[1]
    assert max(line["sampler_gap"] for line in parts.metrics) < 1e-4


def test_parts_do_not_share_their_random_numbers(run):
    result = run(task__data=[{"prompt": "1 + 1?"}], task__held_out=0, rollout__overlap=9, train__steps=1)
    assert len({line["completion"] for line in read_records(result.output / "rollouts.jsonl")}) > 3


def test_a_run_resumes_exactly(run):
    with pytest.raises(Crash):
        run(During(4, crash))
    assert outcome(run().output) == outcome(run(output="whole").output)


def test_a_failing_reward_is_named_and_leaves_no_thread_sampling(run):
    def fails(completions, trainer_state):
        return [1 / (trainer_state.global_step - 1)] * len(completions)

    before = set(threading.enumerate())
    with pytest.raises(fastgrpo.RunError, match="The reward 'fails'"):
        run(task__rewards=[fails])
    assert not [each for each in set(threading.enumerate()) - before if each.name.startswith("ThreadPool")]


def test_ctrl_c_does_not_leave_a_call_running_and_drops_those_that_wait():
    began, left, ended = threading.Event(), threading.Event(), []

    def sample():
        began.set()
        left.wait(PATIENCE)
        time.sleep(0.2)  # for the main thread to start waiting
        interrupt()
        time.sleep(0.2)
        ended.append("first")
        yield []
        ended.append("second")

    def fail():
        with in_background(sample()):
            began.wait(PATIENCE)
            left.set()
            raise Crash

    with pytest.raises(Crash):
        fail()
    assert ended == ["first"]
