"""Finds what a question needs in the columns beside it: a passage to read, an instruction, an input."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from fastgrpo.core.errors import UserError
from fastgrpo.problems.tables.table import Table, plain, unpacked

BEFORE = ("system", "system_prompt", "instruction", "background", "context", "contexts", "passage", "passages")
# Beside any prompt but a question, these are as likely to be what the model should write.
_BEFORE_A_QUESTION = (
    *("article", "paragraph", "story", "document", "premise", "body", "narrative", "scenario", "dialogue"),
    *("flores_passage", "table", "text", "problem"),
)
_AFTER = ("input",)
_SAMPLE = 50  # rows
_MEDIA = ("image", "images", "image_1", "image_path", "image_url", "audio", "video")
_MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|wav|mp3|flac|mp4)\b|^data:", re.IGNORECASE)


def context_columns(table: Table, prompt_column: str) -> list[str]:
    """Return the columns that are shown with each prompt, in order."""
    beside_a_question = _BEFORE_A_QUESTION if plain(prompt_column).startswith("question") else ()
    # One that holds the question is the row written out for training, often with its answer.
    texts = [name for name in beside_a_question if not _mostly_holds(table, name, prompt_column)]
    return _find_all(table, [*BEFORE, *texts, *_AFTER])


def _find_all(table: Table, names: Sequence[str]) -> list[str]:
    columns = [table.find([name]) for name in names]
    return [column for column in columns if column]


def in_context(question: str, cells: Mapping[str, Any]) -> str:
    """Put the question among those of the cells that it does not hold already."""
    before: list[str] = []
    after: list[str] = []
    for name, cell in cells.items():
        text = _as_text(cell)
        # A short text, such as an input of 5, can be a part of the question by chance.
        is_quoted = len(text) > 12 and " ".join(text.split()) in " ".join(question.split())
        if text and text != question and not is_quoted:
            side = after if plain(name) in _AFTER else before
            side.append(text)
    return "\n\n".join([*before, question, *after])


def refuse_media(table: Table) -> None:
    for column in _find_all(table, _MEDIA):
        if any(map(_is_media, table.columns[column])):
            raise UserError(
                f"Only text can be trained on, so the model would never see the column '{column}' of {table.origin}. "
                "If the questions do not need it, name theirs as task.prompt_column."
            )


def refuse_replies(table: Table, shown: Sequence[str], prompt_column: str, answer_column: str) -> None:
    """Refuse a `text` that follows the question and holds its answer: it is as likely a worked reply as a passage."""
    names = list(table.columns)
    text = table.find(["text"]) or ""
    question = table.find([prompt_column]) or text
    if text in shown and names.index(text) > names.index(question) and _mostly_holds(table, text, answer_column):
        raise UserError(
            f"The column '{text}' of {table.origin} holds the answers, and could be a passage to read or a worked "
            "reply. Rename it to passage or to solution, or say what the model sees with task.prompt_template."
        )


def _mostly_holds(table: Table, name: str, other: str) -> bool:
    """Return whether most of the column's texts have the other column's cell in them."""
    rows = zip(table.cells(name) or (), table.cells(other) or (), strict=False)
    pairs = islice(((_as_text(text), _as_text(part)) for text, part in rows if _as_text(text)), _SAMPLE)
    found = ["".join(part.split()) in "".join(text.split()) for text, part in pairs]
    return 2 * sum(found) > len(found)


def _is_media(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_MEDIA_FILE.search(cell))
    if isinstance(cell, list | tuple):
        return any(map(_is_media, cell))
    return not isinstance(cell, int | float | None)


def _as_text(cell: Any) -> str:
    parts = unpacked(cell)
    if parts is None or parts != parts:  # NaN
        return ""
    items = parts if isinstance(parts, list | tuple) else ()
    if items and all(isinstance(item, str) and " " in item.strip() for item in items):  # paragraphs
        return "\n\n".join(item.strip() for item in items)
    if isinstance(parts, Mapping | list | tuple) and not isinstance(cell, str):
        return json.dumps(parts, ensure_ascii=False, default=str)
    return str(cell).strip()
