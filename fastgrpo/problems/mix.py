"""A run's tasks, drawn from in proportion to their weights. A single task is a mix of one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fastgrpo.config import Config
from fastgrpo.gym import Gym
from fastgrpo.problems.gym_task import GymTask
from fastgrpo.problems.task import Task
from fastgrpo.records import Problem


class Mix:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = {task.name: task for task in tasks}
        self._drawn = dict.fromkeys(self.tasks, 0)

    def next_problem(self) -> Problem:
        """From the task furthest behind its share, so that even a short run gets the stated proportions."""
        name = min(self.tasks, key=lambda name: (self._drawn[name] + 0.5) / self.tasks[name].config.weight)
        self._drawn[name] += 1
        return self.tasks[name].next_problem()

    def state(self) -> dict[str, Any]:
        return {
            "drawn": dict(self._drawn),
            "tasks": {name: task.state() for name, task in self.tasks.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = dict(state["drawn"])
        for name, task in self.tasks.items():
            task.restore(state["tasks"][name])


@contextmanager
def open_mix(config: Config) -> Iterator[Mix]:
    with Gym() as gym:
        yield Mix([GymTask(part, gym, config.train.seed) for part in config.task.parts])


def with_epochs_as_steps(config: Config, mix: Mix) -> Config:
    return config
