"""Time limits for the user's code on threads: report a call that takes long, and give up one that takes too long."""

import ctypes
import logging
import math
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

from fastgrpo.core.parking import parking

log = logging.getLogger(__name__)

T = TypeVar("T")

REPORT_SECONDS = 60.0
GRACE_SECONDS = 10.0  # schedulers commonly follow SIGTERM with SIGKILL after 30 s
TICK_SECONDS = 1.0
POLL_SECONDS = 0.05
_FROZEN_SECONDS = 1.0  # a thread that could not run for this long was kept from it by another, which held the GIL
_REPEAT_SECONDS = 0.5

_abandoned = threading.Event()


class Terminated(SystemExit):
    """Raised for SIGTERM. Unlike a `sys.exit()` in the user's function, it is not that function's fault."""


class Hung(Exception):
    """A call outlasted its time limit."""

    @classmethod
    def after(cls, seconds: float) -> "Hung":
        return cls(f"did not return within {seconds:g} s")


class _OutOfTime(BaseException):
    """Ends an inline call. No `except Exception` in the user's code catches it."""


@dataclass
class _Call:
    role: str
    began: float
    report_after: float
    interruption: BaseException | None = None

    def __str__(self) -> str:
        return f"{self.role} has been running for {time.monotonic() - self.began:.0f} s."


class _Watchdog:
    """Reports a call that does not return, and keeps the time for a run that has been asked to stop."""

    def __init__(self) -> None:
        self.on_tick: Callable[[], None] | None = None
        self._calls: dict[int, _Call] = {}  # by thread
        self._thread: threading.Thread | None = None

    @contextmanager
    def watching(self, role: str) -> Iterator[None]:
        self.start()
        thread = threading.get_ident()
        call = _Call(role, time.monotonic(), REPORT_SECONDS)
        try:
            self._calls[thread] = call
            with sharing_the_gil():
                yield
        finally:
            self._calls.pop(thread, None)
        if call.interruption:
            raise call.interruption

    def interrupt(self, error: BaseException) -> NoReturn:
        """Raise the error. If a bare `except` in the user's function swallows it, the call still ends in it."""
        call = self._calls.get(threading.get_ident())
        if call:
            call.interruption = error
        raise error

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="fastgrpo-watchdog", daemon=True)
            self._thread.start()

    def overdue(self) -> str | None:
        """Describe the oldest call in progress, if it has outlasted the grace."""
        call = self._oldest()
        return str(call) if call and time.monotonic() - call.began >= GRACE_SECONDS else None

    def _oldest(self) -> _Call | None:
        return min(self._calls.copy().values(), key=lambda call: call.began, default=None)

    def _watch(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            call = self._oldest()
            if call and time.monotonic() - call.began >= call.report_after:
                call.report_after *= 2
                log.warning("%s If it hangs, Ctrl-C or SIGTERM saves the finished steps.", str(call))
            on_tick = self.on_tick
            if on_tick:
                on_tick()


WATCHDOG = _Watchdog()


@contextmanager
def sharing_the_gil() -> Iterator[None]:
    """Let other threads run during a runaway regular expression, which pauses only for a signal's handler.

    The timer counts CPU time, and leaves SIGALRM to the user's own time limits.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGPROF) == signal.SIG_DFL:
        signal.signal(signal.SIGPROF, _do_nothing)  # for good: a late SIGPROF would otherwise end the process
        signal.siginterrupt(signal.SIGPROF, False)
    if not is_main or signal.getsignal(signal.SIGPROF) is not _do_nothing:  # a profiler may have the timer
        yield
        return
    before = signal.setitimer(signal.ITIMER_PROF, TICK_SECONDS, TICK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, *before)


def _do_nothing(*_: object) -> None:
    pass


class TimedThread:
    """Makes calls one after the other. After one that did not return, it makes no more."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=_work, args=[self._jobs], daemon=True)
        self._thread.start()
        weakref.finalize(self, self._jobs.put, None)

    def call(self, function: Callable[[], T], seconds: float) -> Future[T]:
        """Return the finished call. Raises `Hung`, or `Terminated` if the run stops."""
        future: Future[T] = Future()
        with parking(self._thread, seconds + _FROZEN_SECONDS) as cpu_seconds:
            try:
                self._jobs.put(partial(_fulfil, future, partial(_without_exit, function)))
                wait_for(future, seconds, cpu_seconds)
            except BaseException:
                # A thread cannot be killed. This ends a loop in Python, which would otherwise slow training for good.
                identity = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(Terminated))
                raise
        return future


def _work(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    """Run the jobs of a `TimedThread` until None arrives. As a method, it would keep its owner alive."""
    with suppress(Terminated):
        while job := jobs.get():
            job()
            del job  # it may hold this thread's owner, which could then never be collected


def _fulfil(future: Future[T], function: Callable[[], T]) -> None:
    """Give the future the function's result or error. `Terminated` ends the thread instead."""
    try:
        future.set_result(function())
    except Terminated:
        raise
    except BaseException as error:
        future.set_exception(error)


def start_thread(function: Callable[[], T], name: str | None = None) -> Future[T]:
    """Call the function on a thread of its own, which does not keep the process from exiting if it hangs."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=_fulfil, args=[future, function], name=name, daemon=True).start()
    return future


def wait_for(future: Future[Any], seconds: float = math.inf, cpu_seconds: Callable[[], float] = lambda: 0.0) -> None:
    """Wait until the future is done. Time in which the process stood still counts only for the call that computed."""
    waited = 0.0
    began = time.monotonic()
    while not wait([future], POLL_SECONDS).done:
        now = time.monotonic()
        waited += now - began if now - began < _FROZEN_SECONDS else POLL_SECONDS
        began = now
        check_not_abandoned()
        if max(waited, cpu_seconds()) >= seconds and not future.done():
            raise Hung.after(seconds)


def call_inline(function: Callable[[], T], seconds: float) -> T:
    """Call the function on this thread. A signal keeps the time, so only the main thread has a limit."""
    if threading.current_thread() is not threading.main_thread():
        return _without_exit(function)
    caller = threading.get_ident()
    ended = threading.Event()

    def interrupt(*_: object) -> None:
        if not ended.is_set():
            raise _OutOfTime

    def keep_time() -> None:
        pause = min(seconds, threading.TIMEOUT_MAX)
        while not ended.wait(pause):
            signal.pthread_kill(caller, signal.SIGURG)  # SIGALRM is left to the function's own limits
            pause = _REPEAT_SECONDS  # the function may catch everything

    before = signal.signal(signal.SIGURG, interrupt)
    try:
        try:
            threading.Thread(target=keep_time, daemon=True).start()
            return _without_exit(function)
        finally:
            ended.set()
    except _OutOfTime:
        ended.set()  # it may have come just before the line above
        raise Hung.after(seconds) from None
    finally:
        signal.signal(signal.SIGURG, before or signal.SIG_DFL)


def _without_exit(function: Callable[[], T]) -> T:
    """Call the function, and turn its `sys.exit()` into an error like any other."""
    try:
        return function()
    except Terminated:
        raise
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error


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
