"""Makes each row's prompt: from a template, or from its question and what that needs, such as a passage to read."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from fastgrpo.config.task import BUILT_IN_TOOLS
from fastgrpo.core import UserError
from fastgrpo.core.pictures import MARK
from fastgrpo.problems.conversations import Conversation, encodable, is_conversation, read_conversation, with_system
from fastgrpo.problems.tables.files import prompt_columns_of
from fastgrpo.problems.tables.labelled import MOST_LABELS, find_text_column
from fastgrpo.problems.tables.reader import RowReader
from fastgrpo.problems.tables.table import CONTEXT_COLUMNS, UNNAMED, Table, plain, unpacked
from fastgrpo.problems.tables.template import PromptTemplate

log = logging.getLogger(__name__)

# Beside any prompt but a question, these are as likely to be what the model should write.
_BEFORE_A_QUESTION = (
    *("article", "paragraph", "story", "document", "premise", "body", "narrative", "scenario", "dialogue"),
    *("flores_passage", "table", "text", "problem"),
)
_INPUT = "input"  # the one column that is shown after the question
_SAMPLE = 50  # rows
_MEDIA = ("audio", "video")
_MEDIA_FILE = re.compile(r"\.(wav|mp3|flac|mp4|gif)\b|^data:", re.IGNORECASE)


def read_prompts(reader: RowReader, required: bool, *, needs_labels: bool, text_column: str | None) -> dict[int, Any]:
    """Read each row's text or conversation. Where they are not `required`, rows without any have blank ones.

    Without a column of a usual name, labelled rows have theirs in the `text_column` of rows like them, or one is found.
    """
    config, table = reader.config, reader.table
    rows = range(len(table))
    blank = {} if required else dict.fromkeys(rows, "")
    if config.prompt_template:
        template = PromptTemplate(config.prompt_template)
        if not (required or all(map(table.cells, template.variables))):
            return blank
        names = [*template.variables, *filter(table.cells, template.builtins)]
        columns = {name: reader.cells(name, "prompt_template") for name in names}

        def fill(row: int) -> str | Conversation:
            return _read_prompt(template.fill({name: cells[row] for name, cells in columns.items()}))

        prompts = reader.each(fill, rows, "Filling task.prompt_template")
        if any(isinstance(prompt, str) and MARK.search(prompt) for prompt in islice(prompts.values(), _SAMPLE)):
            reader.around_question = None  # its column is a picture, which no typed question can take the place of
        return prompts

    named = [name for name in table.columns if not name.startswith(UNNAMED)]
    is_alone = required and len(named) == 1
    column = config.prompt_column or table.find(named if is_alone else prompt_columns_of(config))
    if column is None and not config.has_old_reader:
        column = table.find([text_column]) if text_column else None
        column = reader.text_column = column or find_text_column(table, config.answer_column, needs_labels=needs_labels)
    first = unpacked(table.columns[column][0]) if column and column in table.columns else None
    if isinstance(first, Mapping) and "stem" in first:  # as ARC and CommonsenseQA are published
        column = f"{column}.stem"
    if not required and (column is None or table.cells(column) is None):
        return blank
    if column is None:
        raise UserError(
            f"Set task.prompt_column to a column of {table.origin}, or task.prompt_template to several: "
            f"{', '.join(table.columns):.300}. Labelled texts need no key, if one column holds the texts and "
            f"another from 2 to {MOST_LABELS} labels that repeat."
        )
    return _read_column(reader, column)


def _read_column(reader: RowReader, column: str) -> dict[int, Any]:
    """Read a column of prompts, each with the context or the system message that other columns hold."""
    config, table = reader.config, reader.table
    cells = reader.cells(column, "prompt_column")
    is_chat = holds_conversations(cells)
    context = _context_of(reader, column, is_chat)
    system = table.find(["system", "system_prompt"]) if is_chat and not config.has_old_reader else None
    systems = reader.cells(system, "prompt_column") if system else None
    if context:
        is_constant = all(cell == other[0] for other in context.values() for cell in other)
        # A placeholder stands for the question, so the texts on its two sides can be split off.
        reader.around_question = tuple(_in_context("\0", context, 0).split("\0")) if is_constant else None
    if not (is_chat or context or reader.faults) and _are_text_prompts(cells):
        return dict(enumerate(cells))

    def read(row: int) -> str | Conversation:
        prompt = _read_prompt(unpacked(cells[row]) if is_chat else cells[row])
        if isinstance(prompt, Conversation) != is_chat:
            raise ValueError("some prompts are chat messages and some are text. Use one kind")
        if systems and isinstance(prompt, Conversation):
            return prompt._replace(chat=with_system(prompt.chat, systems[row]))
        if context and isinstance(prompt, str):
            return _read_prompt(_in_context(prompt, context, row))
        return prompt

    return reader.each(read, range(len(table)), "Reading prompts", f", column '{column}'")


def _read_prompt(cell: Any) -> str | Conversation:
    if isinstance(cell, str) and cell.strip():
        return encodable(cell)
    if cell is None or isinstance(cell, str) or cell == []:
        raise ValueError("the prompt is missing. Fill it in, or remove the row")
    if isinstance(cell, int):
        return str(cell)
    if not is_conversation(cell):
        raise ValueError(f"a prompt is text, or a list of messages with a role and text content, not {cell!r:.60}")
    return read_conversation(cell)


def _are_text_prompts(cells: Sequence[Any]) -> bool:
    """Return whether `_read_prompt` would take every cell as it is. This is much quicker than asking it."""
    try:
        return all(map(str.strip, cells)) and all(map(str.encode, cells))
    except (TypeError, UnicodeEncodeError):
        return False


def _context_of(reader: RowReader, column: str, is_chat: bool) -> dict[str, Sequence[Any]]:
    """Return the other columns that the questions need, in order."""
    config, table = reader.config, reader.table
    # A passage may be what the user's tools are to find.
    is_hidden = config.environment_factory or config.tests_column or set(config.tools) - set(BUILT_IN_TOOLS)
    if config.has_old_reader or is_hidden or table.find([column]) in reader.made:
        return {}
    for name in _MEDIA:
        if not config.prompt_column and any(map(_is_media, table.cells(name) or ())):
            raise UserError(
                f"A prompt holds only text and pictures, so the model would never see the column "
                f"'{table.find([name])}' of {table.origin}. "
                "If the questions do not need it, name theirs as task.prompt_column."
            )
    if is_chat:
        return {}

    beside_a_question = _BEFORE_A_QUESTION if plain(column).startswith("question") else ()
    # One that holds the question is the row written out for training, often with its answer.
    texts = [name for name in beside_a_question if not _mostly_holds(table, name, column)]
    taken = {table.find([name]) for name in (column, config.answer_column, config.solution_column) if name}
    found = [table.find([name]) for name in [*CONTEXT_COLUMNS, *texts, _INPUT]]
    names = [name for name in found if name and name not in taken]

    text = table.find(["text"]) or ""
    order = list(table.columns)
    follows_question = text in names and order.index(text) > order.index(table.find([column]) or text)
    if follows_question and _mostly_holds(table, text, config.answer_column or "answer"):
        raise UserError(
            f"The column '{text}' of {table.origin} holds the answers, and could be a passage to read or a worked "
            "reply. Rename it to passage or to solution, or say what the model sees with task.prompt_template."
        )
    if names:
        log.info("Each prompt of %s is shown with its %s.", table.origin, " and ".join(names))
    return {name: reader.cells(name, "prompt_template") for name in names}


def holds_conversations(cells: Sequence[Any]) -> bool:
    sample = list(islice(filter(None, cells), 20))
    return 2 * sum(is_conversation(unpacked(cell)) for cell in sample) > len(sample)


def _in_context(question: str, context: Mapping[str, Sequence[Any]], row: int) -> str:
    """Put the question among those of the row's cells that it does not hold already."""
    before: list[str] = []
    after: list[str] = []
    for name, cells in context.items():
        text = _as_text(cells[row])
        # A short text, such as an input of 5, can be a part of the question by chance.
        is_quoted = len(text) > 12 and " ".join(text.split()) in " ".join(question.split())
        if text and text != question and not is_quoted:
            side = after if plain(name) == _INPUT else before
            side.append(text)
    return "\n\n".join([*before, question, *after])


def _mostly_holds(table: Table, name: str, other: str) -> bool:
    """Return whether most of the column's texts have the other column's cell in them."""
    rows = zip(table.cells(name) or (), table.cells(other) or (), strict=False)
    pairs = islice(((_as_text(text), _as_text(part)) for text, part in rows if _as_text(text)), _SAMPLE)
    found = ["".join(part.split()) in "".join(text.split()) for text, part in pairs]
    return 2 * sum(found) > len(found)


def _is_media(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return any(map(_is_media, cell))
    return bool(_MEDIA_FILE.search(cell)) if isinstance(cell, str) else not isinstance(cell, int | float | None)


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
