"""Finds a table's pictures, in its columns and in its conversations. Each is decoded once, so a bad one shows now."""

import logging
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any

from fastgrpo.core.pictures import SLOT, Picture
from fastgrpo.problems.conversations import Conversation
from fastgrpo.problems.pictures import (
    Folder,
    in_chat,
    in_text,
    is_picture,
    is_plainly_picture,
    read_picture,
    without_pictures,
)
from fastgrpo.problems.tables.reader import RowReader
from fastgrpo.problems.tables.table import Table, plain, unpacked

log = logging.getLogger(__name__)

# A row takes the first of these that it fills. `file_name` is that of a folder with metadata.jsonl.
_USUAL = ("decoded_image", "images", "image")
_VAGUER = ("img", "picture", "photo", "file_names", "file_name", "image_paths", "image_path", "image_file", "image_url")
_ONE_OF_SEVERAL = re.compile(r"image_?\d+|\w+_file_name")  # a row takes all of these
_SAMPLE = 50  # rows
_THREADS = 4  # Pillow decodes without the GIL

Pictures = dict[int, Sequence[Picture]]  # of each row that has any


def read_picture_columns(reader: RowReader) -> Pictures:
    """Return the rows' pictures. In the reader's table, they take the place of their paths or bytes."""
    table, config = reader.table, reader.config
    if not config.reads_pictures:
        return {}
    read_path = cache(read_picture)  # many questions may ask about one file

    def read(cell: Any, folder: Folder) -> Picture | list[Picture] | None:
        if isinstance(cell, list | tuple):
            return [read_picture(each, folder) for each in cell if not _is_blank(each)]
        if _is_blank(cell):
            return None
        return read_path(cell, folder) if isinstance(cell, str) else read_picture(cell, folder)

    def read_column(name: str, rows: Sequence[int]) -> dict[int, Any]:
        cells = reader.cells(name, "image_column", holds_text=False)
        where = f", column '{name}'" + ("" if config.image_column else " (taken as task.image_column)")
        return _each(reader, lambda row: read(_unpacked(cells[row]), table.folder_of(row)), rows, where)

    pictures: Pictures = {}
    columns = dict(table.columns)
    for name in [config.image_column] if config.image_column else _picture_columns(table):
        rows = [row for row in range(len(table)) if row not in pictures or _ONE_OF_SEVERAL.fullmatch(plain(name))]
        found = read_column(name, rows)
        if any(found.values()):
            log.info("The prompts of %s are shown with the pictures in '%s'.", table.origin, name)
        columns[table.find([name]) or name] = [found.get(row, cell) for row, cell in enumerate(table.cells(name) or ())]
        for row, cell in found.items():
            if cell:
                pictures[row] = [*pictures.get(row, ()), *(cell if isinstance(cell, list) else [cell])]
    reader.table = replace(table, columns=columns)
    return pictures


def place_pictures(reader: RowReader, prompts: dict[int, Any], beside: Pictures) -> Pictures:
    """Put the pictures `beside` the prompts into them, and read those of their own. Return all, by row."""

    def place(row: int) -> tuple[str | Conversation, Sequence[Picture]]:
        prompt, pictures = prompts[row], beside.get(row, ())
        if isinstance(prompt, str):
            prompt = in_text(prompt, pictures)
        elif not reader.config.reads_pictures:
            return prompt._replace(chat=without_pictures(prompt.chat)), ()
        else:
            chat, pictures = in_chat(prompt.chat, pictures, reader.table.folder_of(row))
            prompt = prompt._replace(chat=chat)
        if not pictures and _has_slot(prompt):
            raise ValueError(
                f"the prompt has {SLOT}, and the row has no picture. Name its column as task.image_column, "
                "or set that to '' for text alone"
            )
        return prompt, pictures

    messages = (message for prompt in prompts.values() for message in getattr(prompt, "chat", ()))
    sample = list(islice(prompts.values(), _SAMPLE))
    expects_pictures = reader.config.reads_pictures and 2 * sum(map(_has_slot, sample)) > len(sample)
    if not (beside or expects_pictures or any("images" in message for message in messages)):
        _warn_of_unseen(reader)
        return {}
    placed = _each(reader, place, list(prompts))
    prompts.update({row: prompt for row, (prompt, _) in placed.items()})
    return {row: pictures for row, (_, pictures) in placed.items() if pictures}


def _has_slot(prompt: str | Conversation) -> bool:
    texts = [prompt] if isinstance(prompt, str) else [each["content"] for each in prompt.chat if each["role"] == "user"]
    return any(SLOT in text for text in texts)


def _warn_of_unseen(reader: RowReader) -> None:
    table = reader.table
    if not reader.config.reads_pictures:
        return
    for name, cells in table.columns.items():
        if name not in reader.used and _is_mostly_pictures(cells):
            log.warning("The model does not see the pictures in '%s'. To show them, set task.image_column.", name)
        elif plain(name) in _USUAL and all(map(_is_blank, cells)):
            log.warning("The column '%s' is empty. Pictures that lie in a workbook's cells are not read.", name)


def _picture_columns(table: Table) -> list[str]:
    """Return the columns of pictures. One of their names may also hold containers' images, say, or documents."""
    found = []
    for name in filter(None, (table.find([name]) for name in _USUAL)):
        if any(is_picture(_unpacked(cell), table.folder_of(row)) for row, cell in enumerate(table.columns[name])):
            found.append(name)
    several = [name for name in table.columns if _ONE_OF_SEVERAL.fullmatch(plain(name))]
    several.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    vaguer = [*filter(None, (table.find([name]) for name in _VAGUER)), *several]
    return found + [name for name in vaguer if _is_mostly_pictures(table.columns[name])]


def _is_mostly_pictures(cells: Sequence[Any]) -> bool:
    sample = list(islice((cell for cell in cells if not _is_blank(cell)), _SAMPLE))
    return 2 * sum(is_plainly_picture(_unpacked(cell)) for cell in sample) > len(sample)


def _each(reader: RowReader, read: Callable[[int], Any], rows: Sequence[int], where: str = "") -> dict[int, Any]:
    pool = ThreadPoolExecutor(_THREADS)
    try:
        futures = {row: pool.submit(read, row) for row in rows if row not in reader.faults}
        return reader.each(lambda row: futures[row].result(), rows, "Reading pictures", where)
    finally:
        pool.shutdown(cancel_futures=True)


def _unpacked(cell: Any) -> Any:
    """Parse a list that a CSV file spells out. An array of pixels must not pass for a list of pictures."""
    return cell if getattr(cell, "ndim", 1) > 1 else unpacked(cell)


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and cell != cell)
