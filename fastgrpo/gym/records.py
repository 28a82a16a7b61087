"""What passes between the caller and the worker processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Source:
    """An endless list of problems: item i is `reasoning_gym.create_dataset(task, seed=seed, **params)[i]`."""

    task: str
    params: Mapping[str, Any]
    seed: int


@dataclass(frozen=True)
class Item:
    """One problem. `answer` is None for the tasks that have no reference answer."""

    question: str
    answer: str | None
    task: str
    params_json: str = field(repr=False)
    # Pickled, because entries do not survive JSON, and unpickling one may import numpy or sympy.
    entry: bytes = field(repr=False)


@dataclass(frozen=True)
class Verdict:
    """`gym_score` is the library's own score: None where its scorer failed or was not safe to run."""

    correct: bool
    gym_score: float | None = None
    error: str | None = None

    @property
    def partial_credit(self) -> float:
        """The score to train on: 1 if right, and at most 0.5 if wrong.

        Full marks for a wrong answer are a hole in the library's scorer, so they earn nothing.
        """
        if self.correct:
            return 1.0
        return self.gym_score / 2 if self.gym_score is not None and 0 < self.gym_score < 1 else 0.0


@dataclass(frozen=True)
class TaskInfo:
    name: str
    category: str
    summary: str
    params: dict[str, Any]


@dataclass(frozen=True)
class Failure:
    """Stands in for the result of a call that raised, crashed or ran out of time."""

    reason: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        return cls(f"{type(error).__name__}: {error}".removesuffix(": ")[:300])
