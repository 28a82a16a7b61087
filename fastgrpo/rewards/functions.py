"""Calls a task's own reward functions as TRL calls them, and checks what they return."""

import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, redirect_stdout, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from statistics import fmean
from types import ModuleType, SimpleNamespace
from typing import Any

from fastgrpo.config import TaskConfig, objects
from fastgrpo.core.errors import RunError, UserError, suggest
from fastgrpo.core.records import Group, Message, Problem, Score, Trajectory
from fastgrpo.rewards.loading import blaming, load_function, on_event_loop

BUILT_IN = ("accuracy", "format")
# A run stops once it has had both so many batches and so many completions in a row without a reward.
_SILENT_BATCHES, _SILENT_COMPLETIONS = 5, 128

Reads = dict[str, set[str]]
"""For each function, the columns whose values it read."""


@dataclass(frozen=True)
class Rating:
    """Each function's value for one completion, and what they logged about it."""

    values: dict[str, float | None] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)


class RewardFunctions:
    def __init__(self, task: TaskConfig, modules: dict[str, ModuleType] | None = None) -> None:
        self.weights: dict[str, float] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        self._conversational = task.conversational
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._final_state = _trainer_state(1, 1)
        self._accuracy_weight = task.accuracy_weight
        self._has_rewarded = False
        self._silent: list[int] = []
        """The sizes of the latest training batches, as far back as they had no reward."""
        modules = {} if modules is None else modules
        for reward in task.rewards:
            name = stem = reward.name or objects.plain_name(reward.function).rpartition(":")[2]
            count = 1
            while name in (*BUILT_IN, *self._functions):
                count += 1
                name = f"{stem}_{count}"
            self._functions[name] = load_function(reward.function, "rewards", modules, reward.args)
            self.weights[name] = reward.weight

    def dry_run(self, problem: Problem, trajectory: Trajectory, count: int, steps: int) -> Reads:
        """Rate a group of one made-up completion, so that a broken function shows before the model loads."""
        self._final_state = _trainer_state(steps, steps)
        reads: Reads = {name: set() for name in self._functions}
        try:
            with redirect_stdout(sys.stderr):
                self.rate([Group(problem, (trajectory,) * count)], _trainer_state(0, steps), reads)
        except RunError as error:
            raise UserError(f"{error} It was tried on the completion {trajectory.text!r:.80}.") from error.__cause__
        self._metrics.clear()
        return reads

    def try_one(self, name: str, problem: Problem, texts: Sequence[str], group_size: int) -> list[float | None] | None:
        """Return one function's values for made-up completions, or None if it fails on them."""
        function = self._functions[name]
        padded = list(texts) + [texts[0]] * (-len(texts) % group_size)  # a function may count on whole groups
        arguments = self._arguments([Group(problem, tuple(map(made_up, padded)))])
        hooks = self._hooks([Rating() for _ in padded], None)
        with suppress(RunError), redirect_stdout(sys.stderr):
            return _collect_values(name, _call(name, function, arguments | hooks), len(padded))[: len(texts)]
        return None

    def rate(self, groups: Sequence[Group], trainer_state: Any, reads: Reads | None = None) -> list[Rating]:
        """Call every function on the batch. An evaluation has no `trainer_state`, and rates as at the last step."""
        ratings = [Rating() for group in groups for _ in group.trajectories]
        if not (ratings and self._functions):
            return ratings
        hooks = self._hooks(ratings, trainer_state)
        # Async functions run side by side while the others are called.
        started = {}
        for name, function in self._functions.items():
            arguments = self._arguments(groups, reads[name] if reads else None)
            started[name] = _call(name, function, arguments | hooks)
        for name, outcome in started.items():
            for rating, value in zip(ratings, _collect_values(name, outcome, len(ratings)), strict=True):
                rating.values[name] = value
        return ratings

    def require_values(self, scores: Sequence[Score], trainer_state: Any) -> None:
        """Stop a run that has only these functions to learn from, if they keep returning None, or did to its end."""
        names = [name for name, weight in self.weights.items() if weight]
        if not (names and scores) or trainer_state is None:
            return
        weights = {"accuracy": self._accuracy_weight, "format": 0, **self.weights}
        for score in scores:
            if any(value is not None and weights.get(name, 1) for name, value in score.rewards.items()):
                self._has_rewarded = True
                self._silent = []
                return
        self._silent.append(len(scores))
        is_long = len(self._silent) >= _SILENT_BATCHES and sum(self._silent) >= _SILENT_COMPLETIONS
        is_last_step = trainer_state.global_step + 1 >= trainer_state.max_steps
        if is_long or (is_last_step and not self._has_rewarded):
            raise RunError(
                f"The reward {' and '.join(map(repr, names))} returned None for all of the last {sum(self._silent)} "
                "completions, so there is nothing to learn from. Mend it, and run the same command."
            )

    def take_metrics(self) -> dict[str, float]:
        """Return the mean of each value given to `log_metric` since the last call."""
        means = {f"extra/{name}": fmean(values) for name, values in self._metrics.items()}
        self._metrics.clear()
        return means

    def _hooks(self, ratings: Sequence[Rating], trainer_state: Any) -> dict[str, Any]:
        """Return the arguments by which a function sees the trainer's state, and logs values of its own."""
        metrics = defaultdict(list) if trainer_state is None else self._metrics

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != len(ratings):
                raise ValueError(f"log_extra got {len(values)} values for {len(ratings)} completions")
            for rating, value in zip(ratings, values, strict=True):
                rating.extra[str(column)] = _loggable(value)

        return {
            "trainer_state": self._final_state if trainer_state is None else trainer_state,
            "log_extra": log_extra,
            "log_metric": lambda name, value: metrics[name].append(float(value)),
        }

    def _arguments(self, groups: Sequence[Group], read: set[str] | None = None) -> dict[str, Any]:
        """Return TRL's arguments, with an entry per completion in each. A column that is read adds itself to `read`."""
        group_ids = [at for at, group in enumerate(groups) for _ in group.trajectories]
        problems = [groups[at].problem for at in group_ids]
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        prompts: list[Any] = [problem.question for problem in problems]
        completions: list[Any] = [each.text for each in trajectories]
        if trajectories[0].outcome:
            prompts = [deepcopy(list(each.prompt)) for each in trajectories]
            completions = [deepcopy(list(each.messages)) or [_reply("")] for each in trajectories]
        elif self._conversational or problems[0].messages:
            prompts = [list(map(dict, problem.chat)) for problem in problems]
            completions = [[_reply(text)] for text in completions]
        columns = {}
        for name in problems[0].columns.keys() - {"prompt", "completion"}:
            columns[name] = [problem.columns[name] for problem in problems]
        columns.setdefault("reference", [problem.answer for problem in problems])
        if read is not None:
            columns = {name: _RecordedColumn(cells, name, read) for name, cells in columns.items()}
        instances = [each.outcome and each.outcome.instance for each in trajectories]
        if any(instance is not None for instance in instances):
            columns["environments"] = instances
        columns.setdefault("group_ids", group_ids)
        ids = [list(each.completion_ids) for each in trajectories]
        return {**columns, "prompts": prompts, "completions": completions, "completion_ids": ids}


