"""Runs a command for as long as standard input stays open, and leaves none of its processes behind.

Usage: python tether.py SECONDS COMMAND... The launcher holds the other end of that input, which the kernel closes
however the launcher ends. The command then gets SIGTERM, and SECONDS to act on it. Linux only, as CUDA is.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.1


def run(seconds: float, command: list[str]) -> int:
    prctl = ctypes.CDLL(None).prctl
    # Orphans then become our children. torchrun's ranks have sessions of their own, so no group would hold them.
    prctl(_SET_CHILD_SUBREAPER, 1)
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: child.send_signal(number))
    while child.poll() is None:
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(seconds)
            child.kill()
            child.wait()
    _kill_the_rest()
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _kill_the_rest() -> None:
    while left := psutil.Process().children(recursive=True):
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(_POLL_SECONDS)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    sys.exit(run(float(sys.argv[1]), sys.argv[2:]))
