"""Calls users' tools and environments under a time limit."""

import inspect
import math
import signal
import threading
from collections.abc import Callable
from typing import Any

from fastgrpo.core.limits import WATCHDOG
from fastgrpo.problems.episodes.async_calls import within
from fastgrpo.problems.episodes.threads import Hung, TimedThread, check_not_abandoned, wait_for, without_exit
from fastgrpo.rewards.loading import on_event_loop

_REPEAT_SECONDS = 0.5


class Lane:
    """A thread that makes calls one after the other. An environment keeps its own, as SQLite and browsers demand.

    An `inline` lane makes them on the caller's thread instead.
    """

    def __init__(self, seconds: float, *, inline: bool = False) -> None:
        self.is_hung = False
        """A call was given up, so its state is unknown."""
        self._seconds = seconds
        self._thread = None if inline else TimedThread()

    def call(self, function: Callable[[], Any], *, timed: bool = True) -> Any:
        """The function's result, awaited if need be. Raises what it raises, or `Hung`."""
        check_not_abandoned()
        seconds = self._seconds if timed else math.inf
        try:
            with WATCHDOG.watching("A tool or an environment"):
                result = self._thread.call(function, seconds).result() if self._thread else _inline(function, seconds)
                return _awaited(result, seconds) if inspect.isawaitable(result) else result
        except (Hung, KeyboardInterrupt, SystemExit):
            self.is_hung = True
            raise


def _awaited(awaitable: Any, seconds: float) -> Any:
    future = on_event_loop(within(seconds, awaitable))
    try:
        wait_for(future)
        return future.result()
    finally:
        future.cancel()


class _OutOfTime(BaseException):
    """No `except Exception` in the user's code catches it."""


def _inline(function: Callable[[], Any], seconds: float) -> Any:
    """A signal keeps the limit, so only the main thread has one. SIGALRM is left to the function's own limits."""
    if threading.current_thread() is not threading.main_thread():
        return without_exit(function)
    caller, ended = threading.get_ident(), threading.Event()

    def interrupt(*_: object) -> None:
        if not ended.is_set():
            raise _OutOfTime

    def keep_time() -> None:
        pause = min(seconds, threading.TIMEOUT_MAX)
        while not ended.wait(pause):
            signal.pthread_kill(caller, signal.SIGURG)
            pause = _REPEAT_SECONDS  # the function may catch everything

    before = signal.signal(signal.SIGURG, interrupt)
    try:
        try:
            threading.Thread(target=keep_time, daemon=True).start()
            return without_exit(function)
        finally:
            ended.set()
    except _OutOfTime:
        ended.set()  # it may have come just before the line above
        raise Hung.after(seconds) from None
    finally:
        signal.signal(signal.SIGURG, before or signal.SIG_DFL)
