"""Runs Python that a model wrote, inside bubblewrap. docs/rewards.md says what that stops, and what it does not."""

import json
import os
import platform
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from threading import BoundedSemaphore
from typing import IO, Any

from fastgrpo.core import UserError
from fastgrpo.sandbox import guest, seccomp

WORKERS = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
_RUNNING = BoundedSemaphore(WORKERS)  # more at once would make the time limit depend on the others
_WALL_FACTOR = 3  # a program that sleeps uses no CPU time, and one on a busy machine gets less of it
_REMEDY = (
    "Install bubblewrap (apt install bubblewrap, or conda install -c conda-forge bubblewrap), on a Linux that allows "
    "user namespaces. In Docker, that takes --security-opt seccomp=unconfined --security-opt apparmor=unconfined."
)

_Arguments = dict[str, Any]


@dataclass(frozen=True)
class Limits:
    seconds: int = 5  # of CPU time
    megabytes: int = 512
    output_bytes: int = 2**20


@dataclass(frozen=True)
class Result:
    status: int | None  # the exit status, or None if the program ran out of time
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Solution:
    """Code that defines what tests call."""

    readings: Sequence[str]  # the first of these that compiles is run
    context: Sequence[str] = ()  # statements that run before it; one that fails is passed over
    name: str | None = None  # the function that it must define itself


@dataclass(frozen=True)
class Suite:
    """Python that tests a solution."""

    tests: Sequence[str]
    entry_point: str | None  # what a `check` function gets
    helpers: Sequence[str]  # statements that run before the tests
    defined: Sequence[str]  # names that are the solution's, even where a builtin has the same


@cache
def check() -> None:
    """Refuse a machine on which the sandbox does not work. There is no way to run code without it."""
    has_filter = sys.platform == "linux" and platform.machine() in seccomp.MACHINES
    if not (has_filter and shutil.which("bwrap")):
        raise UserError(f"Code that the model writes runs only in a sandbox, and there is none. {_REMEDY}")
    result = run("print(6 * 7)")
    if result.stdout != "42\n":
        raise UserError(f"The sandbox for the model's code does not start: {result.stderr.strip()[-300:]}\n{_REMEDY}")


def run(
    code: str, stdin: str = "", limits: Limits | None = None, *, echo: bool = False, inline_threads: bool = False
) -> Result:
    """Run a program.

    With `echo`, the value of a final expression is printed, as at Python's prompt. With `inline_threads`, starting a
    thread runs it to its end: contest programs start one for the sake of its stack.
    """
    args = {"code": code, "echo": echo, "inline_threads": inline_threads}
    with _RUNNING, _started(guest.run, args, limits or Limits(), stdin) as wait:
        return wait()


def call(solution: Solution, arguments: str, limits: Limits) -> Result:
    """Call the solution's function with a JSON list of arguments. The result's `stdout` is what it returns, as JSON."""
    with _RUNNING, _started(guest.call, {"solution": asdict(solution), "arguments": arguments}, limits) as wait:
        return wait()


def passes(solution: Solution, suite: Suite, limits: Limits) -> bool:
    """Return whether the tests run to their end. In a sandbox of their own, they see only what the solution returns."""
    with _RUNNING, ExitStack() as stack:
        solution_end, tests_end = socket.socketpair()
        with solution_end, tests_end:
            stack.enter_context(_started(guest.serve, {"solution": asdict(solution)}, limits, channel=solution_end))
            wait_for_tests = stack.enter_context(_started(guest.test, asdict(suite), limits, channel=tests_end))
        return wait_for_tests().status == guest.PASSED


@contextmanager
def _started(
    job: Callable[..., None], args: _Arguments, limits: Limits, stdin: str = "", channel: socket.socket | None = None
) -> Iterator[Callable[[], Result]]:
    """Start a function of guest.py in a sandbox, and yield one that waits for its result. Leaving kills it."""
    with ExitStack() as stack:

        def file(content: bytes = b"") -> IO[bytes]:
            opened = stack.enter_context(TemporaryFile())
            os.pwrite(opened.fileno(), content, 0)
            return opened

        args = {**args, "channel": channel.fileno()} if channel else args
        orders = file(json.dumps({"job": job.__name__, "args": args, **vars(limits)}).encode())
        rules = file(seccomp.program())
        stdout, stderr = file(), file()  # not pipes, so that the limit on a file's size is the limit on output
        process = subprocess.Popen(
            [*_command(rules.fileno()), str(orders.fileno())],
            stdin=file(stdin.encode(errors="replace")),
            stdout=stdout,
            stderr=stderr,
            pass_fds=[each.fileno() for each in (orders, rules, channel) if each],
            env={"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C lets the step finish, and must not turn its programs into wrong answers
        )
        stack.callback(process.wait)
        stack.callback(process.kill)

        def wait() -> Result:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_WALL_FACTOR * limits.seconds)
            status = None if process.returncode in guest.OUT_OF_TIME else process.returncode
            texts = (os.pread(output.fileno(), limits.output_bytes, 0) for output in (stdout, stderr))
            return Result(status, *(text.decode(errors="replace") for text in texts))

        yield wait


def _command(seccomp_file: int) -> list[str]:
    """Return bubblewrap's command. The sandbox sees Python, numpy and the system's libraries, and can write nowhere."""
    python = str(Path(sys.executable).resolve())
    numpy_spec: Any = find_spec("numpy")  # HumanEval+ and MBPP+ compare with it
    numpy = str(Path(numpy_spec.origin).resolve().parent)
    visible = [python, sysconfig.get_path("stdlib"), f"{sys.base_prefix}/lib", "/etc/ld.so.cache"]
    visible += ["/lib", "/lib64", "/usr/lib", "/usr/lib64", numpy, f"{numpy}.libs"]

    command = [shutil.which("bwrap") or "bwrap"]
    command += ["--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--hostname", "sandbox"]
    command += ["--cap-drop", "ALL", "--seccomp", str(seccomp_file), "--new-session", "--die-with-parent"]
    for path in visible:
        command += ["--ro-bind-try", path, path]
    command += ["--symlink", numpy, f"{guest.PACKAGES}/numpy"]  # from its own place, it finds its libraries
    command += ["--ro-bind", guest.__file__, "/guest.py", "--dev-bind", "/dev/null", "/dev/null"]
    command += ["--remount-ro", "/", "--chdir", "/"]
    return [*command, python, "-S", "-P", "/guest.py"]
