"""The caller's end of the worker processes: start them, hand out calls, collect results."""

import contextlib
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, cast

from fastgrpo.core import RunError

_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # several generators iterate over sets of strings
    "PYTHONWARNINGS": "ignore",
    "MPLBACKEND": "agg",  # a notebook's backend cannot load outside the notebook
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_NOT_THE_USERS = ("<", str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib")))

Calls = Sequence[tuple[Any, ...]]


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of a call that raised, crashed or ran out of time."""

    reason: str
    timed_out: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Describe the error, with the line that led to it if that is in the user's own code."""
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        return cls(f"{type(error).__name__}: {error}".removesuffix(": ")[:300] + place)


class Workers:
    """Named groups (lanes) of worker processes. Each lane takes one request at a time, and waits for no other lane."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        self._widths = widths
        self._lane_locks = {lane: threading.Lock() for lane in widths}
        self._lock = threading.Lock()
        self._supervisor: _Supervisor | None = None
        self._closed = False

    def _running(self) -> "_Supervisor":
        with self._lock:
            if self._closed:
                raise RunError("The reasoning-gym workers are closed.")
            if self._supervisor is None or not self._supervisor.stop.alive:
                self._supervisor = _Supervisor(self._widths)
            return self._supervisor

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._supervisor:
                self._supervisor.stop()

    def map(self, lane: str, function: str, calls: Calls, seconds: float) -> list[Any]:
        """Return the result of `module:function` for each call, or a Failure. `seconds` limits each call."""
        if not calls:
            return []
        with self._lane_locks[lane]:
            for _ in range(2):
                supervisor = self._running()
                try:
                    return _exchange(supervisor.lanes[lane], function, calls, seconds)
                except (EOFError, OSError):
                    supervisor.stop()
                except BaseException:
                    supervisor.stop()  # or the next request would read the replies to this one
                    raise
        raise RunError("The reasoning-gym workers keep stopping. Check that `import reasoning_gym` works.")


class _Supervisor:
    def __init__(self, widths: Mapping[str, int]) -> None:
        self.lanes: dict[str, list[Connection]] = {}
        far_ends: list[Connection] = []
        for lane, width in widths.items():
            pipes = [Pipe() for _ in range(width)]
            self.lanes[lane] = [ours for ours, _ in pipes]
            far_ends += [theirs for _, theirs in pipes]
        descriptors = [each.fileno() for each in far_ends]
        search_path = os.pathsep.join(folder for folder in sys.path if folder)
        # A fresh interpreter: multiprocessing would copy torch's memory or run the caller's script again.
        process = subprocess.Popen(
            [sys.executable, "-Pm", "fastgrpo.gym.supervisor", str(os.getpid()), *map(str, descriptors)],
            env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": search_path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,  # out of reach of Ctrl-C
        )
        for theirs in far_ends:
            theirs.close()
        self.stop = weakref.finalize(self, _stop, process, os.getpid())


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # a fork of the caller runs its finalizers too
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def _exchange(connections: list[Connection], function: str, calls: Calls, seconds: float) -> list[Any]:
    """Deal the calls out to the workers in turn, and return the results in the order of the calls."""
    results: list[Any] = [None] * len(calls)
    owed = {each: deque(range(first, len(calls), len(connections))) for first, each in enumerate(connections)}

    def request(connection: Connection) -> None:
        if owed[connection]:
            connection.send((function, [calls[position] for position in owed[connection]], seconds))

    for connection in connections:
        request(connection)
    while busy := [each for each in connections if owed[each]]:
        for connection in busy if len(busy) == 1 else cast(list[Connection], wait(busy)):
            results[owed[connection].popleft()], worker_lives = connection.recv()
            if not worker_lives:  # its replacement knows nothing of the calls that are left
                request(connection)
    return results
