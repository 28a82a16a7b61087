"""The trainer's end of the line protocol."""

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from fastgrpo.core import UserError
from fastgrpo.qlora.client import escape, unescape

_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LARGEST_REWARD = 3.4e38  # the protocol's numbers are 32-bit floats


class Stop(BaseException):
    """The driver wants the adapter saved and the run ended. No library's `except Exception` may take it."""


def parse_prompt(line: str) -> str:
    word, _, text = line.partition(" ")
    if word != "PROMPT":
        raise UserError(f"Expected 'PROMPT <text>' or 'STOP', but got {line!r:.80}.")
    return unescape(text)


def parse_rewards(line: str, count: int) -> list[float]:
    words = line.split()
    if words[:1] != ["REWARD"]:
        raise UserError(f"Expected 'REWARD <r1> ... <r{count}>' or 'STOP', but got {line!r:.80}.")
    if len(words) - 1 != count:
        raise UserError(f"Expected {count} rewards, but got {len(words) - 1}.")
    for word in words[1:]:
        if not _NUMBER.fullmatch(word) or abs(float(word)) > _LARGEST_REWARD:
            raise UserError(f"A reward must be a finite number, but got {word!r:.80}.")
    return [float(word) for word in words[1:]]


def decimal(value: float) -> str:
    """Format a number as drivers match it: digits and a point, with no exponent and no minus before a zero."""
    return f"{value:z.6f}"


class Channel:
    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._should_stop = False
        self._may_stop = False

    def send(self, head: str, text: str | None = None) -> None:
        line = f"[QLORA:{head}]" + ("" if text is None else f" {escape(text)}")
        could_stop = self._may_stop
        self._may_stop = False  # a signal must not leave half a line
        try:
            self._outgoing.write(line.encode("utf-8", "replace") + b"\n")
            self._outgoing.flush()
        except BrokenPipeError:
            self._should_stop = True
        self.allow_stop(could_stop)

    def ask(self, head: str) -> str:
        self.send(head)
        raw = self._incoming.readline()
        if not raw or raw.strip() == b"STOP":
            raise Stop
        try:
            return raw.decode("utf-8").removesuffix("\n").removesuffix("\r")
        except UnicodeDecodeError as error:
            raise UserError(f"The driver's line is not UTF-8: {raw!r:.80}.") from error

    def allow_stop(self, allowed: bool) -> None:
        """Say whether a signal may raise Stop now. One that came while it might not is raised here."""
        self._may_stop = allowed and not self._should_stop
        if allowed and self._should_stop:
            raise Stop

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        def request_stop(*_: Any) -> None:
            self._should_stop = True
            self.allow_stop(self._may_stop)

        previous = {number: signal.signal(number, request_stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
