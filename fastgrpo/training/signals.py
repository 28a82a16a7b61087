"""Ctrl-C, a notebook's interrupt and SIGTERM."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

log = logging.getLogger(__name__)


class StopRequest:
    """A signal ends the run at once, except inside `deferred`."""

    def __init__(self) -> None:
        self.signal = 0
        self._is_deferred = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()  # no other may set a handler
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """The body watches `signal` and returns when it has saved; the signal then takes effect."""
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
        if self.signal:
            _end(self.signal)

    def _handle(self, number: int, _: object) -> None:
        if not self._is_deferred or (self.signal and number == signal.SIGINT):
            _end(number)
        self.signal = number
        with suppress(RuntimeError):  # the signal may have come in the middle of a write to stderr
            log.warning("Stopping after this step, to save it. Ctrl-C now stops at once.")


def _end(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
