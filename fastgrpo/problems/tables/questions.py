"""A table's prompts: plain text, or conversations."""

from collections.abc import Mapping
from typing import Any

from fastgrpo.errors import UserError
from fastgrpo.problems.tables.table import Table
from fastgrpo.records import Message

Chat = tuple[Message, ...]


def read_questions(table: Table, column: str) -> tuple[list[str], list[Chat]]:
    """Each row's question, and its conversation, which is empty for plain text."""
    cells, chats = table.columns[column], []
    for row, cell in enumerate(cells):
        try:
            chats.append(_chat(cell))
            if bool(chats[-1]) != bool(chats[0]):
                raise ValueError("some prompts are chat messages and some are text. Use one kind")
        except ValueError as error:
            raise UserError(f"{table.place(row)}, column '{column}': {error}.") from None
    if not chats[0]:
        return [str(cell) for cell in cells], chats
    # A system message that every row shares does not tell their questions apart.
    shared = chats[0][0]["role"] == "system" and all(chat[0] == chats[0][0] for chat in chats)
    return ["\n\n".join(message["content"] for message in chat[shared:]) for chat in chats], chats


def _chat(cell: Any) -> Chat:
    if cell is None or cell == [] or (isinstance(cell, str) and not cell.strip()):
        raise ValueError("the prompt is missing. Fill it in, or remove the row")
    if isinstance(cell, str | int):
        _check_encodable(str(cell))
        return ()
    if not isinstance(cell, list | tuple) or not all(map(_is_message, cell)):
        raise ValueError(f"a prompt is text, or a list of messages with a role and text content, not {cell!r:.60}")
    if cell[-1]["role"] != "user":
        raise ValueError(f"the conversation should end with the user's turn, not with '{cell[-1]['role']}'")
    for message in cell:
        _check_encodable(message["content"])
    return tuple({key: value for key, value in message.items() if value is not None} for message in cell)


def _is_message(message: Any) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _check_encodable(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt holds half of a character, which no tokenizer can read") from None
