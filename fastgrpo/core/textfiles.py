"""Reads text files as people save them, and writes our own."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from fastgrpo.core.disk import staged
from fastgrpo.core.errors import UserError

log = logging.getLogger(__name__)

MAX_BYTES = 512 * 2**20


def read_bytes(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    try:
        size = path.stat().st_size
        if size > max_bytes:
            raise UserError(f"{path} holds {size / 2**20:,.0f} MiB; the limit is {max_bytes / 2**20:,.0f} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    return decode(read_bytes(path, max_bytes), str(path))


def decode(data: bytes, origin: str, encoding: str | None = None, remedy: str = "Save it as UTF-8") -> str:
    """Return the text, with LF line ends. What is not Unicode is read as `encoding`, and refused without one."""
    unicode = json.detect_encoding(data).removesuffix("-sig")
    # With no sample to judge, Unicode wins wherever it is valid. Judged as prose, UTF-8 formulas come out garbled.
    allowed = [unicode, encoding or unicode]
    reading = from_bytes(data, cp_isolation=allowed, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if reading is None:
        line = data.decode(encoding or unicode, "replace").partition("\ufffd")[0].count("\n") + 1
        kinds = f"neither Unicode nor {encoding}" if encoding else "not Unicode"
        raise UserError(f"{origin}, line {line}: the text is {kinds}. {remedy}.")
    # Files joined end to end keep their byte order marks.
    text = str(reading).replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{origin} is not a text file: line {line} holds a NUL character.")
    if not reading.encoding.startswith("utf"):
        log.info("%s is not Unicode, and is read as %s.", origin, encoding)
    return text


def unfenced(text: str) -> str:
    """Return the text without a Markdown fence around all of it. Lines keep their numbers."""
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that a reader never meets half of it."""
    with staged(path) as new:
        new.write_text(text, encoding="utf-8")


def append_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))


def iter_records(path: Path, check: Callable[[Any], object] = lambda _: None) -> Iterator[dict[str, Any]]:
    """Yield what `append_records` wrote, less a torn last line. `check` refuses a record with a ValueError."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n"):
                try:
                    record = json.loads(line)
                    check(record)
                except (ValueError, RecursionError):
                    raise UserError(f"{path}, line {number} is damaged, or fastgrpo did not write it.") from None
                yield record


def read_records(path: Path) -> list[dict[str, Any]]:
    return list(iter_records(path))


def recover_records(path: Path) -> list[dict[str, Any]]:
    """Read the records, and cut a torn last line off the file, so that more can be appended."""
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    return read_records(path)
