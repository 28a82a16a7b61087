"""Reads data files, compressed or not: JSON, Parquet and plain text here, CSV in grids.py, Excel in workbooks.py."""

import bz2
import gzip
import json
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePath
from typing import Any

from fastgrpo.config import TaskConfig
from fastgrpo.config.references import COMPRESSIONS, TABLE_SUFFIXES
from fastgrpo.core import UserError
from fastgrpo.core.console import progress
from fastgrpo.core.textfiles import MAX_BYTES, decode, read_bytes, unfenced
from fastgrpo.problems.tables.grids import read_delimited
from fastgrpo.problems.tables.table import CONTEXT_COLUMNS, Table, check_rows, class_names_of, from_records, plain
from fastgrpo.problems.tables.template import PromptTemplate
from fastgrpo.problems.tables.workbooks import read_workbook

File = Path | zipfile.Path

_NAME_THE_ENCODING = (
    "Save it as UTF-8 (in Excel, CSV UTF-8), or set task.encoding to its code page: "
    "cp1252 for Western Europe, cp1250 for Central Europe, cp1251 for Cyrillic, gbk, shift_jis"
)
_FIRST_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "conversations")
PROMPT_COLUMNS = (*_FIRST_PROMPT_COLUMNS, "instruction", "question_stem", "ctx")
_VALUE_START = re.compile(r"[^\s,\ufeff]")
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def prompt_columns_of(task: TaskConfig) -> list[str]:
    """Return the columns that the task's prompts could come from, by which a header is recognised."""
    usual = _FIRST_PROMPT_COLUMNS if task.has_old_reader else PROMPT_COLUMNS
    names = [task.prompt_column] if task.prompt_column else list(usual)
    return names + (PromptTemplate(task.prompt_template).variables if task.prompt_template else [])


def read_file(file: File, task: TaskConfig) -> Table | dict[str, Table]:
    """Read a file's rows. A workbook's come by sheet, and those of a JSON file with splits by split."""
    content = _read_content(file, task)
    folder: Any = file.parent
    if isinstance(content, Table):
        return replace(content, folder=folder)
    return {name: replace(table, folder=folder) for name, table in content.items()}


def _read_content(file: File, task: TaskConfig) -> Table | dict[str, Table]:
    origin = str(file)
    suffix = format_of(file.name)
    prompt_columns = prompt_columns_of(task)
    if suffix not in TABLE_SUFFIXES:
        raise UserError(
            f"Cannot read the format of {file}. Save it as one of: {', '.join(TABLE_SUFFIXES)}. "
            f"A file may be compressed as {', '.join(COMPRESSIONS)}, and several may be in a folder or a .zip."
        )
    data = _read_unpacked(file)
    if suffix == ".parquet":
        return _read_parquet(data, origin)
    if suffix == ".xlsx":
        return read_workbook(data, origin, prompt_columns, as_stored=task.has_old_reader)
    encoding = task.encoding or ("cp1252" if task.has_old_reader else None)
    text = decode(data, origin, encoding, _NAME_THE_ENCODING)
    # Undo what the file picked up on its way: a DOS end mark, a Markdown fence, macOS's loose accents.
    text = unicodedata.normalize("NFC", unfenced(text.removesuffix("\x1a")))
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _read_json(text, origin, prompt_columns, () if task.has_old_reader else CONTEXT_COLUMNS)
    # Excel saves a table as "Unicode Text" with tabs, under the name .txt.
    if suffix != ".txt" or task.answer_column or "\t" in text.lstrip().partition("\n")[0].strip():
        return read_delimited(text, origin, prompt_columns, keeps_unnamed=not task.has_old_reader)
    prompts = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    return Table(origin, {prompt_columns[0]: list(prompts.values())}, list(prompts))


def format_of(name: str) -> str:
    """Return the file's suffix, less that of any compression."""
    path = PurePath(name.lower())
    return path.with_suffix("").suffix if path.suffix in COMPRESSIONS else path.suffix


def _read_unpacked(file: File) -> bytes:
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}
    opener = openers.get(file.suffix.lower())
    if opener is None and isinstance(file, Path):
        return read_bytes(file)
    try:
        with file.open("rb") as stream:
            data: bytes = (opener(stream) if opener else stream).read(MAX_BYTES + 1)
    except (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot unpack {file}: {str(error).rstrip('.')}. Copy or download it again.") from error
    if len(data) > MAX_BYTES:
        raise UserError(f"{file} unpacks to more than {MAX_BYTES // 2**20} MiB, which is the limit.")
    return data


def _open_zstd(stream: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stream, "zstd")


def _read_parquet(data: bytes, origin: str) -> Table:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)) as file:
            check_rows(file.metadata.num_rows, origin)
            names = _class_names(file.schema_arrow)
            return Table(origin, file.read().to_pydict(), is_typed=True, class_names=names)
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {origin} as Parquet: {error}") from error


