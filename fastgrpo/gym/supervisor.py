"""The program behind `Workers`. It imports reasoning-gym once and forks a worker for each connection.

The import takes seconds and a fork milliseconds, so a worker that hangs is simply killed and replaced.
"""

import ctypes
import multiprocessing
import os
import pkgutil
import resource
import signal
import sys
import tempfile
import threading
from contextlib import chdir, suppress
from multiprocessing.connection import Connection, wait

from fastgrpo.gym.workers import Failure

MEMORY_BYTES = 3 * 2**30
# The limit is on CPU time, so a busy machine changes no result. The wall clock only catches sleepers.
WALL_SECONDS_PER_CPU_SECOND = 20

_FORK = multiprocessing.get_context("fork")


class Worker:
    """A forked process that answers each call of a request in turn."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.owes_reply = _FORK.RawValue(ctypes.c_bool, False)
        self.seconds = _FORK.RawValue(ctypes.c_double, 0)
        self.process = _FORK.Process(target=self._serve)
        self.process.start()

    def replacement(self) -> "Worker":
        """Start a new worker on this dead one's connection. If it died in a call, the caller gets a Failure first."""
        if self.owes_reply.value:
            code = self.process.exitcode
            failure = Failure(f"crashed with exit code {code}")
            if code in (-signal.SIGPROF, -signal.SIGALRM):
                failure = Failure(f"timed out at the limit of {self.seconds.value:g} s of CPU time", timed_out=True)
            self.connection.send((failure, False))
        return Worker(self.connection)

    def _serve(self) -> None:
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # both are now the null device
        for number in (signal.SIGPROF, signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)  # fatal: no `except:` or long C call can outlast it
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # macOS has no such limit, and a lower one may be in force
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
        while True:
            name, calls, seconds = self.connection.recv()
            self.owes_reply.value = True
            self.seconds.value = seconds
            function = pkgutil.resolve_name(name)
            for count, arguments in enumerate(calls, 1):
                _set_timers(seconds)
                try:
                    result = function(*arguments)
                except BaseException as error:  # codeio's snippets may call exit()
                    result = Failure.of(error)
                _set_timers(0)
                self.connection.send((result, True))
                self.owes_reply.value = count < len(calls)


def _set_timers(seconds: float) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds * WALL_SECONDS_PER_CPU_SECOND)


def supervise(parent: int, connections: list[Connection]) -> None:
    import fastgrpo.gym.library.judging  # noqa: F401

    stop = threading.Event()  # not sys.exit(): an exception raised during a fork is swallowed
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    # Some of codeio's snippets write files. A ConnectionError means that the parent has gone.
    with tempfile.TemporaryDirectory(prefix="fastgrpo-") as folder, chdir(folder), suppress(ConnectionError):
        try:
            workers = [Worker(connection) for connection in connections]
            while os.getppid() == parent and not stop.is_set():
                workers = [each if each.process.is_alive() else each.replacement() for each in workers]
                wait([each.process.sentinel for each in workers], timeout=0.25)
        finally:
            for process in _FORK.active_children():
                process.kill()
                process.join()


if __name__ == "__main__":
    parent, *descriptors = map(int, sys.argv[1:])
    supervise(parent, [Connection(descriptor) for descriptor in descriptors])
