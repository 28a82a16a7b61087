"""Calls a function in a fresh Python process, and brings back its log, its result or its error."""

import logging
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from fastgrpo.core import RunError, UserError


def call_in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, called without a GPU. All of them, and the result, must be picklable."""
    ours, theirs = Pipe()
    with TemporaryDirectory(prefix="fastgrpo-") as temporary, ours:
        path = os.pathsep.join(filter(None, sys.path))
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path, "TMPDIR": temporary}
        # Not multiprocessing, which would run the caller's script again.
        command = [sys.executable, "-Pc", f"import {__name__} as process; process.serve({theirs.fileno()})"]
        with theirs:  # closing our copy lets us see the child's end as the end of the pipe
            child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        try:
            with suppress(EOFError, ConnectionError):
                ours.send((function, arguments))
                while isinstance(message := ours.recv(), logging.LogRecord):
                    logging.getLogger(message.name).log(message.levelno, "%s", message.msg)
                if isinstance(message, Exception):
                    raise message
                return message
            code = child.wait()
        finally:
            child.kill()
            child.wait()
    if code == -signal.SIGKILL:
        raise RunError("The export was killed, most likely for lack of memory. It needs 2 to 4 bytes a weight.")
    raise RunError(f"The export's process ended with status {code}. `fastgrpo export` in a terminal shows why.")


def serve(descriptor: int) -> None:
    """Receive the call in the fresh process, make it, and send back its result or its error."""
    connection = Connection(descriptor)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the caller gets the interrupt too, and reports it
    logger = logging.getLogger("fastgrpo")
    logger.addHandler(QueueHandler(SimpleNamespace(put_nowait=connection.send)))
    logger.setLevel(logging.DEBUG)  # the caller's own level decides
    logger.propagate = False
    try:
        function, arguments = connection.recv()
        connection.send(function(*arguments))
    except (UserError, RunError) as error:
        connection.send(error)
    except OSError as error:  # a library's own kind may not survive pickling
        connection.send(OSError(str(error)))
    except Exception:
        connection.send(RunError(f"The export failed:\n{traceback.format_exc()}"))
