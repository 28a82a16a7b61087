"""Reads the answers that a cell accepts."""

import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any

from fastgrpo.config import TaskConfig
from fastgrpo.config.task import MATCHES
from fastgrpo.core import UserError
from fastgrpo.problems.tables.table import Table
from fastgrpo.rewards import matching
from fastgrpo.rewards.extraction import boxes, last_box

log = logging.getLogger(__name__)

_AFTER_HASHES = re.compile(r"(?:^|\s)#### *([^#\n]*\w[^#\n]*)\Z")
_NUMERIC = re.compile(r"[-+]?\d[\d.,]*")
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d{1,3}(?:\.\d{3})+|\d+)(?:,\d+)?")
_PLAIN_NUMBER = re.compile(rf"-?[0-9]+\.[0-9]+|{_DECIMAL_COMMA.pattern}")
_DECIMALS_OR_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")


def is_plain(cell: Any) -> bool:
    """Return whether the cell is sure to be a usable answer, and says nothing of how its column writes numbers."""
    if isinstance(cell, str):
        return bool(cell.strip()) and "," not in cell and "." not in cell
    return isinstance(cell, int)


def read_answers(cell: Any, task: TaskConfig) -> tuple[str, ...]:
    """Return the answers that a cell accepts. Raises ValueError for a cell that `task.match` cannot compare with."""
    if type(cell) in (str, int):  # by far the most common, so it is spared the other checks
        return (_read_answer(str(cell), task),)
    is_json = task.match == "json" and isinstance(cell, list | tuple | bool)
    if is_json or (reads_data(task) and isinstance(cell, Mapping)):
        return (json.dumps(cell, ensure_ascii=False, default=str),)
    cells = cell if isinstance(cell, list | tuple) and cell else [cell]
    return tuple(dict.fromkeys(_read_answer(_text(each), task) for each in cells))


def first_answers(cells: Sequence[Any], rows: Sequence[int], config: TaskConfig) -> dict[int, str]:
    """Return the first answer of each of the rows that has a readable one."""
    as_typed = config.model_copy(update={"match": "auto"})
    answers = {}
    for row in rows:
        with suppress(ValueError):
            answers[row] = read_answers(cells[row], as_typed)[0]
    return answers


def reads_data(config: TaskConfig) -> bool:
    """Return whether an answer may be a dict or a list, which is compared whole."""
    return config.match == "json" or config.match not in MATCHES


def _text(cell: Any) -> str:
    if cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if not isinstance(cell, str | int | float | Decimal | date):
        raise ValueError(
            f"the answer should be text or a number, not {cell!r:.60}. Name a part of it, as in "
            "task.answer_column=column.key, or set task.match=json, or judge it with task.rewards"
        )
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, date) else str(cell)


def _read_answer(text: str, task: TaskConfig) -> str:
    text = text.strip()
    if not text:
        raise ValueError("the answer is missing. Fill it in, or remove the row")
    if task.answer_pattern is not None:
        text = _apply_pattern(text, task.answer_pattern)
    elif not (task.has_old_reader or task.match == "exact" or reads_data(task)):
        text = _marked_answer(text)
    if task.match == "numeric" and not _PLAIN_NUMBER.fullmatch(text) and matching.number(text) is None:
        raise ValueError(f"the answer {text!r:.60} is not a number. Set task.match=auto")
    if task.match == "choice" and matching.choice(text) is None:
        raise ValueError(
            f"the answer {text!r:.60} is not an option's letter, which task.match=choice needs. "
            "Give the options in a column named choices, or make the letter in task.transform"
        )
    if task.match == "json":
        try:
            matching.json_value(text)
        except ValueError:
            raise ValueError(f"the answer {text!r:.60} is not JSON, which task.match=json needs") from None
    return text


def _apply_pattern(text: str, pattern: str) -> str:
    if pattern == "boxed":
        picked = last_box(text)
    else:
        found = re.search(pattern, text)
        picked = found[1] if found else None
    if not (picked and picked.strip()):
        raise ValueError(f"task.answer_pattern finds nothing in {text!r:.60}")
    return picked.strip()


def _marked_answer(text: str) -> str:
    """Return the answer that a worked solution marks, as GSM8K's and MATH's do. Any other text stays whole."""
    found = "####" in text and _AFTER_HASHES.search(text)
    if found:
        return found[1].strip()
    if "\\boxed" in text and not text.lstrip("$ ").startswith("\\boxed") and len(set(boxes(text))) == 1:
        return last_box(text) or text
    return text


def has_decimal_commas(answers: Mapping[int, tuple[str, ...]], table: Table, *, expected: bool = False) -> bool:
    """Return whether the answers, given by row, write one and a half as 1,5. A doubt is reported with its line."""
    numbers = []
    for row, texts in answers.items():
        numbers += [(row, text) for text in texts if ("," in text or "." in text) and _NUMERIC.fullmatch(text)]
    if not all(_DECIMAL_COMMA.fullmatch(text) for _, text in numbers):
        return False
    if expected:  # the training rows have them, and nothing here speaks against it
        return True
    doubtful = [(row, text) for row, text in numbers if _DECIMALS_OR_THOUSANDS.fullmatch(text)]
    certain = sum("," in text and not _DECIMALS_OR_THOUSANDS.fullmatch(text) for _, text in numbers)
    has_semicolons = table.separator == ";"  # what spreadsheets write where the comma marks decimals
    # A stray 2,5 among thousands is more likely a list of two numbers.
    is_comma = bool(certain) and (has_semicolons or not doubtful or certain > max(1, len(doubtful) / 10))
    if not doubtful or bool(certain) == has_semicolons:
        return is_comma
    row, text = next((each for each in doubtful if "," in each[1]), doubtful[0])
    doubt = (
        f"{table.place(row)}: the {'comma' if ',' in text else 'dot'} in the answer {text} could mark decimals or "
        "thousands. Write the numbers as 1234.5, or set task.match=exact."
    )
    if has_semicolons and "," in text:
        raise UserError(doubt)
    log.warning("%s It is read as %g.", doubt, matching.number(text, is_comma))
    return is_comma
