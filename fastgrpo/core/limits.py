"""Reports a user's function that does not return, and keeps the time for a run that has been asked to stop."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

log = logging.getLogger(__name__)

REPORT_SECONDS = 60.0
GRACE_SECONDS = 10.0  # schedulers commonly follow SIGTERM with SIGKILL after 30 s
TICK_SECONDS = 1.0


class Terminated(SystemExit):
    """Raised for SIGTERM. Unlike a `sys.exit()` in the user's function, it is not that function's fault."""


@dataclass
class _Call:
    role: str
    began: float
    report_after: float
    interruption: BaseException | None = None


class _Watchdog:
    def __init__(self) -> None:
        self.on_tick: Callable[[], None] | None = None
        self._calls: dict[int, _Call] = {}
        """Each thread's."""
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
        if call := self._calls.get(threading.get_ident()):
            call.interruption = error
        raise error

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._watch, name="fastgrpo-watchdog", daemon=True)
            self._thread.start()

    def overdue(self) -> str | None:
        """Describe the oldest call in progress, if it has outlasted the grace."""
        call = self._oldest()
        return _running(call) if call and time.monotonic() - call.began >= GRACE_SECONDS else None

    def _oldest(self) -> _Call | None:
        return min(self._calls.copy().values(), key=lambda call: call.began, default=None)

    def _watch(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            call = self._oldest()
            if call and time.monotonic() - call.began >= call.report_after:
                call.report_after *= 2
                log.warning("%s If it hangs, Ctrl-C or SIGTERM saves the finished steps.", _running(call))
            on_tick = self.on_tick
            if on_tick:
                on_tick()


WATCHDOG = _Watchdog()


def _running(call: _Call) -> str:
    return f"{call.role} has been running for {time.monotonic() - call.began:.0f} s."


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
