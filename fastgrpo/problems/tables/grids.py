"""Reads CSV and TSV as spreadsheets and people save them, and finds the table in any grid. Every value stays text."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from fastgrpo.core import UserError
from fastgrpo.core.console import progress
from fastgrpo.problems.tables.labelled import is_labelled_header
from fastgrpo.problems.tables.table import OPTION_LISTS, UNNAMED, Table, plain

log = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_ONE_COLUMN = "\x1f"  # a separator that no file has
_SEPARATORS = (_ONE_COLUMN, ",", ";", "\t", "|")
HEADER_WITHIN = 30  # lines


class _QuoteError(UserError):
    """The file's double quotes cannot be read as quoting."""


class Header(NamedTuple):
    line: int
    separator: str  # empty in a workbook
    names: list[str]

    @property
    def width(self) -> int:
        """The number of columns, up to the last that has a name."""
        return max(place for place, name in enumerate(self.names, 1) if name)

    def spanning(self, start: int, stop: int) -> "Header":
        """Keep the columns from `start` up to `stop` in the table, as more of the one before them."""
        names = list(self.names)
        names[start:stop] = [f"{UNNAMED}{place + 1}" for place in range(start, stop)]
        return self._replace(names=names)

    def over_all_options(self, stop: int) -> "Header":
        """Let a last name such as Options stand over the columns to its right too, up to `stop`."""
        return self.spanning(self.width, stop) if plain(self.names[self.width - 1]) in OPTION_LISTS else self


def read_delimited(text: str, origin: str, prompt_columns: Sequence[str], *, keeps_unnamed: bool) -> Table:
    lines = re.findall(r".*\n|.+", text)
    candidates = []
    for number, line in enumerate(lines[:HEADER_WITHIN], 1):
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                names = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                candidates.append(Header(number, separator, [name.strip() for name in names]))
    header = choose_header(candidates, origin, prompt_columns)
    if keeps_unnamed:
        header = header.over_all_options(len(header.names))
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))

    def parse(quoting: Any) -> Table:
        with closing(progress(lines[header.line :], f"Reading {origin}", len(lines) - header.line)) as body:
            reader = csv.reader(body, delimiter=header.separator, skipinitialspace=True, strict=True, quoting=quoting)
            return table_below(_rows(reader, lines, origin, header), origin, header, keeps_unnamed=keeps_unnamed)

    try:
        return parse(csv.QUOTE_MINIMAL)
    except _QuoteError:
        if header.separator != "\t":
            raise
    return parse(csv.QUOTE_NONE)  # many TSV writers give quotes no meaning


def _rows(reader: Any, lines: Sequence[str], origin: str, header: Header) -> Iterator[Row]:
    start = header.line + 1
    spans = []  # the first and last line of each row that has several
    try:
        for cells in reader:
            yield start, cells
            end = header.line + reader.line_num
            if end > start:
                spans.append((start, end))
            start = end + 1
    except csv.Error as error:
        raise _QuoteError(
            f"{origin}, line {start}: a double quote is not closed at the end of its value. "
            'Inside a quoted value, write it twice: "".'
        ) from error
    # One value that plainly spans lines shows that the file's writer meant its quotes.
    if spans and all(_look_like_rows(lines[start - 1 : end], header) for start, end in spans):
        doubt = f"{origin}, lines {spans[0][0]} to {spans[0][1]}: double quotes join lines that each look like a row."
        if header.separator == "\t":  # values seldom hold tabs, as they do commas, so the quotes are taken for strays
            log.warning("%s The file's quotes are read as plain text. If that is wrong, save it as CSV.", doubt)
            raise _QuoteError(doubt)
        log.warning('%s They are read as one row. If a quote belongs to a value, write it as in "a 5"" nail".', doubt)


def _look_like_rows(lines: Sequence[str], header: Header) -> bool:
    """Return whether the lines of one quoted value would each be a whole row, if its quotes were strays."""
    gap = r"\t" if header.separator == "\t" else rf"[{header.separator}](?! )"  # prose has a space after a comma
    gaps = len(header.names) - 1
    return gaps > 0 and all(len(re.findall(gap, line)) == gaps for line in lines if line.strip())


