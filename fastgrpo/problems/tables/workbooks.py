"""Reads Excel workbooks. Every value becomes the text that was typed, as far as that can be known."""

import io
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from fractions import Fraction
from itertools import chain, islice
from typing import Any

from fastgrpo.core import UserError
from fastgrpo.core.console import progress
from fastgrpo.problems.tables.damage import Converted
from fastgrpo.problems.tables.grids import HEADER_WITHIN, Header, Row, choose_header, table_below
from fastgrpo.problems.tables.table import Table, plain

log = logging.getLogger(__name__)

_MOST_OPTIONS = 26
_NUMBER_OR_RATIO = re.compile(r"[-+]?[\d.,]+(?: ?[/:-] ?[\d.,]+)?%?")


def read_workbook(data: bytes, origin: str, prompt_columns: Sequence[str], *, as_stored: bool) -> dict[str, Table]:
    """Read each visible sheet that has rows, by its name. With `as_stored`, a cell that shows 1/2 gives 0.5."""
    import openpyxl

    tables = {}
    try:
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),  # about styles, which are not read
            closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as book,
        ):
            hidden = [sheet.title for sheet in book.worksheets if sheet.sheet_state != "visible"]
            for sheet in book.worksheets:
                if sheet.title not in hidden:
                    tables[sheet.title] = _read_sheet(sheet, f"{origin} ({sheet.title})", prompt_columns, as_stored)
    except UserError:
        raise
    except Exception as error:  # openpyxl lets those of zipfile and of the XML parser through
        raise UserError(f"Cannot read {origin} as a workbook: {error}. Save it as .xlsx, with no password.") from error
    if hidden:
        log.info("Not read from %s, where they are hidden: %s.", origin, ", ".join(hidden))
    return {name: table for name, table in tables.items() if len(table)}


def _read_sheet(sheet: Any, origin: str, prompt_columns: Sequence[str], as_stored: bool) -> Table:
    size = sheet.max_row or 0
    sheet.reset_dimensions()  # some programs write wrong ones, which would hide rows
    dates: dict[int, dict[int, bool]] = {}  # by place and line: whether it shows all that a date or a time has

    def read(line: int, cells: Sequence[Any]) -> list[str]:
        for place, cell in enumerate(cells):
            if isinstance(cell.value, date | time | timedelta):
                shown = cell.number_format.lower()
                dates.setdefault(place, {})[line] = isinstance(cell.value, time) or ("d" in shown and "y" in shown)
        return [_text(cell, as_stored) for cell in cells]

    numbered = enumerate(progress(sheet.iter_rows(), f"Reading {origin}", size), 1)
    merged = [] if as_stored else _merged_ranges(sheet)
    rows = _filled_down(((line, read(line, cells)) for line, cells in numbered), merged, prompt_columns)
    top = list(islice(rows, HEADER_WITHIN))
    header = choose_header([Header(line, "", cells) for line, cells in top], origin, prompt_columns)
    for area in merged:  # a name that is merged over several columns keeps them in the table
        if area.min_row == header.line and any(header.names[area.min_col - 1 : area.min_col]):
            header = header.spanning(area.min_col, area.max_col)
    if not as_stored:
        header = header.over_all_options(len(header.names) + _MOST_OPTIONS)
    # A value cannot slip out of its cell here, so what stands to the right of the table is a note.
    width = header.width
    body = ((line, cells[:width]) for line, cells in chain(top[header.line :], rows))
    table = table_below(body, origin, header, keeps_unnamed=not as_stored)
    columns = dict(table.columns)
    for place, name in enumerate(header.names):
        if name in columns and place in dates:
            columns[name] = _mark_doubtful_dates(columns[name], table.lines or (), dates[place])
    return replace(table, columns=columns)


def _merged_ranges(sheet: Any) -> list[Any]:
    """Find the merged ranges in the sheet's XML, since openpyxl gives them only if it loads every cell at once."""
    from openpyxl.worksheet.cell_range import CellRange

    with sheet._get_source() as source:
        return [CellRange(found.decode()) for found in re.findall(rb'mergeCell ref="([A-Z\d:]+)"', source.read())]


def _filled_down(rows: Iterable[Row], merged: Sequence[Any], prompt_columns: Sequence[str]) -> Iterator[Row]:
    """Copy a cell that is merged down over several rows into each of them that has anything else.

    A prompt is not copied: its rows are parts of one problem, and must not each pass for a whole one.
    """
    prompt_names = {plain(name) for name in prompt_columns}
    prompt_places: set[int] = set()
    starting: dict[int, list[Any]] = {}  # the merged ranges, by their first line
    for area in merged:
        starting.setdefault(area.min_row, []).append(area)
    carried: dict[int, tuple[str, int]] = {}  # by place: the text, and its last line
    for line, cells in rows:
        for place, (text, last_line) in carried.items():
            if line <= last_line and any(cells):
                cells += [""] * (place + 1 - len(cells))
                cells[place] = text
        for area in starting.get(line, ()):
            if area.min_col <= len(cells) and area.min_col - 1 not in prompt_places:
                carried[area.min_col - 1] = cells[area.min_col - 1], area.max_row
        if line <= HEADER_WITHIN and not prompt_places:
            prompt_places = {place for place, cell in enumerate(cells) if plain(cell) in prompt_names}
        yield line, cells


def _mark_doubtful_dates(texts: Sequence[str], lines: Sequence[int], dates: dict[int, bool]) -> list[str]:
    """Mark the dates that may not have been typed as such: those without a day or a year, and any among numbers."""
    cells = list(zip(lines, texts, strict=True))
    has_numbers = any(_NUMBER_OR_RATIO.fullmatch(text) for line, text in cells if line not in dates)
    doubtful = {line for line, is_whole in dates.items() if has_numbers or not is_whole}
    return [Converted(text) if line in doubtful else text for line, text in cells]


def _text(cell: Any, as_stored: bool) -> str:
    """Return a cell's value as text, unrounded, with the leading zeros or the percent sign that Excel shows."""
    value = cell.value
    shown = cell.number_format or ""
    if isinstance(value, time) and not (as_stored or value.second or "s" in shown):
        return f"{value:%H:%M}" if "hh" in shown else f"{value.hour}:{value:%M}"
    if isinstance(value, float) and "?/" in shown and not as_stored:
        fraction = Fraction(value).limit_denominator(10_000)
        if abs(fraction - value) < 1e-12:
            return str(fraction)
    if value is None or cell.data_type == "e":  # an error, such as #DIV/0!
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value).strip()
    if shown.endswith("0%"):
        return f"{value * 100:.15g}%"
    text = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel's own precision
    return text.zfill(len(shown)) if re.fullmatch("00+", shown) else text