def _class_names(schema: Any) -> dict[str, Sequence[str]]:
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):  # the library is slow to import
        return {}
    from datasets import Features

    return class_names_of(Features.from_arrow_schema(schema))


def _read_json(text: str, origin: str, prompt_columns: list[str], shared: Sequence[str]) -> Table | dict[str, Table]:
    """Read JSON or JSON Lines, whatever the file's name says. A `shared` text beside the rows becomes a column."""
    records = _parse_tidy_lines(text)
    if records:
        return from_records(origin, records, range(1, len(records) + 1))
    found = list(progress(_json_values(text, origin), f"Reading {origin}", text.count("\n")))
    document, line = found[0] if len(found) == 1 else (None, 0)
    if isinstance(document, list):
        return from_records(origin, document)
    if not isinstance(document, dict):
        return from_records(origin, [value for value, _ in found], [line for _, line in found])
    table = from_columns(origin, document, prompt_columns)
    if table is not None:
        return table
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    texts = {key: value for key, value in document.items() if isinstance(value, str) and plain(key) in shared}
    has_rows = any(isinstance(row, dict) and _names_prompts(row, prompt_columns) for row in chain(*lists.values()))
    own_keys = document.keys() - texts.keys() if has_rows else document.keys()
    if not _names_prompts(own_keys, prompt_columns):  # or else the document is one row
        if len(lists) == 1:
            return _with_texts(from_records(origin, *lists.values()), texts)
        hold_objects = lists and all(rows and isinstance(rows[0], dict) for rows in lists.values())
        if hold_objects or lists.keys() & SPLIT_WORDS:
            return {key: _with_texts(from_records(f"{origin} ({key})", rows), texts) for key, rows in lists.items()}
    return from_records(origin, [document], [line])


def _with_texts(table: Table, texts: Mapping[str, str]) -> Table:
    repeated = {key: [text] * len(table) for key, text in texts.items()}
    return replace(table, columns={**repeated, **table.columns})


def from_columns(origin: str, document: Mapping[str, Any], prompt_columns: Sequence[str]) -> Table | None:
    """Make a table of a document that holds a list for each column. Return None for a single row, or for splits."""
    if not (_names_prompts(document, prompt_columns) and all(isinstance(each, list) for each in document.values())):
        return None
    prompts = [cells for key, cells in document.items() if _names_prompts([key], prompt_columns)]
    if any(isinstance(cell, dict) for cell in chain(*prompts)):  # one row's messages
        return None
    if len({len(cells) for cells in document.values()}) > 1:
        sizes = ", ".join(f"{len(cells)} in '{key}'" for key, cells in document.items())
        raise UserError(f"The columns of {origin} differ in length: {sizes:.300}.")
    return Table(origin, {str(key).strip(): cells for key, cells in document.items()})


def _names_prompts(keys: Iterable[str], prompt_columns: Sequence[str]) -> bool:
    return not {plain(str(key)) for key in keys}.isdisjoint(map(plain, prompt_columns))


def _parse_tidy_lines(text: str) -> list[Any] | None:
    """Parse JSON Lines in one call, for speed. Return None unless each line holds exactly one value."""
    text = text.rstrip()
    if "\n" not in text:
        return None
    with suppress(ValueError, RecursionError):
        values = json.loads("[" + text.replace("\n", ",") + "]", object_pairs_hook=_without_duplicates)
        return values if len(values) == text.count("\n") + 1 else None
    return None


def _json_values(text: str, origin: str) -> Iterator[tuple[Any, int]]:
    """Yield the values that follow one another in the text, each with the line that it starts on."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)
    line = 1
    start = end = 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row that is cut short shows only at the start of the next one.
            where = line if error.lineno == line + 1 and error.colno == 1 else error.lineno
            reason = error.msg.removesuffix(" at").removesuffix(" starting")
            if text.startswith(("#", "//", "/*"), error.pos):
                reason = "Remove the comment"
            elif text.startswith(("}", "]"), error.pos) and text[start : error.pos].rstrip().endswith(","):
                reason = "Remove the comma before the closing bracket"
            raise UserError(f"{origin}, line {where}: this is not valid JSON. {reason}.") from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin}, from line {line}: {error}.") from error
        yield value, line


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"an object has '{next(key for key in keys if keys.count(key) > 1)}' twice")
    return record
