"""Finds the options of multiple-choice questions, in the layouts of the public data sets."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from fastgrpo.problems.tables.table import OPTION_LISTS, UNNAMED, Table, plain, unpacked

_ONE_OF_SEVERAL = re.compile(
    r"(?:answer_(?=option|choice)|mc_)?(|option|choice|answer|ans|opt|op|ending|sol|alternative)_?\(?([a-z]|\d\d?)[).]?"
)
_BY_LABEL = ("by its label",)
_BY_PLACE = (*_BY_LABEL, "counted from 0", "counted from 1")
_IN_ANY_WAY = (*_BY_LABEL, "by its text", "counted from 0", "counted from 1")
# Lists that hold options only if the answers name them in one of these ways. Some may hold other right answers.
_VAGUE_LISTS = {"alternatives": _BY_LABEL, "answers": _BY_PLACE, "choice": _IN_ANY_WAY, "candidates": _IN_ANY_WAY}
_LABEL = r"\(?{} ?[).:\]]\s*"
_ANY_LABEL = r"(?<!\w)\w\w?(?:\.\s+| ?[):\]]\s*)"


@dataclass(frozen=True, slots=True)
class Options:
    """One row's options."""

    texts: Mapping[str, str]  # by the letter that the model sees
    own_labels: Mapping[str, str]  # the letter for each label of the data's that is no letter

    def are_in(self, prompt: str, *, lettered: bool) -> bool:
        """Return whether the prompt has each option after its letter or, if not `lettered`, after any label."""
        if not all(text in prompt for text in self.texts.values()):  # far quicker than the patterns
            return False
        label = rf"(?<!\w){_LABEL}" if lettered else _ANY_LABEL
        patterns = [label.format(letter) + re.escape(text) for letter, text in self.texts.items()]
        return all(re.search(pattern, prompt, re.IGNORECASE) for pattern in patterns)


@dataclass(frozen=True)
class OptionColumns:
    cells: Mapping[str, Sequence[Any]]  # one column of lists, or a column for each option, in order
    first_number: int | None = None  # where the names tell whether the options are counted from 0 or from 1
    is_plainly_named: bool = True  # columns named A and B may as well hold two matrices
    readings: tuple[str, ...] = _IN_ANY_WAY  # how an answer could name one of them

    def of_row(self, row: int) -> Options:
        """Read a row's options. Raises ValueError if they cannot be read."""
        cells = [column[row] for column in self.cells.values()]
        labels, parts = _parse_list(cells[0]) if len(cells) == 1 else ([], cells)
        texts = [_option_text(part) for part in parts]
        if labels and all(len(label) == 1 and label.upper() in ascii_uppercase for label in labels):
            pairs = sorted(zip(map(str.upper, labels), texts, strict=True), key=lambda pair: pair[0])
            return Options(_tidy(pairs), {})
        letters = [letter_at(place) for place in range(len(texts))]
        return Options(_tidy(zip(letters, texts, strict=True)), dict(zip(labels, letters, strict=False)))

    def could_be_options(self) -> bool:
        """Return whether the names alone suggest options, for where there are no answers to tell by."""
        return self.is_plainly_named or all(name.isupper() for name in self.cells)


def find_options(table: Table) -> list[OptionColumns]:
    """Return the likeliest layout of the options, and then those that the rows of other files may have."""
    layouts = [*_plain_lists(table), *_families(table), *_vague_lists(table)]
    return layouts[:1] + [layout for layout in layouts[1:] if layout.could_be_options()]


def _plain_lists(table: Table) -> Iterator[OptionColumns]:
    for name in OPTION_LISTS:
        cells = table.cells(name)
        if cells and _holds_lists(cells):
            column = table.find([name])
            beside = _under_the_same_header(table, column) if column else {}
            yield OptionColumns({column or name: cells, **beside}, 0 if name == "endings" else None)


def _under_the_same_header(table: Table, column: str) -> dict[str, Sequence[Any]]:
    """Return the unnamed columns that follow, if each holds one more option. Beside whole lists, they hold notes."""
    names = list(table.columns)
    unnamed = list(takewhile(lambda name: name.startswith(UNNAMED), names[names.index(column) + 1 :]))
    if not unnamed:
        return {}
    pairs = zip(table.columns[column], table.columns[unnamed[0]], strict=True)
    # A first cell that splits into three or more is a whole list.
    is_continued = [bool(second) and len(_split(str(first))) < 3 for first, second in pairs if first]
    return {name: table.columns[name] for name in unnamed} if 2 * sum(is_continued) > len(is_continued) else {}


