"""Tools and environments that do not return."""

import asyncio
import contextvars
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

from fastgrpo import RunError
from fastgrpo.core.limits import Hung
from fastgrpo.problems.episodes.threads import Lane, side_by_side
from fastgrpo.rollouts.background import in_background
from tests.episodes.plays import Echo, call, play, replies, with_tools

LIMIT = 0.3
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a timer that signals one thread")


def power(base=9):
    return base ** (9**9)


def backtrack():
    return re.fullmatch(r"(x+x+)+y", "x" * 99)


def read():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        return ours.recv(1)


def spin():
    while True:
        pass


def sleep():
    time.sleep(10**6)


def outcome(function, seconds=LIMIT, inline=False):
    try:
        return Lane(seconds, inline=inline).call(function)
    except Hung:
        return "hung"


@on_linux
@pytest.mark.parametrize("stuck", [power, backtrack])
def test_an_operation_that_keeps_the_gil_costs_only_its_own_call(tiny, stuck):
    keys, everyone, over = [], threading.Barrier(3, timeout=20), threading.Event()

    def look(key: str) -> str:
        """Look up.

        Args:
            key: What.
        """
        keys.append(key)
        everyone.wait()
        if key == "bad":
            over.set()
            stuck()
        over.wait()
        time.sleep(0.1)  # so it is under way while the process stands still
        return "found"

    turn = [call("look", key=key) for key in ("good", "bad", "good")]
    episodes = play(tiny(), with_tools(look, tool_seconds=0.8), [turn, "2"], samples=3)
    assert [replies(each)[0] for each in episodes] == [
        "found",
        "{'error': 'look did not return within 0.8 s.'}",
        "found",
    ]
    assert sorted(keys) == ["bad", "good", "good"]


@pytest.mark.parametrize("stuck", [power, backtrack, read, spin, sleep])
def test_the_main_thread_has_the_limit_too(stuck):
    def careless():
        try:
            stuck()
        except Exception:
            return "swallowed"

    assert outcome(careless, 0.1, inline=True) == "hung"
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL


@pytest.mark.parametrize("stuck", [read, spin, pytest.param(backtrack, marks=on_linux)])
@pytest.mark.parametrize("is_in_a_task", [False, True])
def test_an_async_tool_that_blocks_leaves_the_others_their_loop(stuck, is_in_a_task):
    loops, began, blocked = set(), threading.Event(), asyncio.Event()

    async def block():
        blocked.set()
        stuck()

    async def bad():
        await asyncio.to_thread(began.wait)
        await (asyncio.create_task(block()) if is_in_a_task else block())

    async def good():
        loops.add(asyncio.get_running_loop())
        began.set()
        await blocked.wait()
        await asyncio.sleep(0.01)
        return "found"

    assert side_by_side([partial(outcome, bad, 0.5), partial(outcome, good, 0.5)], 2) == ["hung", "found"]
    assert (outcome(good), len(loops)) == ("found", 1)


def test_an_async_tool_has_all_of_asyncio():
    name = contextvars.ContextVar("name")

    async def named(number):
        await asyncio.sleep(0)
        return f"{name.get()} {number}"

    async def tool():
        name.set("mine")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await asyncio.Event().wait()
        return await asyncio.gather(named(1), asyncio.wait_for(named(2), 30))

    async def leave():
        sys.exit(3)

    with pytest.raises(RuntimeError, match=r"exit\(3\)"):
        outcome(leave, 60)
    assert outcome(tool, 60) == ["mine 1", "mine 2"]


def test_stuck_threads_of_an_async_tool_use_up_no_pool():
    release = threading.Event()

    async def many():
        await asyncio.gather(*(asyncio.to_thread(release.wait) for _ in range(40)))

    try:
        assert outcome(many, 0.1) == "hung"
        assert outcome(partial(asyncio.to_thread, threading.current_thread), 5).daemon
    finally:
        release.set()


@pytest.mark.parametrize("has_overlap", [False, True])
def test_an_interrupt_does_not_wait_for_the_tools(has_overlap):
    everyone, release, ended = threading.Barrier(2, timeout=20), threading.Event(), []

    def tool():
        if everyone.wait():
            time.sleep(0.1)  # for the main thread to start waiting
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait(20)
        ended.append(True)

    def turn():
        return side_by_side([partial(outcome, tool, 600)] * 4, 2)

    def overlapped():
        with in_background(turn() for _ in range(1)) as parts:
            list(parts)

    with pytest.raises(KeyboardInterrupt):
        overlapped() if has_overlap else turn()
    assert not ended
    release.set()
    assert outcome(lambda: "goes on") == "goes on"


def test_a_game_may_hang_for_a_whole_group_but_not_for_three(tiny):
    class Sticky(Echo):
        def step(self, text):
            return sleep() if text == "hang" else super().step(text)

    task, size = {"environment": Sticky, "tool_seconds": 0.1}, {"rollout__prompts_per_step": 4}
    episodes = play(tiny(), task, [["hang"] * 3 + ["a"] * 3, "a"], samples=3, problems=2, **size)
    assert [each.outcome.ending for each in episodes] == ["environment"] * 3 + ["finished"] * 3
    with pytest.raises(RunError, match=r"step did not return.*3 problems in a row"):
        play(tiny(), task, ["hang"], samples=1, problems=4, **size)


def test_a_close_that_hangs_is_waited_for_once(tiny):
    closed = []

    class Clinging(Echo):
        def close(self):
            closed.append(self)
            sleep()

    play(tiny(), {"environment": Clinging, "tool_seconds": LIMIT}, ["a"], samples=4)
    assert len(closed) == 1


def test_the_lock_that_parked_threads_wait_for_outlives_its_module():
    script = (
        "import gc, weakref\nfrom fastgrpo.core import parking\n"
        "lock = weakref.ref(parking._NEVER_RELEASED)\n"
        "vars(parking).clear()\ngc.collect()\n"  # as when Python exits
        "assert lock()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
