"""Rows of named values, wherever they came from."""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, time
from numbers import Number
from operator import itemgetter
from pathlib import Path
from typing import Any

from fastgrpo.core import UserError
from fastgrpo.core.console import progress
from fastgrpo.core.pictures import Picture
from fastgrpo.gym.verdicts import spelling

MAX_ROWS = 1_000_000
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
# The columns whose text is shown before a prompt.
CONTEXT_COLUMNS = ("system", "system_prompt", "instruction", "background", "context", "contexts", "passage", "passages")
OPTION_LISTS = ("choices", "options", "answer_choices", "answer_options", "endings", "question.choices")
UNNAMED = "unnamed_"  # with its number, the name of a column that has values and no header


@dataclass(frozen=True)
class Table:
    origin: str
    columns: Mapping[str, Sequence[Any]]
    lines: Sequence[int] | None = None  # where each row starts in its file
    first_row: int = 1  # the number of its first row in the data, for data without lines
    separator: str | None = None
    splits: Sequence[str] = ()  # those of the dataset that it is a part of
    shards: Sequence["Table"] = ()  # the tables that it was joined from, in order
    is_typed: bool = False  # it may have been through Arrow, which gives each object of a column the keys of all
    folder: Path | zipfile.Path | None = None  # that of its file, from which its pictures' paths start
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for columns whose numbers stand for them

    def __post_init__(self) -> None:
        check_rows(len(self), self.origin)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def place(self, row: int) -> str:
        """Return the file and line of a row, for messages."""
        for shard in self.shards:
            if row < len(shard):
                return shard.place(row)
            row -= len(shard)
        return f"{self.origin}, line {self.lines[row]}" if self.lines else f"{self.origin}, row {self.first_row + row}"

    def folder_of(self, row: int) -> Path | zipfile.Path:
        for shard in self.shards:
            if row < len(shard):
                return shard.folder_of(row)
            row -= len(shard)
        return self.folder or Path()

    def sliced(self, start: int, stop: int) -> "Table":
        """Return the rows from `start` up to `stop`, which keep their places."""
        shards = []
        offset = 0
        for shard in self.shards:
            shards.append(shard.sliced(max(start - offset, 0), max(stop - offset, 0)))
            offset += len(shard)
        return replace(
            self,
            columns={name: cells[start:stop] for name, cells in self.columns.items()},
            lines=self.lines and self.lines[start:stop],
            first_row=self.first_row + start,
            shards=[shard for shard in shards if len(shard)],
        )

    def find(self, names: Iterable[str]) -> str | None:
        """Return the first of these columns that the table has, however its header spells it."""
        spellings = {plain(column): column for column in self.columns}
        found = (name if name in self.columns else spellings.get(plain(name)) for name in names)
        return next((column for column in found if column), None)

    def cells(self, name: str) -> Sequence[Any] | None:
        """Return a column, or by a dotted name such as `reward_model.ground_truth` a part of it, if there is one."""
        column = self.find([name])
        if column:
            return self.columns[column]
        outer, dot, key = name.rpartition(".")
        cells = self.cells(outer) if dot else None
        parts = [_part(unpacked(cell), key) for cell in cells or ()]
        return parts if any(part is not None for part in parts) else None

    def named(self, column: str) -> Sequence[Any]:
        """Return a column with the names of its classes, if it has any, in place of their numbers."""
        names = dict(enumerate(self.class_names.get(column, ())))
        return [names.get(cell, cell) for cell in self.columns[column]] if names else self.columns[column]

    def digest(self, rows: Sequence[int]) -> str:
        """Hash these rows' values. The columns' order and spelling do not count, nor whether 4 is text."""
        digest = hashlib.sha256()
        for name in sorted(self.columns, key=lambda name: (plain(name), name)):
            texts = [cell if isinstance(cell, str) else _as_text(cell) for cell in self.columns[name]]
            column = "\0".join([plain(name), *(texts[row] for row in rows), "\1"])
            digest.update(column.encode(errors="surrogatepass"))
        return digest.hexdigest()


