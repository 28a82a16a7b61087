"""A run's tasks, drawn from in proportion to their weights. A single task is a mix of one."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from fastgrpo.config import Config, TaskConfig, algorithms
from fastgrpo.core import UserError, derive_seed
from fastgrpo.core.records import Group, Problem
from fastgrpo.gym import Gym
from fastgrpo.problems import preflight
from fastgrpo.problems.gym_task import GymTask
from fastgrpo.problems.seeded_task import SeededTask
from fastgrpo.problems.table_task import TableTask
from fastgrpo.problems.tables.folders import split_named
from fastgrpo.problems.tables.rows import Rows
from fastgrpo.problems.tables.sources import read_table, read_test_table
from fastgrpo.problems.task import Task, environments_of

log = logging.getLogger(__name__)

_LONGEST_WAIT = 8  # passes; the model changes, so every problem is tried again in the end


class Mix:
    """Draws problems from several tasks.

    With `skip_no_signal`, a problem without signal sits out a pass, and twice as many each time it has none.
    """

    def __init__(self, tasks: Sequence[Task], *, skip_no_signal: bool = False, has_hints: bool = False) -> None:
        self.tasks = {task.name: task for task in tasks}
        self.hint_shares: dict[str, float] = {}  # the share of a solution that hints give, kept for checkpoints
        self._skip_no_signal = skip_no_signal
        self._has_hints = has_hints
        self._drawn = dict.fromkeys(self.tasks, 0)
        self._waits: dict[str, tuple[int, int]] = {}  # by problem: its latest wait, and the passes that are left of it

    def next_problem(self) -> Problem:
        """Draw from the task furthest behind its share, so that even a short run gets the stated proportions."""
        name = min(self.tasks, key=lambda name: (self._drawn[name] + 0.5) / self.tasks[name].config.weight)
        self._drawn[name] += 1
        while True:
            problem = self.tasks[name].next_problem()
            passes, left = self._waits.get(_key(problem), (0, 0)) if self._skip_no_signal else (0, 0)
            if not left:
                return problem
            self._waits[_key(problem)] = (passes, left - 1)

    def observe(self, groups: Sequence[Group]) -> dict[str, dict[str, float]]:
        """Tell each task how its groups went, and return each task's own metrics."""
        for group in groups:
            if self._skip_no_signal and _backs_off(self.tasks[group.problem.task]):
                self._set_wait(group)
        metrics = {}
        for name, task in self.tasks.items():
            metrics[name] = task.observe([group for group in groups if group.problem.task == name])
        return metrics

    def _set_wait(self, group: Group) -> None:
        key = _key(group.problem)
        if group.has_signal or (self._has_hints and group.is_unsolved):  # hints need these in every pass
            self._waits.pop(key, None)
        elif any(trajectory.score.reward is not None for trajectory in group.trajectories):
            passes = min(2 * self._waits[key][0], _LONGEST_WAIT) if key in self._waits else 1
            self._waits[key] = (passes, passes)

    def state(self) -> dict[str, Any]:
        tasks = {name: task.state() for name, task in self.tasks.items()}
        waits = dict(self._waits)
        return {"drawn": dict(self._drawn), "tasks": tasks, "hint_shares": dict(self.hint_shares), "waits": waits}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = dict(state["drawn"])
        self.hint_shares = dict(state.get("hint_shares", {}))
        self._waits = {key: tuple(wait) for key, wait in state.get("waits", {}).items()}
        for name, task in self.tasks.items():
            task.restore(state["tasks"][name])


def _key(problem: Problem) -> str:
    return str(derive_seed(problem.task, problem.question))


@contextmanager
def open_mix(config: Config) -> Iterator[Mix]:
    """Read the data, and load and try the rewards, so that mistakes in them show before any model loads."""
    with Gym() as gym, ExitStack() as environments:
        tasks = [open_task(part, config, gym) for part in config.task.parts]
        mix = Mix(tasks, skip_no_signal=config.rollout.skip_no_signal, has_hints=config.rollout.hints)
        for environment in environments_of(mix.tasks).values():
            environments.callback(environment.close)
        has_shots = any(isinstance(task, TableTask) and task.shots for task in tasks)
        if config.prompt.shots and not has_shots:
            raise UserError("prompt.shots needs training rows with worked solutions. Set task.solution_column.")
        steps = _steps_of_epochs(config, mix) or config.train.steps or 1
        for task in tasks:
            preflight.check(task, config, steps)
        yield mix


def open_task(part: TaskConfig, config: Config, gym: Gym, *, needs_answers: bool = True) -> Task:
    if part.is_seeded:
        return SeededTask(part, config.train.seed)
    if not part.data:
        return GymTask(part, gym, config.train.seed)
    rows = Rows(read_table(part), part, needs_answers=needs_answers)
    return TableTask(part, gym, config.train.seed, rows, _test_rows(part, rows, needs_answers), config.prompt)


def _test_rows(part: TaskConfig, rows: Rows, needs_answers: bool) -> Rows | None:
    """Read the test set that the keys name, or else the data's own if it can give a figure."""
    if part.eval_data or part.eval_split:
        return Rows(read_test_table(part), part, like=rows, needs_answers=needs_answers)
    split = next((name for name in rows.table.splits if split_named(str(name)) == "test"), None)
    keys_decide = part.has_old_reader or part.split or part.held_out is not None
    if keys_decide or not split or len(rows.table.splits) == 1:
        return None
    part = part.model_copy(update={"eval_split": split})
    try:
        test = Rows(read_test_table(part), part, like=rows, needs_answers=needs_answers)
    except UserError as error:
        log.warning("The split '%s' cannot be used, so prompts are held out of the others. %s", split, error)
        return None
    covers_the_data = set(rows.questions.values()) <= set(test.questions.values())
    hides_labels = all(test.answers(row) == ("-1",) for row in test.questions)  # as public data sets do
    return None if covers_the_data or hides_labels else test


def _backs_off(task: Task) -> bool:
    # Only problems that come round again can sit out, and a curriculum needs to see its groups without signal.
    return task.epoch_size is not None and not task.config.curriculum


def with_epochs_as_steps(config: Config, mix: Mix) -> Config:
    """Return the config with `train.epochs` as steps. Keys that count passes are refused where there are none."""
    if config.rollout.skip_no_signal and not any(map(_backs_off, mix.tasks.values())):
        raise UserError("rollout.skip_no_signal needs your own data, or a task.size without a curriculum.")
    if config.train.epochs is None:
        return config
    for name, task in mix.tasks.items():
        if task.epoch_size is None:
            raise UserError(f"train.epochs needs task.size, because {name} never runs out of problems.")
    return config.updated("train", steps=_steps_of_epochs(config, mix))


def _steps_of_epochs(config: Config, mix: Mix) -> int | None:
    sizes = [task.epoch_size for task in mix.tasks.values() if task.epoch_size is not None]
    if config.train.epochs is None or len(sizes) < len(mix.tasks):
        return None
    problems = round(config.train.epochs * sum(sizes))
    batches = max(1, math.ceil(problems / config.rollout.prompts_drawn))
    return batches * algorithms.resolve(config.train).updates_per_batch