def _vague_lists(table: Table) -> Iterator[OptionColumns]:
    for name, readings in _VAGUE_LISTS.items():
        cells = table.cells(name)
        if not cells or (name == "answers" and table.find(["answer"])):  # there, they are ways to say it
            continue
        has_lists = _holds_lists(cells) if name == "alternatives" else isinstance(unpacked(cells[0]), list)
        if has_lists:
            yield OptionColumns({table.find([name]) or name: cells}, is_plainly_named=False, readings=readings)


def _families(table: Table) -> Iterator[OptionColumns]:
    """Yield the layouts with a column for each option, such as `option_a`, `option_b`: a stem and a mark."""
    families: dict[str, dict[str, str]] = {}
    for column in table.columns:
        found = _ONE_OF_SEVERAL.fullmatch(plain(column))
        if found:
            families.setdefault(found[1], {})[found[2]] = column
    for stem in sorted(families, key=len, reverse=True):
        by_mark = families[stem]
        for first in (None, 0, 1):
            marks = ascii_lowercase if first is None else map(str, range(first, 100))
            names = [by_mark[mark] for mark in takewhile(by_mark.__contains__, marks)]
            if len(names) > 1:
                is_plain = stem in ("option", "choice", "opt", "ending", "alternative") or (stem == "op" and not first)
                few = _BY_PLACE if stem else _BY_LABEL  # a, b and c may be operands
                columns = {name: table.columns[name] for name in names}
                yield OptionColumns(columns, first, is_plain, _IN_ANY_WAY if len(names) > 3 else few)
                break


def letter_at(place: int) -> str:
    """Return A to Z, and then AA, AB and so on, as a spreadsheet's columns are named."""
    return (letter_at(place // 26 - 1) if place >= 26 else "") + ascii_uppercase[place % 26]


def _holds_lists(cells: Sequence[Any]) -> bool:
    first = next((cell for cell in map(unpacked, cells) if cell and cell == cell), None)  # NaN is unequal to itself
    if isinstance(first, Mapping):  # a dict of settings may be named options too
        return "text" in first or all(len(str(key)) == 1 for key in first)
    return isinstance(first, str | list | tuple)


def _parse_list(cell: Any) -> tuple[list[str], list[Any]]:
    """Return a cell's labels, if it has any, and its options."""
    cell = unpacked(cell.strip() if isinstance(cell, str) else cell)
    if isinstance(cell, str):
        return [], _split(cell)
    if isinstance(cell, Mapping) and "text" in cell:
        labels = [str(label) for label in cell.get("label") or ()]
        texts = cell["text"] or []
        if not isinstance(texts, list | tuple) or len(labels) not in (0, len(texts)):
            raise ValueError(f"the options should have a list of texts and as many labels, unlike {cell!r:.60}")
        return labels, list(texts)
    if isinstance(cell, Mapping):
        return [str(label) for label in cell], list(cell.values())
    if not isinstance(cell, list | tuple):
        return [], [cell]
    if cell and all(isinstance(each, Mapping) and "text" in each for each in cell):
        has_labels = all(each.get("label") is not None for each in cell)
        return [str(each["label"]) for each in cell if has_labels], [each["text"] for each in cell]
    return [], list(cell)


def _split(text: str) -> list[str]:
    """Split options as people type them into one cell: with their letters, on a line each, or between separators."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) > 1 and all(re.match(f"(?i){_LABEL.format(letter_at(at))}", line) for at, line in enumerate(lines)):
        return lines
    parts: list[str] = []
    rest = text
    for letter in ascii_uppercase:
        start = r"[\s,;|]+" if parts else r"(?:^|[\s,;|]+)"
        label = rf"(?!{letter}\.[A-Z]\.){_LABEL.format(letter)}"  # B.C. is no label
        before, *after = re.split(start + label, rest, maxsplit=1, flags=re.IGNORECASE)
        if not after or (before and not parts):
            break
        parts.append(before)
        rest = after[0]
    if len(parts) > 1:
        return [*parts[1:], rest]
    return text.split(next((mark for mark in ("\n", "|", ";", ", ") if mark in text), ","))


def _option_text(cell: Any) -> str:
    if cell is None or cell != cell:  # NaN
        return ""
    # A data frame makes floats of a column of whole numbers that has a gap.
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _tidy(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the options by letter, without empty ones, and without the letters if each begins with its, as `A)21`."""
    texts = {letter: text for letter, text in pairs if text}
    found = {letter: re.match(rf"(?is){_LABEL.format(letter)}(.+)", text) for letter, text in texts.items()}
    stripped = {letter: match[1] for letter, match in found.items() if match}
    return stripped if len(stripped) == len(texts) else texts
