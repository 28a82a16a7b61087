"""What a task puts around every question, beyond what the config holds: a system message, shots and tools."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastgrpo.core import UserError
from fastgrpo.core.pictures import Picture
from fastgrpo.core.records import Chat, Problem, shared_system
from fastgrpo.core.secrets import without_known
from fastgrpo.core.textfiles import write_text
from fastgrpo.problems.table_task import TableTask
from fastgrpo.problems.task import Task

_BLANK = Problem("", "", None)
_SAMPLE = 256  # training rows that must share a system message or tools


@dataclass(frozen=True)
class Frame:
    system: Chat = ()
    shots: tuple[Problem, ...] = ()
    tools: tuple[Mapping[str, Any], ...] = ()
    around_question: tuple[str, ...] | None = ("", "")  # texts from other columns; None if they differ by row
    has_options: bool | None = None  # whether questions are shown with their options; None if that is unknown
    labels: tuple[str, ...] = ()
    listing: str = ""  # the sentence that names them
    text_column: str | None = None  # that of the prompts, if only its content showed it to be that

    @classmethod
    def of(cls, task: Task) -> "Frame":
        """Return the task's frame without the user's secrets, since a frame is stored and exported."""
        frame = cls()
        if not isinstance(task, TableTask):
            frame = cls(tools=task.with_tools(_BLANK).tools)
        elif task.epoch_size:
            sample = task.training_sample(_SAMPLE)
            first = sample[0]
            tools = first.tools if all(each.tools == first.tools for each in sample) else ()
            frame = cls(shared_system(sample), first.shots, tools, task.rows.around_question, task.rows.shows_options)
            frame = replace(frame, labels=first.labels, listing=first.listing, text_column=task.rows.text_column)
        return _from_record(without_known(frame.record()))

    def record(self) -> dict[str, Any]:
        shots: list[dict[str, Any]] = []
        for shot in self.shots:
            images = {"images": [picture.uri() for picture in shot.pictures]} if shot.pictures else {}
            shots.append({"messages": list(shot.chat), "solution": shot.solution, **images})
        return vars(self) | {"shots": shots}


def save_frames(tasks: Iterable[Task], file: Path) -> None:
    """Store the tasks' frames with the run, whose export then needs neither its data nor its code."""
    write_text(file, json.dumps([Frame.of(task).record() for task in tasks], default=str) + "\n")


def load_frames(file: Path) -> list[Frame]:
    try:
        return [_from_record(record) for record in json.loads(file.read_bytes())]
    except (ValueError, TypeError, LookupError) as error:
        raise UserError(f"{file} is damaged. Delete it, and the run's data is read in its place.") from error


def _from_record(record: Mapping[str, Any]) -> Frame:
    shots = []
    for shot in record["shots"]:
        pictures = tuple(map(Picture.from_uri, shot.get("images", ())))
        shots.append(replace(_BLANK, messages=tuple(shot["messages"]), solution=shot["solution"], pictures=pictures))
    around = record["around_question"] and tuple(record["around_question"])
    frame = Frame(tuple(record["system"]), tuple(shots), tuple(record["tools"]), around, record["has_options"])
    labels = tuple(map(str, record.get("labels", ())))
    return replace(frame, labels=labels, listing=str(record.get("listing", "")), text_column=record.get("text_column"))
