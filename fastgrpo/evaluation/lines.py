"""Reads a run's .jsonl files, and names the file and line of whatever is damaged or foreign."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from fastgrpo.core import UserError
from fastgrpo.core.textfiles import iter_records

# A page shows these, so they must not be able to name anything outside it.
_Thumbnail = Annotated[str, Field(pattern=r"^data:image/jpeg;base64,[\w+/=]*$")]


# Each model below lists what the readers of a file count on in its lines.
class StepLine(BaseModel):
    step: int
    seconds: float | None = None


class ValidationLine(StepLine):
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
