"""The clock of `train.minutes`. It is the wall's, so that the processes of one command can share a starting time."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

_STARTED = "FASTGRPO_COMMAND_STARTED"


def now() -> float:
    return time.time()


def command_started() -> float:
    """Return when the command began. A call from Python begins now."""
    return float(os.environ.get(_STARTED) or now())


@contextmanager
def timing_command() -> Iterator[None]:
    """Count from here, also in the ranks that the body starts."""
    with patch.dict(os.environ, {_STARTED: str(command_started())}):
        yield
