"""Makes each row's prompt: from a template, or from its question with its context."""

import logging
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from fastgrpo.config.task import BUILT_IN_TOOLS
from fastgrpo.core.errors import UserError
from fastgrpo.problems.conversations import Conversation, encodable, is_conversation, read_conversation, with_system
from fastgrpo.problems.tables.context import context_columns, in_context, refuse_media, refuse_replies
from fastgrpo.problems.tables.files import usual_prompt_columns
from fastgrpo.problems.tables.reader import RowReader
from fastgrpo.problems.tables.table import UNNAMED, unpacked
from fastgrpo.problems.tables.template import PromptTemplate

log = logging.getLogger(__name__)


def read_prompts(reader: RowReader, required: bool) -> dict[int, Any]:
    """Read each row's text or conversation. Where they are not `required`, rows without any have blank ones."""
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

        return reader.each(fill, rows, "Filling task.prompt_template")
    named = [name for name in table.columns if not name.startswith(UNNAMED)]
    is_alone = required and len(named) == 1
    column = config.prompt_column or table.find(named if is_alone else usual_prompt_columns(config))
    first = unpacked(table.columns[column][0]) if column and column in table.columns else None
    if isinstance(first, Mapping) and "stem" in first:  # as ARC and CommonsenseQA are published
        column = f"{column}.stem"
    if not required and (column is None or table.cells(column) is None):
        return blank
    if column is None:
        raise UserError(
            f"Set task.prompt_column to a column of {table.origin}, or task.prompt_template to several: "
            f"{', '.join(table.columns):.300}."
        )
    cells = reader.cells(column, "prompt_column")
    is_chat = holds_conversations(cells)
    context = _context_of(reader, column, is_chat)
    system = table.find(["system", "system_prompt"]) if is_chat and not config.has_old_reader else None
    systems = reader.cells(system, "prompt_column") if system else None
    if context:
        reader.around_question = _around_question(context)
    if not (is_chat or context or reader.faults) and _are_text_prompts(cells):
        return dict(enumerate(cells))

    def read(row: int) -> str | Conversation:
        prompt = _read_prompt(unpacked(cells[row]) if is_chat else cells[row])
        if isinstance(prompt, Conversation) != is_chat:
            raise ValueError("some prompts are chat messages and some are text. Use one kind")
        if systems and isinstance(prompt, Conversation):
            return prompt._replace(chat=with_system(prompt.chat, systems[row]))
        if context and isinstance(prompt, str):
            return _read_prompt(in_context(prompt, {name: other[row] for name, other in context.items()}))
        return prompt

    return reader.each(read, rows, "Reading prompts", f", column '{column}'")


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


def _around_question(context: Mapping[str, Sequence[Any]]) -> tuple[str, ...] | None:
    if any(cell != cells[0] for cells in context.values() for cell in cells):
        return None
    return tuple(in_context("\0", {name: cells[0] for name, cells in context.items()}).split("\0"))


def _context_of(reader: RowReader, column: str, is_chat: bool) -> dict[str, Sequence[Any]]:
    """Return the other columns that the questions need."""
    config, table = reader.config, reader.table
    # A passage may be what the user's tools are to find.
    is_hidden = config.environment_factory or config.tests_column or set(config.tools) - set(BUILT_IN_TOOLS)
    if config.has_old_reader or is_hidden or table.find([column]) in reader.made:
        return {}
    if not config.prompt_column:
        refuse_media(table)
    taken = {table.find([name]) for name in (column, config.answer_column, config.solution_column) if name}
    names = [] if is_chat else [name for name in context_columns(table, column) if name not in taken]
    refuse_replies(table, names, column, config.answer_column or "answer")
    if names:
        log.info("Each prompt of %s is shown with its %s.", table.origin, " and ".join(names))
    return {name: reader.cells(name, "prompt_template") for name in names}


def holds_conversations(cells: Sequence[Any]) -> bool:
    sample = list(islice(filter(None, cells), 20))
    return 2 * sum(is_conversation(unpacked(cell)) for cell in sample) > len(sample)
