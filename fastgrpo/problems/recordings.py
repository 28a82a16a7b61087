"""Reads the recorded conversations that a warm start imitates."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastgrpo.config import Config, TaskConfig
from fastgrpo.core import UserError
from fastgrpo.core.pictures import MARK
from fastgrpo.core.records import Problem
from fastgrpo.problems.conversations import read_messages, with_row_tools, with_system
from fastgrpo.problems.pictures import in_chat, without_pictures
from fastgrpo.problems.tables.damage import check_undamaged
from fastgrpo.problems.tables.pictures import read_picture_columns
from fastgrpo.problems.tables.reader import RowReader
from fastgrpo.problems.tables.sources import read_table
from fastgrpo.problems.tables.table import plain, unpacked
from fastgrpo.problems.task import Task

log = logging.getLogger(__name__)


def read_recordings(config: Config, tasks: Mapping[str, Task]) -> list[Problem]:
    """Read the problems in `warm_start.episodes`, each with its `recording`. Lost episodes are left out."""
    reading = {"encoding": config.task.encoding, "reader_version": config.task.reader_version}
    source = TaskConfig.model_validate({"data": config.warm_start.episodes, **reading})
    table = read_table(source)
    if not config.task.reads_pictures or table.find([config.task.image_column or ""]):
        source = source.model_copy(update={"image_column": config.task.image_column})
    reader = RowReader(table, source)
    beside = read_picture_columns(reader)
    reader.check_faults()
    column = table.find(["messages", "conversations"])
    if column is None:
        raise UserError(f"warm_start.episodes: {table.origin} has no column 'messages'.")
    recordings = []
    for number in range(len(table)):
        row = {plain(name): cells[number] for name, cells in table.columns.items()}
        try:
            chat = read_messages(unpacked(table.columns[column][number]))
            if not (config.task.has_old_reader or "ending" in row):  # a run's rollouts are as its model wrote them
                check_undamaged([chat, row.get("system")], is_text_meant=config.task.encoding == "utf-8")
            if not config.task.reads_pictures:
                chat = without_pictures(chat)
            if any(MARK.search(message["content"]) for message in chat):
                raise ValueError("a run's log holds only small copies of its pictures. Give the pictures themselves")
            chat, pictures = in_chat(chat, beside.get(number, ()), table.folder_of(number))
        except ValueError as error:
            raise UserError(f"warm_start.episodes: {table.place(number)}: {error}.") from None
        start = next((at for at, message in enumerate(chat) if message["role"] == "assistant"), 0)
        if start and not _is_lost(row):
            task = tasks.get(row.get("task") or "") or next(iter(tasks.values()))
            question = row["prompt"] if isinstance(row.get("prompt"), str) else chat[start - 1]["content"]
            messages = with_system(chat[:start], row.get("system"))
            problem = Problem(task.name, question, None, messages=messages, columns=row, recording=chat[start:])
            recordings.append(with_row_tools(task.with_tools(replace(problem, pictures=tuple(pictures)))))
    if not recordings:
        raise UserError(
            f"warm_start.episodes: {table.origin} has no episode that has a prompt and a reply, and was not lost."
        )
    left_out = len(table) - len(recordings)
    if left_out:
        log.info(f"{left_out} of the {len(table)} episodes of {table.origin} were lost, or lack a prompt or a reply.")
    return recordings


def _is_lost(row: Mapping[str, Any]) -> bool:
    # Where nothing is right or wrong, a line of rollouts.jsonl is lost unless it beat its group.
    if row.get("correct") is None and isinstance(row.get("advantage"), float):
        return row["advantage"] <= 0
    return str(row.get("correct")).lower() == "false" or row.get("truncated") is True
