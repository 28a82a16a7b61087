"""A table's answers, and when a model's answer is the same."""

import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from fastgrpo.config import TaskConfig
from fastgrpo.errors import UserError
from fastgrpo.gym.verdicts import spelling
from fastgrpo.problems.tables.table import Table

_CODE = re.compile(r"0\d+")
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d{1,3}(?:\.\d{3})+|\d+)(?:,\d+)?")
_COMMA_OR_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Answer:
    text: str
    """As typed."""
    value: Fraction | None
    """Where the answer counts as a number."""
    caseless: bool

    def accepts(self, given: str) -> bool:
        readings = [given, spelling.bare(given)]
        if self.value is not None and any(_number(reading) == self.value for reading in readings):
            return True
        return self._spelling(self.text) in map(self._spelling, readings)

    def _spelling(self, text: str) -> str:
        text = unicodedata.normalize("NFC", " ".join(text.split()))
        return text.casefold() if self.caseless else text


def read_answers(table: Table, column: str, task: TaskConfig) -> list[Answer]:
    cells = table.columns[column]
    texts = [_text(cell, table, row, task.answer_pattern) for row, cell in enumerate(cells)]
    if task.match in ("exact", "caseless"):
        return [Answer(text, None, task.match == "caseless") for text in texts]
    swap = str.maketrans(",.", ".,") if _has_decimal_commas(texts, table) else {}
    answers = []
    for row, text in enumerate(texts):
        value = None if task.match == "auto" and _CODE.fullmatch(text) else _number(text.translate(swap))
        if value is None and task.match == "numeric":
            raise UserError(f"{table.place(row)}: the answer {text!r:.60} is not a number. Set task.match=auto.")
        answers.append(Answer(text, value, caseless=isinstance(cells[row], bool)))
    return answers


def _text(cell: Any, table: Table, row: int, pattern: str | None) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)) or not str(cell).strip():
        raise UserError(f"{table.place(row)}: the answer is missing. Fill it in, or remove the row.")
    if not isinstance(cell, str | int | float | Decimal):
        raise UserError(
            f"{table.place(row)}: the answer should be text or a number, not {cell!r:.60}. "
            "To judge such answers, unset task.answer_column and give task.rewards."
        )
    text = str(cell).strip()
    if pattern is None:
        return text
    if not (found := re.search(pattern, text)) or not (found[1] or "").strip():
        raise UserError(f"{table.place(row)}: task.answer_pattern finds nothing in {text!r:.60}.")
    return found[1].strip()


def _has_decimal_commas(texts: list[str], table: Table) -> bool:
    """Whether the column writes one and a half as 1,5. The whole column is the evidence."""
    numeric = {row: text for row, text in enumerate(texts) if re.fullmatch(r"[-+]?\d[\d.,]*", text)}
    commas = [row for row, text in numeric.items() if "," in text]
    if not commas or not all(map(_DECIMAL_COMMA.fullmatch, numeric.values())):
        return False
    if not all(_COMMA_OR_THOUSANDS.fullmatch(texts[row]) for row in commas):
        return True
    if table.separator == ";":
        raise UserError(
            f"{table.place(commas[0])}: the comma in the answer {texts[commas[0]]} could mark decimals or "
            "thousands. Write the numbers as 1234.5, or set task.match=exact."
        )
    return False


def _number(text: str) -> Fraction | None:
    with suppress(ValueError):
        return spelling.number(text.replace("\u2212", "-"))
    return None