def _as_text(cell: Any) -> str:
    """Return a text for any value that is the same in every process, which an object's repr is not."""
    if isinstance(cell, str | Number | bytes | date | time | Picture):
        return str(cell)
    if isinstance(cell, Mapping):  # Parquet gives a null for each key that only other rows have
        return json.dumps(sorted((str(key), _as_text(each)) for key, each in cell.items() if each is not None))
    if isinstance(cell, list | tuple):
        return json.dumps([_as_text(each) for each in cell])
    if isinstance(cell, set | frozenset):
        return json.dumps(sorted(map(_as_text, cell)))
    if hasattr(cell, "tolist"):
        return _as_text(cell.tolist())
    return "" if cell is None else type(cell).__name__


def _part(cell: Any, key: str) -> Any:
    if isinstance(cell, list | tuple) and key.isdecimal():
        return cell[int(key)] if int(key) < len(cell) else None
    return cell.get(key) if isinstance(cell, Mapping) else None


def unpacked(cell: Any) -> Any:
    """Parse the list or dict that a cell spells out, as a CSV file's cells must. Any other cell stays as it is."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        # numpy prints its arrays without commas, and Python would join their strings into one.
        is_array = re.fullmatch(rf"\[(?:{_STRING}\s*)+\]", cell)
        text = f"[{', '.join(re.findall(_STRING, cell))}]" if is_array else cell.replace("}\n {", "}, {")
        with suppress(ValueError):
            return spelling.literal(text)
    return cell.tolist() if hasattr(cell, "tolist") else cell  # rows that were taken from a data frame hold arrays


def plain(header: str) -> str:
    """Spell a header as a function's parameter: `Final Answer ` becomes `final_answer`."""
    return re.sub(r"[\s_-]+", "_", header.strip(" \t\n\xa0\ufeff\u200b").lower())


def check_rows(count: int, origin: str) -> None:
    if count > MAX_ROWS:
        raise UserError(
            f"{origin} has more than {MAX_ROWS:,} rows, which is the limit. "
            "Give a part of it: fewer or shorter files, or a Hub dataset's task.split='train[:100000]'."
        )


def from_records(origin: str, records: Sequence[Any], lines: Sequence[int] | None = None) -> Table:
    """Make a table of records, each a row's values by name or a bare prompt. A value that a row lacks is None."""
    if set(map(type, records)) == {dict}:
        keys = records[0].keys()
        is_regular = all(key == str(key).strip() for key in keys) and all(each.keys() == keys for each in records)
        if is_regular:  # the usual case, which is far quicker by column
            return Table(origin, {key: list(map(itemgetter(key), records)) for key in keys}, lines)
    columns: dict[str, list[Any]] = {}
    spellings: dict[str, str] = {}
    for row, record in enumerate(progress(records, f"Reading {origin}", len(records))):
        named = record if isinstance(record, Mapping) else {"prompt": record}
        for key, value in named.items():
            name = key if key in columns else spellings.setdefault(plain(str(key)), str(key).strip())
            if name != key and name in named:  # two columns, such as x and X
                name = str(key)
            if name not in columns:
                columns[name] = [None] * len(records)
            columns[name][row] = value
    return Table(origin, columns, lines)


def joined(origin: str, shards: Sequence[Table]) -> Table:
    """Concatenate tables. A column that one of them lacks is None in its rows."""
    if len(shards) == 1:
        return shards[0]
    columns: dict[str, list[Any]] = {}
    size = 0
    for shard in shards:
        spellings = {plain(name): name for name in columns if name not in shard.columns}
        for name, cells in shard.columns.items():
            known_as = name if name in columns else spellings.get(plain(name), name)
            columns.setdefault(known_as, [None] * size).extend(cells)
        size += len(shard)
        for column in columns.values():
            column += [None] * (size - len(column))
    separators = {shard.separator for shard in shards}
    separator = separators.pop() if len(separators) == 1 else None
    is_typed = any(each.is_typed for each in shards)
    names = (
        shards[0].class_names if shards and all(each.class_names == shards[0].class_names for each in shards) else {}
    )
    return Table(origin, columns, separator=separator, shards=shards, is_typed=is_typed, class_names=names)


def class_names_of(features: Mapping[str, Any]) -> dict[str, Sequence[str]]:
    """Return the names in each ClassLabel among a dataset's features."""
    return {column: feature.names for column, feature in features.items() if hasattr(feature, "int2str")}