def made_up(text: str) -> Trajectory:
    """Return a completion to try the functions on, with a token for each byte."""
    ids = tuple(text.encode())
    return Trajectory(ids, (True,) * len(ids), text=text)


def _reply(text: str) -> Message:
    return {"role": "assistant", "content": text}


class _RecordedColumn(list[Any]):
    """A column that adds its name to `read` when its values are read."""

    def __init__(self, cells: list[Any], name: str, read: set[str]) -> None:
        super().__init__(cells)
        self._name, self._read = name, read

    def __iter__(self) -> Iterator[Any]:
        self._read.add(self._name)
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self._read.add(self._name)
        return super().__getitem__(index)


def _call(name: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Return the function's result, or a future for it if the function is async."""
    accepted = _accepted_arguments(name, function, arguments)
    with _blaming(name):
        result = function(**accepted)
    return on_event_loop(result) if inspect.isawaitable(result) else result


def _collect_values(name: str, outcome: Any, count: int) -> list[float | None]:
    with _blaming(name):
        result = outcome.result() if isinstance(outcome, Future) else outcome
        result = list(result) if isinstance(result, Iterator) else result
    return _check_values(name, result, count)


def _accepted_arguments(name: str, function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments to pass: all of them if the function takes **kwargs, and otherwise those that it names."""
    # A torch module takes anything, and passes it on to its `forward`.
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    for each in parameters:
        is_named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if is_named and each.default is each.empty and each.name not in arguments:
            raise RunError(
                f"The reward '{name}' takes '{each.name}', which is not a column or an argument that "
                f"rewards get. {suggest(each.name, arguments)}"
            )
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return dict(arguments)
    return {each.name: arguments[each.name] for each in parameters if each.name in arguments}


def _blaming(name: str) -> AbstractContextManager[None]:
    return blaming(f"The reward '{name}'", _hint)


def _hint(error: BaseException) -> str:
    wants_messages = isinstance(error, TypeError) and "string indices" in str(error)
    return " If it reads chat messages, set task.conversational=true." if wants_messages else ""


def _check_values(name: str, result: Any, count: int) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple):
        raise RunError(f"The reward '{name}' returned {values!r:.60}, not a list with a value per completion.")
    if len(values) != count:
        raise RunError(f"The reward '{name}' returned {len(values)} values for {count} completions.")
    for value in values:
        if value is not None and not _is_finite(value):
            raise RunError(
                f"The reward '{name}' returned {value!r:.60} for a completion. "
                "Return a finite number, or None where the reward does not apply."
            )
    return [None if value is None else float(value) for value in values]


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def _loggable(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    return float(value) if _is_finite(value) else str(value)


def _trainer_state(step: int, steps: int) -> SimpleNamespace:
    """Return a stand-in for transformers' TrainerState, which may not be imported before Unsloth."""
    return SimpleNamespace(
        global_step=step, max_steps=steps, epoch=step / steps, num_train_epochs=1, num_input_tokens_seen=0,
        log_history=[], is_world_process_zero=True, is_local_process_zero=True,
    )  # fmt: skip
