"""Reads a table's columns row by row, and keeps count of the rows that cannot be used."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from fastgrpo.config import TaskConfig
from fastgrpo.core import UserError, suggest
from fastgrpo.core.console import progress
from fastgrpo.problems.tables.damage import check_undamaged, rows_to_inspect
from fastgrpo.problems.tables.table import Table, from_records
from fastgrpo.rewards.loading import describe, load_function

log = logging.getLogger(__name__)

_FEW = 5  # rows that may always be skipped; beyond that, a tenth


class RowReader:
    def __init__(self, table: Table, config: TaskConfig) -> None:
        self.table = table
        self.config = config
        self.faults: dict[int, str] = {}
        self.used: set[str] = set()  # the columns that the prompts, answers and solutions come from
        self.made: set[str] = set()  # the columns that `task.transform` wrote
        self.around_question: tuple[str, ...] | None = ("", "")  # texts from other columns; None if they vary
        self.text_column: str | None = None  # that of the prompts, if only its content showed it to be that
        self._read: dict[str, Sequence[Any]] = {}
        if config.transform:
            self.table = self._transformed(table, config.transform)

    def cells(self, name: str, key: str, *, holds_text: bool = True) -> Sequence[Any]:
        """Return the column that `task.KEY` names, and note that it is used."""
        cells = self.table.cells(name)
        if cells is None:
            names = list(self.table.columns)
            for column, values in self.table.columns.items():
                if isinstance(values[0], Mapping):
                    names += [f"{column}.{part}" for part in values[0]]
            raise UserError(f"task.{key}: {self.table.origin} has no column '{name}'. {suggest(name, names)}")
        self.used.add(self.table.find([name, name.partition(".")[0]]) or name)
        if holds_text:
            self._read[name] = cells
        return cells

    def each(self, read: Callable[[int], Any], rows: Sequence[int], title: str, where: str = "") -> dict[int, Any]:
        """Call `read` on each of the rows that has no fault yet. Its ValueError becomes the row's fault."""
        values = {}
        for row in progress(rows, title, len(rows)):
            if row not in self.faults:
                try:
                    values[row] = read(row)
                except ValueError as error:
                    self.faults[row] = f"{self.table.place(row)}{where}: {error}."
        return values

    def check_faults(self) -> None:
        """Raise `UserError`, unless the rows with faults may be left out."""
        if not self.faults:
            return
        count, total = len(self.faults), len(self.table)
        first = self.faults[min(self.faults)]
        tally = f"{count:,} of its {total:,} rows cannot be used"
        if count == total or count > max(_FEW, total // 10):
            raise UserError(f"{first} {tally}, which is too many for task.skip_bad_rows." if count > 1 else first)
        if not self.config.skip_bad_rows:
            raise UserError(f"{first} {tally}; task.skip_bad_rows=true leaves such rows out.")
        log.warning("Left out %d of the %d rows of %s. The first: %s", count, total, self.table.origin, first)

    def find_damage(self) -> None:
        """Give a fault to each row with a spoilt cell in the columns that have been read."""
        is_csv = any(part.separator for part in self.table.shards or [self.table])

        def check(cells: Sequence[Any], row: int) -> None:
            check_undamaged(cells[row], is_text_meant=self.config.encoding == "utf-8", is_csv=is_csv)

        for name, cells in self._read.items():
            self.each(partial(check, cells), rows_to_inspect(cells), "Checking the text", f", column '{name}'")

    def _transformed(self, table: Table, reference: str) -> Table:
        function = load_function(reference, "transform")

        def transform(row: int) -> dict[str, Any]:
            original = {name: cells[row] for name, cells in table.columns.items()}
            record = dict(original)  # the function may edit it
            try:
                changes = function(record)
            except (Exception, SystemExit) as error:
                raise ValueError(f"task.transform raised {describe(error).removesuffix('.')}") from error
            if not isinstance(changes, Mapping):
                raise ValueError(f"task.transform should return a dict of columns, not {changes!r:.60}")
            record.update(changes)
            self.made.update(name for name, cell in record.items() if cell is not original.get(name))
            return record

        with redirect_stdout(sys.stderr):
            records = self.each(transform, range(len(table)), "Running task.transform")
        if not records:
            self.check_faults()
        blank = dict.fromkeys(chain.from_iterable(records.values()))  # a row that failed keeps its place
        rows = [blank | records.get(row, {}) for row in range(len(table))]
        return replace(table, columns=from_records(table.origin, rows).columns)
