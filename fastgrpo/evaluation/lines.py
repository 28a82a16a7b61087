"""Reads a run's .jsonl files, and names the file and line of whatever is damaged or foreign."""

import json
import os
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from fastgrpo.core import UserError
from fastgrpo.core.textfiles import iter_records

# A page shows these, so they must not be able to name anything outside it.
_Thumbnail = Annotated[str, Field(pattern=r"^data:image/jpeg;base64,[\w+/=]*$")]

_BLOCK = 2**18


# Each model below lists what the readers of a file count on in its lines.
class StepLine(BaseModel):
    step: int
    seconds: float | None = None


class ValidationLine(StepLine):
    score: float | None = None
    tasks: dict[str, dict[str, float | None]] = {}


class AlertLine(StepLine):
    level: str
    text: str


class PromptLine(BaseModel):
    """A line of rollouts.jsonl or examples.jsonl."""

    prompt: str
    task: str | None = None
    answer: str | None = None


class _Function(BaseModel):
    name: str
    arguments: Any


class _Call(BaseModel):
    function: _Function


class _Message(BaseModel):
    role: str
    content: str | None
    tool_calls: list[_Call] | None = None


class _Completion(BaseModel):
    completion: str
    truncated: bool
    correct: bool | None
    reward: float | bool | None
    ending: str | None = None
    messages: list[_Message] = []


class RolloutLine(_Completion, PromptLine):
    step: int
    group: int
    task: str
    hint: str | None = None
    thumbnails: dict[str, _Thumbnail] = {}


class _Sample(_Completion):
    lenient: bool | None
    format: float
    rewards: dict[str, float | None]
    gym_score: float | None
    error: str | None
    turns: int = 0
    calls: int | None = None
    failures: dict[str, int] = {}
    continued: str | None = None


class ProblemLine(BaseModel):
    """A line of eval_problems.jsonl."""

    task: str
    policy: str
    question: str
    answer: str | None
    samples: list[_Sample] = Field(min_length=1)
    thumbnails: dict[str, _Thumbnail] = {}


def read_lines(path: Path, shape: type[BaseModel]) -> Iterator[dict[str, Any]]:
    """Yield the file's records, less a last line that a run is still writing. A missing file has none."""
    try:
        yield from iter_records(path, lambda record: shape.model_validate(record, strict=True))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_lines_backwards(path: Path, shape: type[BaseModel]) -> Iterator[dict[str, Any]]:
    """Yield what `read_lines` does, from the last record, and read only as much of the file as is taken."""
    if not path.exists():
        return
    try:
        for line in _whole_lines_backwards(path):
            record = json.loads(line)
            shape.model_validate(record, strict=True)
            yield record
    except (ValueError, RecursionError):
        raise UserError(f"{path} is damaged near its end, or fastgrpo did not write it.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _whole_lines_backwards(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        cut = b""  # the end of a line that begins before `end`
        while end:
            start = file.seek(max(0, end - _BLOCK))
            lines = BytesIO(file.read(end - start) + cut).readlines()
            cut = lines.pop(0) if start and lines else b""
            yield from (line for line in reversed(lines) if line.endswith(b"\n"))
            end = start
