"""The threads on which users' tools and environments are called, under a time limit that holds even if one blocks.

Async tools share one event loop, because a client is tied to its first. A call that blocked the loop's thread would
stop all others for good. So the loop hands each stretch between two `await`s to a second thread, which it can abandon.
"""

import asyncio
import inspect
import math
import sys
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from fastgrpo.core import limits
from fastgrpo.core.limits import POLL_SECONDS, Hung, Terminated, TimedThread
from fastgrpo.rewards.loading import on_event_loop

T = TypeVar("T")


class Lane:
    """A thread that makes calls one after the other. An environment keeps its own, as SQLite and browsers demand.

    An `inline` lane makes them on the caller's thread instead.
    """

    def __init__(self, seconds: float, *, inline: bool = False) -> None:
        self.is_hung = False  # a call was given up, so its state is unknown
        self._seconds = seconds
        self._thread = None if inline else TimedThread()

    def call(self, function: Callable[[], Any], *, timed: bool = True) -> Any:
        """Return the function's result, awaited if need be. Raises what it raises, or `Hung`."""
        limits.check_not_abandoned()
        seconds = self._seconds if timed else math.inf
        try:
            with limits.WATCHDOG.watching("A tool or an environment"):
                if self._thread:
                    result = self._thread.call(function, seconds).result()
                else:
                    result = limits.call_inline(function, seconds)
                return _await(result, seconds) if inspect.isawaitable(result) else result
        except (Hung, KeyboardInterrupt, SystemExit):
            self.is_hung = True
            raise


def side_by_side(calls: Sequence[Callable[[], T]], workers: int) -> list[T]:
    """Make the calls on several `workers`, or else on this thread. A signal does not wait for their tools."""
    if workers < 2:
        return [call() for call in calls]
    with ThreadPoolExecutor(workers) as pool:
        try:
            return list(pool.map(lambda call: call(), calls))
        except (KeyboardInterrupt, Terminated):
            with limits.abandoning():
                pool.shutdown(cancel_futures=True)
            raise


@dataclass
class _Budget:
    """A call's time, which the tasks that it starts share."""

    seconds: float
    spent: float = 0.0


_BUDGET: ContextVar[_Budget] = ContextVar("budget")
_second_thread = cache(TimedThread)


def _await(awaitable: Any, seconds: float) -> Any:
    future = on_event_loop(_within(seconds, awaitable))
    try:
        limits.wait_for(future)
        return future.result()
    finally:
        future.cancel()


async def _within(seconds: float, awaitable: Awaitable[Any]) -> Any:
    """Return the awaitable's result, or raise `Hung`. Time in which another call blocks the loop does not count."""
    _configure(asyncio.get_running_loop())
    budget = _Budget(seconds)
    _BUDGET.set(budget)
    task = asyncio.ensure_future(awaitable)
    try:
        while not task.done():
            if budget.spent >= seconds:
                raise Hung.after(seconds)
            before = budget.spent
            await asyncio.wait([task], timeout=POLL_SECONDS)
            budget.spent = max(budget.spent, before + POLL_SECONDS)  # its own stretches are counted already
        return task.result()
    finally:
        task.cancel()


@cache
def _configure(loop: asyncio.AbstractEventLoop) -> None:
    loop.set_task_factory(_new_task)
    loop.set_default_executor(_ThreadForEachCall())


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    budget = _BUDGET.get(None)  # a reward function has none

    async def in_stretches(budget: _Budget) -> Any:
        return await _stretches(coroutine, budget)

    return asyncio.Task(in_stretches(budget) if budget else coroutine, loop=loop, **options)


@types.coroutine
def _stretches(coroutine: Coroutine[Any, Any, Any], budget: _Budget) -> Generator[Any, Any, Any]:
    """Do what `await coroutine` does, but run its code on the second thread."""
    context = copy_context()
    resume = partial(coroutine.send, None)
    while True:
        try:
            awaited = _run_stretch(partial(context.run, resume), budget)
        except StopIteration as stop:
            return stop.value
        try:
            resume = partial(coroutine.send, (yield awaited))
        except (Exception, asyncio.CancelledError) as error:
            resume = partial(coroutine.throw, error)


def _run_stretch(stretch: Callable[[], Any], budget: _Budget) -> Any:
    """Run a stretch on the second thread. The loop's thread waits, so only one thread at a time uses the loop."""
    loop = asyncio.get_running_loop()
    hooks = sys.get_asyncgen_hooks()

    def as_the_loop() -> Any:
        asyncio._set_running_loop(loop)
        sys.set_asyncgen_hooks(*hooks)
        return stretch()

    began = time.monotonic()
    try:
        finished = _second_thread().call(as_the_loop, budget.seconds)
    except Hung:
        _second_thread.cache_clear()
        raise
    except Terminated:  # it would end the loop
        _second_thread.cache_clear()
        raise asyncio.CancelledError from None
    finally:
        budget.spent += time.monotonic() - began
    return finished.result()


class _ThreadForEachCall(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. Stuck calls would use up a pool's threads, and keep the process from exiting."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        return limits.start_thread(partial(function, *arguments, **named))
