"""Finds a table's pictures, in its columns and in its conversations. Each is decoded once, so a bad one shows now."""

import logging
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any

from fastgrpo.core.pictures import Picture
from fastgrpo.problems.conversations import Conversation
from fastgrpo.problems.pictures import Folder, in_chat, in_text, is_picture, read_picture
from fastgrpo.problems.tables.reader import RowReader
from fastgrpo.problems.tables.table import Table, plain, unpacked

log = logging.getLogger(__name__)

# A row takes the first of these that it fills. `file_name` is that of a folder with metadata.jsonl.
_USUAL = ("images", "image", "file_names", "file_name", "image_paths", "image_path", "image_file", "image_url")
_NUMBERED = re.compile(r"image_?\d+(_file_name)?")
_THREADS = 4  # Pillow decodes without the GIL

Pictures = dict[int, Sequence[Picture]]  # of each row that has any


def read_picture_columns(reader: RowReader) -> Pictures:
    """Return the rows' pictures. In the reader's table, they take the place of their paths or bytes."""
    table = reader.table
    read_path = cache(read_picture)  # many questions may ask about one file

    def read(cell: Any, folder: Folder) -> Picture | list[Picture] | None:
        if isinstance(cell, list | tuple):
            return [read_picture(each, folder) for each in cell if not _is_blank(each)]
        if _is_blank(cell):
            return None
        return read_path(cell, folder) if isinstance(cell, str) else read_picture(cell, folder)

    def read_column(name: str) -> dict[int, Any]:
        cells = reader.cells(name, "image_column", holds_text=False)
        return _each(reader, lambda row: read(_unpacked(cells[row]), table.folder_of(row)), f", column '{name}'")

    pictures: Pictures = {}
    columns = dict(table.columns)
    for name in _picture_columns(table, reader.config.image_column):
        log.info("Each prompt of %s is shown with its %s.", table.origin, name)
        found = read_column(name)
        columns[table.find([name]) or name] = [found.get(row) for row in range(len(table))]
        for row, cell in found.items():
            if cell and (row not in pictures or _NUMBERED.fullmatch(plain(name))):
                pictures[row] = [*pictures.get(row, ()), *(cell if isinstance(cell, list) else [cell])]
    reader.table = replace(table, columns=columns)
    return pictures


def place_pictures(reader: RowReader, prompts: dict[int, Any], beside: Pictures) -> Pictures:
    """Put the pictures `beside` the prompts into them, and read those of their own. Return all, by row."""

    def place(row: int) -> tuple[str | Conversation, Sequence[Picture]]:
        prompt, own = prompts[row], beside.get(row, ())
        if isinstance(prompt, str):
            return in_text(prompt, own), own
        chat, pictures = in_chat(prompt.chat, own, reader.table.folder_of(row))
        return prompt._replace(chat=chat), pictures

    messages = (message for prompt in prompts.values() for message in getattr(prompt, "chat", ()))
    if not (beside or any("images" in message for message in messages)):
        return {}
    placed = _each(reader, place)
    prompts.update({row: prompt for row, (prompt, _) in placed.items()})
    return {row: pictures for row, (_, pictures) in placed.items() if pictures}


def _picture_columns(table: Table, chosen: str | None) -> list[str]:
    if chosen is not None:
        return [chosen] if chosen else []
    numbered = sorted((name for name in table.columns if _NUMBERED.fullmatch(plain(name))), key=lambda n: (len(n), n))
    names = [*filter(None, (table.find([name]) for name in _USUAL)), *numbered]
    return [name for name in names if _holds_pictures(table, name)]


def _holds_pictures(table: Table, name: str) -> bool:
    """Tell pictures from, say, the names of containers' images."""
    return any(is_picture(_unpacked(cell), table.folder_of(row)) for row, cell in enumerate(table.columns[name]))


def _each(reader: RowReader, read: Callable[[int], Any], where: str = "") -> dict[int, Any]:
    rows = [row for row in range(len(reader.table)) if row not in reader.faults]
    pool = ThreadPoolExecutor(_THREADS)
    try:
        futures = {row: pool.submit(read, row) for row in rows}
        return reader.each(lambda row: futures[row].result(), rows, "Reading pictures", where)
    finally:
        pool.shutdown(cancel_futures=True)


def _unpacked(cell: Any) -> Any:
    """Parse a list that a CSV file spells out. An array of pixels must not pass for a list of pictures."""
    return cell if getattr(cell, "ndim", 1) > 1 else unpacked(cell)


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and cell != cell)
