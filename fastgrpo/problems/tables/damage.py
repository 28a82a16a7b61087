"""Recognises cells that were spoilt before they were saved: by a wrong code page, or by a spreadsheet."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SHORT_DATE = re.compile(rf"\d\d?-{_MONTH}|{_MONTH}-\d\d?")  # how Excel saves an entry such as 1/2 in a CSV file
# And how it saves an entry that it took for a formula, such as -x+3, and a whole number of 12 digits or more.
_LOST_VALUE = re.compile(r"#(?:NAME\?|DIV/0!|VALUE!|REF!|NUM!|NULL!|N/A)|-?\d\.\d{5}E\+1[1-9]")
_GARBLED = re.compile(
    r"[\ufffd\x80-\x84\x86-\x9f]"  # what decoders leave for bytes that they do not know
    r"|â€|ï¿½|(?<=[a-z])Ã[\xa1-\xba\xbc]"  # UTF-8 that was read as Windows-1252
    r"|\b[À-ÿ]{5,} [À-ÿ]{3,}\b|\b[À-ÿ]{3,} [À-ÿ]{5,}\b"  # Cyrillic or Greek that was read as Windows-1252
)
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "mac_roman")
# What text holds once it is decoded aright: a Latin letter, a symbol, an emoji, or two foreign characters in a row.
# Any other lone character is an accident: the bytes of a German word's last letter and an ellipsis are valid UTF-8 too.
_RESTORED = re.compile(r"[\xa0-\u017f\u2000-\u22ff\U0001f000-\U0001faff]|[^\x00-\x7f]{2}")
_SCIENCE = re.compile(r"(?<![^\W\d])Å[²³]|≈.|[√¬][π∞µΩ∑∏]")  # which happens to be valid UTF-8


class Converted(str):
    """The text of a workbook's date or time, which Excel may have made of an entry such as 1/2 or 3:4."""


def check_undamaged(cell: Any, *, is_text_meant: bool = False, is_csv: bool = False) -> None:
    """Raise ValueError for a spoilt cell. With `is_text_meant`, odd text is trusted and only dates count."""
    is_csv_text = is_csv and isinstance(cell, str)
    if isinstance(cell, Converted) or (is_csv_text and _SHORT_DATE.fullmatch(cell)):
        raise ValueError(
            f"{cell} is a date or a time, which Excel makes of entries such as 1/2, 3-4 and 3:4. "
            "Format the column as text, and type the value again, with its year if it is a date"
        )
    if is_text_meant:
        return
    if is_csv_text and _LOST_VALUE.fullmatch(cell):
        raise ValueError(
            f"{cell} is what Excel saves for an error or a long number. Format the column as text, and type the "
            "value again. If it is meant so, set task.encoding=utf-8"
        )
    for text in _texts(cell):
        start = _find_garbling(text)
        if start is not None:
            raise ValueError(
                f"the text {text[max(start - 20, 0) : start + 20]!r} is garbled, as when a file is opened in the wrong "
                "encoding and saved again. Export it anew. If it is meant so, set task.encoding=utf-8"
            )


def rows_to_inspect(cells: Sequence[Any]) -> list[int]:
    """Return the rows that could be spoilt. Most columns have none, which shows without a call for each cell."""
    kinds = set(map(type, cells))
    if kinds == {int}:
        return []
    if kinds == {str}:
        text = " ".join(cells)
        has_dates = "-" in text and re.search(_MONTH, text)
        if text.isascii() and not (has_dates or any(sign in text for sign in ("???", "#", "E+"))):
            return []
    return [row for row, cell in enumerate(cells) if _may_be_damaged(cell)]


def _may_be_damaged(cell: Any) -> bool:
    if type(cell) is str:
        return not cell.isascii() or "???" in cell or (len(cell) < 13 and any(sign in cell for sign in "-#+"))
    return not isinstance(cell, int | float | None)


def _texts(cell: Any) -> Iterator[str]:
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, Mapping | list | tuple):
        for part in cell.values() if isinstance(cell, Mapping) else cell:
            yield from _texts(part)


def _find_garbling(text: str) -> int | None:
    if text.isascii():  # Excel saves each letter that its code page lacks as a question mark
        lost = sum(map(len, re.findall(r"\?{3,}", text)))
        is_all_lost = "??? ???" in text and re.fullmatch(r"[\W\d]*", text)
        is_mostly_lost = lost >= 10 and lost > 2 * sum(map(str.isalpha, text))
        return 0 if is_all_lost or is_mostly_lost else None
    found = _GARBLED.search(text)
    if found:
        return found.start()
    if any(_is_misread_utf8(text, page) for page in _CODE_PAGES):
        return next(place for place, character in enumerate(text) if not character.isascii())
    return None


def _is_misread_utf8(text: str, code_page: str) -> bool:
    try:
        restored = _SCIENCE.sub("", text).encode(code_page).decode()
    except UnicodeError:
        return False
    # One short Cyrillic word can be valid UTF-8 by chance.
    return bool(_RESTORED.search(restored)) and (code_page != "cp1251" or len(restored) > 3)
