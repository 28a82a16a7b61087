"""Numbers with a currency or a unit, such as $18, 25% or 5 km."""

import re
from typing import NamedTuple, Self

from fastgrpo.rewards.statements import NUMBER

_QUANTITY = re.compile(rf"(?P<sign>[$€£¥]?)(?P<number>{NUMBER.pattern})(?P<unit> ?%| [^\W\d]+|)")
_UNIT_AFTER = r"(?!\.?\d)(?:[ *$]|\\[,;]?)*+(%|[^\W\d]+(?![\w/^]))?"
_IN_WORDS = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "%": "percent"}


class Quantity(NamedTuple):
    sign: str
    number: str
    unit: str

    @classmethod
    def read(cls, text: str) -> Self | None:
        """Parse a quantity. Return None for a bare number, and for any other text."""
        found = _QUANTITY.fullmatch(text)
        return cls(*found.groups()) if found and (found["sign"] or found["unit"]) else None

    def as_stated(self, number: str, text: str) -> str | None:
        """Return the number with this quantity's unit, if its last mention in the text has that unit."""
        mentions = re.findall(rf"([$€£¥]?)(?<![\d.]){re.escape(number)}{_UNIT_AFTER}", text)
        sign, unit = mentions[-1] if mentions else ("", "")
        symbol = self.sign or self.unit.strip()
        if symbol in _IN_WORDS:  # these may go without saying
            unit_fits = unit.removesuffix("s") in ("", symbol, _IN_WORDS[symbol])
            agrees = sign == symbol or (sign in ("", "$") and unit_fits)
        else:
            agrees = unit == symbol
        return self.sign + number + self.unit if agrees else None
