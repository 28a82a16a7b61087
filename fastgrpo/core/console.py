"""The terminal: results on stdout, logs and progress on stderr, and no control characters from data."""

import logging
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from fastgrpo.core.secrets import redacted

T = TypeVar("T")

_MANY_ROWS = 100_000
_PATIENCE = 2  # seconds
# Control characters but for the tab and the line feed, marks that reverse text, and halves of characters.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Return the text with whatever a terminal would obey spelt out as escapes. Use it on users' and model text."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def program() -> str:
    """Return what starts fastgrpo in the user's shell. An environment need not be activated."""
    return "fastgrpo" if shutil.which("fastgrpo") else str(Path(sys.executable).with_name("fastgrpo"))


def command_line(words: Iterable[str]) -> str:
    """Quote the words for a shell. One that `printable` would alter is spelt in escapes, as bash and zsh read them."""

    def quote(word: str) -> str:
        if not _UNPRINTABLE.search(word):
            return shlex.quote(word)
        return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"

    return " ".join(map(quote, words))


def progress(rows: Iterable[T], title: str, total: int, unit: str = "rows") -> Generator[T, None, None]:
    """Yield the rows, with a progress bar if they are many, or once they have proved slow."""
    remaining = iter(rows)
    done = 0
    if total < _MANY_ROWS:  # not tqdm's own delay: a line of the log would draw the bar early, and leave it there
        deadline = time.monotonic() + _PATIENCE
        for row in remaining:
            yield row
            done += 1
            if time.monotonic() > deadline:
                break
        else:
            return
    yield from tqdm(remaining, printable(title), total, leave=False, initial=done, unit=f" {unit}")


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(printable(redacted(self.format(record))), file=sys.stderr)


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), None
    return True


@contextmanager
def _redacting(handlers: Iterable[logging.Handler]) -> Iterator[None]:
    """Hide secrets from a caller's handlers, for the block alone: they may serve other loggers too."""
    unfiltered = [handler for handler in handlers if _redact not in handler.filters]  # calls may be nested
    for handler in unfiltered:
        handler.addFilter(_redact)
    try:
        yield
    finally:
        for handler in unfiltered:
            handler.removeFilter(_redact)


@contextmanager
def logs_on_stderr() -> Iterator[None]:
    """Show our log, unless the caller has given it a handler."""
    logger = logging.getLogger("fastgrpo")
    if logger.handlers:
        with _redacting(logger.handlers):
            yield
        return
    handler = _TqdmHandler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False  # libraries add handlers to the root, which would print each line twice
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def stdout_to_stderr() -> Iterator[int]:
    """Send whatever libraries print, from Python or C, to stderr. Yields a descriptor for the real stdout."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        yield real
    finally:
        sys.stdout.flush()
        os.dup2(real, 1)
        os.close(real)
