"""How a run ends early: on a signal, or on an error, which it explains and frees its memory after."""

import gc
import logging
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from fastgrpo.core import limits, ranks
from fastgrpo.core.disk import error_chain, explaining_disk_errors
from fastgrpo.core.limits import WATCHDOG, Terminated
from fastgrpo.runs import Checkpoints, RunFolder
from fastgrpo.runs.folder import has_weights

log = logging.getLogger(__name__)

RESUMING = "The same command then goes on from the last checkpoint."


class StopRequest:
    """Handles Ctrl-C, a notebook's interrupt and SIGTERM. Each ends the run at once, except inside `deferred`."""

    def __init__(self) -> None:
        self.signal = 0
        self.is_changing_weights = False  # nothing could be saved then, so a second Ctrl-C has to wait too
        self.check: Callable[[int], None] | None = None  # every rank calls it after each step; it stops by raising
        self._is_saving = False
        self._deadline: float | None = None  # until when SIGTERM waits for the step
        self._extra_interrupts = 0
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
        """Hold signals back until the body, which watches `signal`, has saved and returned.

        A second Ctrl-C, a signal while a user's function hangs, or SIGTERM in a slow step raises in the body.
        """
        self._is_deferred = True
        WATCHDOG.on_tick = self._resend_signal
        WATCHDOG.start()
        try:
            yield
        finally:
            self._is_deferred = False
            WATCHDOG.on_tick = None
        if self.signal:
            _end(self.signal)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Keep SIGTERM's deadline from cutting a checkpoint short."""
        self._is_saving = True
        try:
            yield
        finally:
            self._is_saving = False

    def _handle(self, number: int, _: object) -> None:
        if not self._is_deferred:
            _end(number)
        cause = self._cause_to_drop_step()
        if cause:
            self.signal = number
            self._deadline = math.inf  # the way out is not to be interrupted again
            _warn(f"{cause} Stopping without it.")
            _end(number)
        if self.signal and number == signal.SIGINT:
            self._extra_interrupts += 1
        if self._extra_interrupts > (1 if self.is_changing_weights else 0):
            _end(number)
        self.signal = number
        if number == signal.SIGTERM and self._deadline is None:
            self._deadline = time.monotonic() + limits.GRACE_SECONDS
        if self._extra_interrupts:
            _warn("Stopping once this update is saved. Ctrl-C now stops at once, without saving.")
        else:
            _warn("Stopping after this step, to save it. Ctrl-C now drops this step, and saves those before it.")

    def _resend_signal(self) -> None:
        """Send the signal again when it can wait no longer. Only its handler can interrupt the main thread."""
        if self.signal and self._cause_to_drop_step():
            signal.pthread_kill(threading.main_thread().ident or 0, self.signal)

    def _cause_to_drop_step(self) -> str | None:
        if self._is_saving:
            return None
        # Elsewhere, a rank that left would keep the others waiting for it.
        can_drop = not self.is_changing_weights and (ranks.count() == 1 or ranks.can_fail())
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        hung_function = WATCHDOG.overdue()
        if not hung_function and can_drop and is_late:
            return "The step takes too long to wait for."
        return hung_function


def _warn(text: str) -> None:
    with suppress(RuntimeError):  # the signal may have come in the middle of a write to stderr
        log.warning("%s", text)


def _end(number: int) -> NoReturn:
    WATCHDOG.interrupt(KeyboardInterrupt() if number == signal.SIGINT else Terminated(128 + number))


@contextmanager
def explaining_failures(folder: RunFolder) -> Iterator[None]:
    """Say how to go on after an interrupt, and turn a disk's errors into ones with a remedy."""
    try:
        with explaining_disk_errors(folder.path, RESUMING):
            yield
    except (KeyboardInterrupt, SystemExit):
        if ranks.is_writer():
            log.warning("Stopped. %s", _how_to_resume(folder))
        raise


@contextmanager
def releasing_memory() -> Iterator[None]:
    """Free what the body made, even if a cycle holds it, or the frames of an exception that a notebook keeps."""
    try:
        yield
    except BaseException as error:
        for cause in error_chain(error):
            traceback.clear_frames(cause.__traceback__)
        raise
    finally:
        gc.collect()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()


def _how_to_resume(folder: RunFolder) -> str:
    if has_weights(folder.path):
        return f"The trained weights are in {folder.path}; run the same command again to finish."
    saved = Checkpoints(folder).newest_first() or Checkpoints(folder, "warm").newest_first()
    if saved:
        return f"Run the same command again to resume from step {saved[0].step}, saved in {saved[0].path}."
    return "No step was saved yet, so the same command starts from the beginning."
