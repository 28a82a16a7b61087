"""The threads on which users' tools and environments are called."""

import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastgrpo.core import limits
from fastgrpo.core.limits import abandoning
from fastgrpo.problems.episodes.async_calls import within
from fastgrpo.rewards.loading import on_event_loop

T = TypeVar("T")


class Lane:
    """A thread that makes calls one after the other. An environment keeps its own, as SQLite and browsers demand.

    An `inline` lane makes them on the caller's thread instead.
    """

    def __init__(self, seconds: float, *, inline: bool = False) -> None:
        self.is_hung = False
        """A call was given up, so its state is unknown."""
        self._seconds = seconds
        self._thread = None if inline else limits.TimedThread()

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
        except (limits.Hung, KeyboardInterrupt, SystemExit):
            self.is_hung = True
            raise


def _await(awaitable: Any, seconds: float) -> Any:
    future = on_event_loop(within(seconds, awaitable))
    try:
        limits.wait_for(future)
        return future.result()
    finally:
        future.cancel()


def side_by_side(calls: Sequence[Callable[[], T]], workers: int) -> list[T]:
    """Make the calls on `workers` threads, and return their results. A signal does not wait for their tools."""
    with ThreadPoolExecutor(workers) as pool:
        try:
            return list(pool.map(lambda call: call(), calls))
        except (KeyboardInterrupt, limits.Terminated):
            with abandoning():
                pool.shutdown(cancel_futures=True)
            raise
