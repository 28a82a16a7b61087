"""Calls a task's own reward functions as TRL calls them, and checks what they return."""

import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import redirect_stdout, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from statistics import fmean
from types import ModuleType, SimpleNamespace
from typing import Any

from fastgrpo.config import TaskConfig, objects
from fastgrpo.core import RunError, UserError, suggest
from fastgrpo.core.pictures import MARK, SLOT, opened
from fastgrpo.core.records import Group, Message, Problem, Score, Trajectory, trajectories_of
from fastgrpo.rewards.loading import blaming, load_function, on_event_loop

BUILT_IN = ("accuracy", "format")
# A run stops once it has had both so many batches and so many completions in a row without a reward.
_SILENT_BATCHES, _SILENT_COMPLETIONS = 5, 128

Reads = dict[str, set[str]]  # for each function, the columns whose values it read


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
        self._silent: list[int] = []  # the sizes of the latest training batches, as far back as they had no reward
        modules = {} if modules is None else modules  # functions of one file share its state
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
        padded = list(texts) + [texts[0]] * (-len(texts) % group_size)  # a function may count on whole groups
        group = Group(problem, tuple(map(made_up, padded)))
        with suppress(RunError), redirect_stdout(sys.stderr):
            return [rating.values[name] for rating in self.rate([group], None, only=name)][: len(texts)]
        return None

    def rate(self, groups: Sequence[Group], state: Any, reads: Reads | None = None, only: str = "") -> list[Rating]:
        """Call every function, or `only` one. An evaluation has no trainer's `state`, and rates as at the last step."""
        ratings = [Rating() for group in groups for _ in group.trajectories]
        if not ratings:
            return ratings
        metrics = defaultdict(list) if state is None else self._metrics

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != len(ratings):
                raise ValueError(f"log_extra got {len(values)} values for {len(ratings)} completions")
            for rating, value in zip(ratings, values, strict=True):
                rating.extra[str(column)] = _loggable(value)

        hooks = {
            "trainer_state": self._final_state if state is None else state,
            "log_extra": log_extra,
            "log_metric": lambda name, value: metrics[name].append(float(value)),
        }
        started = {}  # async functions run side by side while the others are called
        for name in [only] if only else self._functions:
            started[name] = self._call(name, self._arguments(groups, reads[name] if reads else None) | hooks)
        for name, outcome in started.items():
            for rating, value in zip(ratings, _values(name, outcome, len(ratings)), strict=True):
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

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        """Call a function with the arguments that it takes. Return its result, or a future if it is async."""
        function = self._functions[name]
        # A torch module takes anything, and passes it on to its `forward`.
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        for each in parameters:
            is_named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if is_named and each.default is each.empty and each.name not in arguments:
                raise RunError(
                    f"The reward '{name}' takes '{each.name}', which is not a column or an argument that "
                    f"rewards get. {suggest(each.name, arguments)}"
                )
        if all(each.kind is not each.VAR_KEYWORD for each in parameters):
            arguments = {each.name: arguments[each.name] for each in parameters if each.name in arguments}
        with blaming(f"The reward '{name}'", _hint):
            result = function(**arguments)
        return on_event_loop(result) if inspect.isawaitable(result) else result

    def _arguments(self, groups: Sequence[Group], read: set[str] | None) -> dict[str, Any]:
        """Return TRL's arguments, with an entry per completion in each. A column that is read adds itself to `read`."""
        group_ids = [at for at, group in enumerate(groups) for _ in group.trajectories]
        problems = [groups[at].problem for at in group_ids]
        trajectories = trajectories_of(groups)
        prompts: list[Any] = [MARK.sub(SLOT, problem.question) for problem in problems]
        completions: list[Any] = [each.text for each in trajectories]
        if trajectories[0].outcome:
            prompts = [deepcopy(list(map(_with_slots, each.prompt))) for each in trajectories]
            no_turn = [{"role": "assistant", "content": ""}]
            completions = [deepcopy(list(each.messages or no_turn)) for each in trajectories]
        elif self._conversational or problems[0].messages:
            prompts = [list(map(_with_slots, problem.chat)) for problem in problems]
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        columns = {}
        for name in problems[0].columns.keys() - {"prompt", "completion"}:
            cells = [opened(group.problem.columns[name]) for group in groups]
            columns[name] = [cells[at] for at in group_ids]
        columns.setdefault("reference", [problem.answer for problem in problems])
        if read is not None:
            columns = {name: _RecordedColumn(cells, name, read) for name, cells in columns.items()}
        instances = [each.outcome and each.outcome.instance for each in trajectories]
        if any(instance is not None for instance in instances):
            columns["environments"] = instances
        columns.setdefault("group_ids", group_ids)
        ids = [list(each.completion_ids) for each in trajectories]
        return {**columns, "prompts": prompts, "completions": completions, "completion_ids": ids}


def _with_slots(message: Message) -> Message:
    return message | {"content": MARK.sub(SLOT, message["content"])}


def made_up(text: str) -> Trajectory:
    """Return a completion to try the functions on, with a token for each byte."""
    ids = tuple(text.encode())
    return Trajectory(ids, (True,) * len(ids), text=text)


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


def _hint(error: BaseException) -> str:
    wants_messages = isinstance(error, TypeError) and "string indices" in str(error)
    return " If it reads chat messages, set task.conversational=true." if wants_messages else ""


def _values(name: str, outcome: Any, count: int) -> list[float | None]:
    """Wait for a function's result, and check that it has a number or None for each of `count` completions."""
    with blaming(f"The reward '{name}'", _hint):
        result = outcome.result() if isinstance(outcome, Future) else outcome
        result = list(result) if isinstance(result, Iterator) else result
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
