"""What the trainer and the evaluation need from any source of problems."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, Literal

from fastgrpo.config import TaskConfig
from fastgrpo.core.records import Group, Problem
from fastgrpo.gym import Verdict
from fastgrpo.problems.episodes.environment import Environment
from fastgrpo.rewards.functions import RewardFunctions
from fastgrpo.rewards.reading import load_extractor

HeldOut = Literal["eval", "validation"]
Split = Literal["train", HeldOut]


class Task(ABC):
    def __init__(self, config: TaskConfig, run_seed: int) -> None:
        self.config = config
        self.run_seed = run_seed
        self.name = config.title
        self.epoch_size = config.size  # the problems in one pass; None if they never run out
        modules: dict[str, ModuleType] = {}
        self.rewards = RewardFunctions(config, modules)
        self.environment = Environment(config, modules) if config.has_episodes else None
        self.extract = load_extractor(config.extract) if config.extract else None  # None leaves it to the style
        self.reads_prose = False  # whether `judge` also looks for the answer inside a longer text

    @property
    def has_verdicts(self) -> bool:
        """Whether `judge` can tell a right answer from a wrong one."""
        return self.judge([], []) is not None

    @abstractmethod
    def next_problem(self) -> Problem:
        """Return the next problem to train on. There is always one, and its question is never held out."""

    @abstractmethod
    def held_out(self, split: HeldOut, size: int) -> list[Problem]:
        """Return up to `size` distinct problems, the same on every call. The two splits share no question."""

    @abstractmethod
    def holds_out(self, problem: Problem) -> bool:
        """Return whether a problem from elsewhere is one of those that are never trained on."""

    def judge(self, problems: Sequence[Problem], answers: Sequence[str | None]) -> list[Verdict] | None:
        """Return a verdict on each extracted answer, or None if the task has no right answers."""
        return None

    def digest(self) -> str:
        """Return a fingerprint of whatever decides the problems and their answers, beyond the config."""
        return ""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return the position in the stream of training problems, as JSON."""

    @abstractmethod
    def restore(self, state: dict[str, Any]) -> None:
        """Go on from what `state` returned."""

    def with_tools(self, problem: Problem) -> Problem:
        return self.environment.with_tools(problem) if self.environment else problem

    def example(self) -> Problem:
        """Peek at the next training problem without consuming it."""
        state = self.state()
        problem = self.next_problem()
        self.restore(state)
        return problem

    def observe(self, groups: Sequence[Group]) -> dict[str, float]:
        """Learn how a step's groups of this task went, and return any metrics of the task's own."""
        return self.rewards.take_metrics()


def environments_of(tasks: Mapping[str, Task]) -> dict[str, Environment]:
    return {name: task.environment for name, task in tasks.items() if task.environment}
