"""reasoning-gym and math-verify behind a process boundary: the library's problems, and our verdicts on answers."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastgrpo.core import RunError, UserError
from fastgrpo.core.pictures import Picture
from fastgrpo.gym.workers import Calls, Failure, Workers

_LIBRARY = "fastgrpo.gym.library"
_QUERY_SECONDS = 20.0
_HASTY_SHARE = 1 / 6
_CAN_HANG = {"number_sequence"}  # its items take milliseconds, or for ever


@dataclass(frozen=True)
class Source:
    """An endless list of problems: item i is `reasoning_gym.create_dataset(task, seed=seed, **params)[i]`."""

    task: str
    params: Mapping[str, Any]
    seed: int
    hasty: bool = False  # allow each item only a sixth of the usual time


@dataclass(frozen=True)
class Item:
    """One problem. `answer` is the true one, where the library's is wrong, and None for the tasks that have none."""

    question: str
    answer: str | None
    task: str
    params_json: str = field(repr=False)
    entry: bytes = field(repr=False)  # pickled: it does not survive JSON, and loading it may import numpy or sympy
    pictures: tuple[Picture, ...] = ()  # those whose marks the question holds


@dataclass(frozen=True)
class Verdict:
    """The judgement of one answer. `gym_score` is the library's score: None where its scorer failed or was unsafe."""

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


class Gym(AbstractContextManager["Gym"]):
    """Generates and judges problems in worker processes. Thread-safe; generating never delays judging.

    The limits are CPU seconds for one item or one answer.
    """

    def __init__(self, *, generate_seconds: float = 30.0, judge_seconds: float = 3.0) -> None:
        self.generate_seconds = generate_seconds
        self.judge_seconds = judge_seconds
        generators = min(4, max(1, (os.cpu_count() or 1) // 4))  # most cores belong to the trainer
        self._workers = Workers({"generate": generators, "judge": 1})
        self._cleanup = ExitStack()
        self._pickled: dict[type, str] = {}

    def __exit__(self, *exception: object) -> None:
        self._workers.close()
        self._cleanup.close()

    def generate(self, source: Source, indices: Sequence[int]) -> list[Item | None]:
        """Return the items at `indices`, with None where the generator hung or raised."""
        return [None if isinstance(item, Failure) else item for item in self.attempt(source, indices)]

    def attempt(self, source: Source, indices: Sequence[int]) -> list[Item | Failure]:
        """Return the items at `indices`, with the reason in place of each that is missing."""
        task, params = self._locate(source.task), _to_json(source.params)
        calls = [(task, params, source.seed, int(index)) for index in indices]
        seconds = self.generate_seconds * (_HASTY_SHARE if source.hasty or source.task in _CAN_HANG else 1)
        return self._workers.map("generate", f"{_LIBRARY}.datasets:generate", calls, seconds)

    def judge(self, pairs: Sequence[tuple[Item, str | None]]) -> list[Verdict]:
        """Return a verdict on each extracted answer. No answer is a wrong answer."""
        verdicts = self._verdicts("judging:judge", [pair for pair in pairs if pair[1] is not None])
        return [verdicts.get(pair, Verdict(False, gym_score=0.0)) for pair in pairs]

    def equal_in_maths(self, pairs: Sequence[tuple[str, str]]) -> list[Verdict]:
        """Return, for each reference and answer, whether math-verify finds them equal."""
        verdicts = self._verdicts("maths:judge", pairs)
        return [verdicts[pair] for pair in pairs]

    def check(self, task: str, params: Mapping[str, Any]) -> None:
        """Raise UserError unless the task exists and accepts these params."""
        mistake = self._query("datasets:find_mistake", self._locate(task), _to_json(params))
        if mistake:
            raise UserError(mistake)

    def catalog(self) -> list[TaskInfo]:
        return self._query("datasets:catalog")

    def describe(self, task: str) -> TaskInfo:
        return self._query("datasets:describe", self._locate(task))

    def is_custom(self, task: str) -> bool:
        """Return whether the task is a user's own `ProceduralDataset`."""
        return ":" in self._locate(task)

    def code_digest(self, task: str) -> str:
        """Return a hash of the code of a user's own dataset."""
        return self._query("datasets:digest", self._locate(task))

    def levels(self, task: str, params: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return the params at each valid level of the task's curriculum, if it has one, easiest first."""
        self.check(task, params)
        return self._query("datasets:levels", self._locate(task), _to_json(params))

    def _locate(self, task: str) -> str:
        """Return a name by which the workers find the task. They do not see what is registered in this process."""
        factory: Any = sys.modules.get("reasoning_gym.factory")
        dataset, config = factory.DATASETS.get(task, (None, None)) if factory else (None, None)
        if dataset is None or dataset.__module__.startswith("reasoning_gym."):
            return task
        module: Any = sys.modules.get(dataset.__module__)
        if module and module.__spec__ is None and module.__name__ != "__main__":  # a file that the config names
            return f"{module.__file__}:{task}"
        if dataset not in self._pickled:
            import dill

            for kind in dataset.__mro__:  # dill would rebuild a class from the generic bases that it inherits
                if hasattr(kind, "__orig_bases__") and "__orig_bases__" not in vars(kind):
                    kind.__orig_bases__ = kind.__bases__
            path = Path(self._cleanup.enter_context(TemporaryDirectory(prefix="fastgrpo-")), "classes.pickle")
            try:
                path.write_bytes(dill.dumps((dataset, config, factory.CURRICULA.get(task)), recurse=True))
            except Exception as error:
                raise UserError(
                    f"Cannot hand {task} to the worker processes ({error}). Put it in a file, and give file.py:Class."
                ) from error
            self._pickled[dataset] = str(path)
        return f"{self._pickled[dataset]}:{task}"

    def _verdicts(self, function: str, calls: Calls) -> dict[tuple[Any, ...], Verdict]:
        distinct = list(dict.fromkeys(calls))  # rollouts often agree
        results = self._workers.map("judge", f"{_LIBRARY}.{function}", distinct, self.judge_seconds)
        verdicts = [Verdict(False, error=each.reason) if isinstance(each, Failure) else each for each in results]
        return dict(zip(distinct, verdicts, strict=True))

    def _query(self, function: str, *arguments: str) -> Any:
        [result] = self._workers.map("judge", f"{_LIBRARY}.{function}", [arguments], _QUERY_SECONDS)
        if isinstance(result, Failure):
            raise RunError(f"reasoning-gym failed: {result.reason}")
        return result


def _to_json(params: Mapping[str, Any]) -> str:
    return json.dumps(dict(params), default=str)  # YAML gives dates as objects