def choose_header(candidates: Sequence[Header], origin: str, prompt_columns: Sequence[str]) -> Header:
    """Choose the widest line that names the prompts, or else the first that is as wide as the rows."""
    wanted = {plain(name) for name in prompt_columns}
    candidates = [header for header in candidates if any(header.names)]
    if not candidates:
        return Header(1, ",", ["prompt"])

    def rank(header: Header) -> tuple[bool, bool, int, int, int]:
        places = [place for place, name in enumerate(header.names) if plain(name) in wanted]
        has_prompts = not all(_is_value(header, place, candidates) for place in places)
        width = sum(map(bool, header.names[1:]))  # the first may be an index, which has no name
        has_labels = is_labelled_header(header.names) and _fits_the_rows(header, candidates)
        return has_prompts, has_labels, width, -header.line, len(header.names)

    header = max(candidates, key=rank)
    if not any(rank(header)[:2]):
        first = max((each for each in candidates if each.line == candidates[0].line), key=rank)
        has_title = " " in "".join(first.names)
        header = header if has_title else first
        # Commas in a row's text must not make it the header of a file with one column.
        if has_title or len(first.names) > 1:
            header = next((each for each in candidates if _fits_the_rows(each, candidates)), header)
    for name in header.names:
        if name and header.names.count(name) > 1:
            raise UserError(f"{origin}, line {header.line}: two columns are named '{name}'. Rename one.")
    return header


def _is_value(header: Header, place: int, candidates: Sequence[Header]) -> bool:
    """Return whether the word in this place is a row's label, such as "question", and not a column's name."""
    cells = sorted(map(plain, header.names))
    alike = [each for each in candidates if each.separator == header.separator and len(each.names) == len(cells)]
    others = [each for each in alike if sorted(map(plain, each.names)) != cells]
    has_twin = any(each.names[place] == header.names[place] for each in others)
    is_below_header = any(each.line < header.line and is_labelled_header(each.names) for each in others)
    return header.line > candidates[0].line and (has_twin or is_below_header)


def _fits_the_rows(header: Header, candidates: Sequence[Header]) -> bool:
    """Return whether the line has several names, and most lines have as many values."""
    rows = [each.names for each in candidates if each.separator == header.separator]
    has_names = len(header.names) > 1 and all(header.names[1:])
    return has_names and 2 * sum(len(row) == len(header.names) for row in rows) > len(rows)


def table_below(rows: Iterable[Row], origin: str, header: Header, *, keeps_unnamed: bool) -> Table:
    """Make a table of the rows below a header, without blank rows and repeats of the header."""
    width = header.width
    first = next(place for place, name in enumerate(header.names) if name)
    spellings = [name.lower() for name in header.names[:width]]
    unusual = {"", *spellings}  # as a row's first value; other rows are spared the slow checks
    values, lines, repeats = [], [], []
    for line, cells in rows:
        if len(cells) != width or cells[first].strip().lower() in unusual:
            cells = [cell.strip() for cell in cells]
            if any(cells[width:]):
                raise UserError(
                    f"{origin}, line {line}: the row has more values than the header has columns. "
                    f"Put double quotes around a value that holds {header.separator!r}."
                )
            if not any(cells):
                continue
            cells = cells[:width] + [""] * (width - len(cells))
            lowered = [cell.lower() for cell in cells]
            if lowered == spellings:  # the header again, as in joined files
                repeats.append(line)
                continue
            if sorted(lowered) == sorted(spellings):
                raise UserError(
                    f"{origin}, line {line}: the header comes again, with its columns in another order. "
                    "Keep the parts as files of their own, and give their folder."
                )
        values += cells
        lines.append(line)
    if repeats:
        log.info(f"{origin}: left out {len(repeats)} of its lines, which repeat the header, from line {repeats[0]}.")
    columns = {}
    for place, name in enumerate(header.names[:width]):
        cells = list(map(str.strip, values[place::width]))
        is_index = place < first and "".join(cells).isdigit()
        unnamed = f"{UNNAMED}{place + 1}"
        if keeps_unnamed and name in ("", unnamed):
            if any(cells) and not is_index:
                columns[unnamed] = cells
        elif name:
            columns[name] = cells
    return Table(origin, columns, lines, separator=header.separator)
