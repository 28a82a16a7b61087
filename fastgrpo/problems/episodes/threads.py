"""Threads whose calls have a time limit, and are given up when the run stops."""

import ctypes
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

from fastgrpo.core.limits import Terminated
from fastgrpo.problems.episodes.parking import parking

T = TypeVar("T")
Job = tuple[Callable[[], Any], Future[Any]]

TICK_SECONDS = 0.05
FROZEN_SECONDS = 1.0
"""A thread that could not run for this long was kept from it by another, which held the GIL."""

_abandoned = threading.Event()


class Hung(Exception):
    """A call outlasted its time limit."""

    @classmethod
    def after(cls, seconds: float) -> "Hung":
        return cls(f"did not return within {seconds:g} s")


class TimedThread:
    """Makes calls one after the other. After one that did not return, it makes no more."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=_work, args=[self._jobs], daemon=True)
        self._thread.start()
        weakref.finalize(self, self._jobs.put, None)

    def call(self, function: Callable[[], T], seconds: float) -> Future[T]:
        """The finished call. Raises `Hung`, or `Terminated` if the run stops."""
        future: Future[T] = Future()
        with parking(self._thread, seconds + FROZEN_SECONDS) as cpu_seconds:
            try:
                self._jobs.put((function, future))
                wait_for(future, seconds, cpu_seconds)
            except BaseException:
                # A thread cannot be killed. This ends a loop in Python, which would otherwise slow training for good.
                identity = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(Terminated))
                raise
        return future


def wait_for(future: Future[Any], seconds: float = math.inf, cpu_seconds: Callable[[], float] = lambda: 0.0) -> None:
    """Wait until it is done. Time in which the whole process stood still counts only for the call that computed."""
    waited, began = 0.0, time.monotonic()
    while not wait([future], TICK_SECONDS).done:
        now = time.monotonic()
        waited += now - began if now - began < FROZEN_SECONDS else TICK_SECONDS
        began = now
        check_not_abandoned()
        if max(waited, cpu_seconds()) >= seconds and not future.done():
            raise Hung.after(seconds)


def side_by_side(calls: Sequence[Callable[[], T]], workers: int) -> list[T]:
    """The results of the calls, so many at a time. A signal does not wait for their tools."""
    with ThreadPoolExecutor(workers) as pool:
        try:
            return list(pool.map(lambda call: call(), calls))
        except (KeyboardInterrupt, Terminated):
            with abandoning():
                pool.shutdown(cancel_futures=True)
            raise


@contextmanager
def abandoning() -> Iterator[None]:
    """In this context, each thread that calls or waits for a tool or an environment raises `Terminated`."""
    if _abandoned.is_set():
        yield
        return
    _abandoned.set()
    try:
        yield
    finally:
        _abandoned.clear()


def check_not_abandoned() -> None:
    if _abandoned.is_set():
        raise Terminated


def without_exit(function: Callable[[], T]) -> T:
    """A tool's `sys.exit()` is an error like any other."""
    try:
        return function()
    except Terminated:
        raise
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error


def _work(jobs: SimpleQueue[Job | None]) -> None:
    try:
        while job := jobs.get():
            function, future = job
            try:
                future.set_result(without_exit(function))
            except Terminated:
                raise
            except BaseException as error:
                future.set_exception(error)
            del job, function, future  # they may hold this thread's owner, which could then never be collected
    except Terminated:
        return
