"""What a task puts around every question, beyond what the config holds: a system message, shots and tools."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastgrpo.core.errors import UserError
from fastgrpo.core.records import Chat, Problem, shared_system
from fastgrpo.core.secrets import without_known
from fastgrpo.core.textfiles import write_text
from fastgrpo.problems.table_task import TableTask
from fastgrpo.problems.task import Task

_SAMPLE = 256  # training rows that must share a system message or tools


@dataclass(frozen=True)
class Frame:
    system: Chat = ()
    shots: tuple[Problem, ...] = ()
    tools: tuple[Mapping[str, Any], ...] = ()
    around_question: tuple[str, ...] | None = ("", "")
    """The texts that other columns put before and after the question. None if they differ by row."""
    has_options: bool | None = None

    @classmethod
    def of(cls, task: Task) -> "Frame":
        """Return the task's frame without the user's secrets, since a frame is stored and exported."""
        if isinstance(task, TableTask):
            frame = _frame_of_table(task)
        else:
            frame = cls(tools=task.with_tools(Problem("", "", None)).tools)
        return _from_record(without_known(frame.record()))

    def record(self) -> dict[str, Any]:
        shots = [{"messages": list(shot.chat), "solution": shot.solution} for shot in self.shots]
        return vars(self) | {"shots": shots}


def _frame_of_table(task: TableTask) -> Frame:
    problems = task.training_sample(_SAMPLE)
    if not problems:
        return Frame()
    first = problems[0]
    tools = first.tools if all(each.tools == first.tools for each in problems) else ()
    return Frame(shared_system(problems), first.shots, tools, task.rows.around_question, task.rows.shows_options)


def save_frames(tasks: Iterable[Task], file: Path) -> None:
    """Store the tasks' frames with the run, whose export then needs neither its data nor its code."""
    records = [Frame.of(task).record() for task in tasks]
    write_text(file, json.dumps(records, default=str) + "\n")


def load_frames(file: Path) -> list[Frame]:
    try:
        return [_from_record(record) for record in json.loads(file.read_bytes())]
    except (ValueError, TypeError, LookupError) as error:
        raise UserError(f"{file} is damaged. Delete it, and the run's data is read in its place.") from error


def _from_record(record: Mapping[str, Any]) -> Frame:
    shots = []
    for shot in record["shots"]:
        shots.append(Problem("", "", None, messages=tuple(shot["messages"]), solution=shot["solution"]))
    around = record["around_question"] and tuple(record["around_question"])
    return Frame(tuple(record["system"]), tuple(shots), tuple(record["tools"]), around, record["has_options"])
