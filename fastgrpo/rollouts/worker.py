"""`rollout()`: the one way to a sampler. Training, validation, evaluation and the line protocol all use it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from fastgrpo import backends
from fastgrpo.backends.sampler import Sampler
from fastgrpo.config import Config
from fastgrpo.core import ranks
from fastgrpo.core.limits import sharing_the_gil
from fastgrpo.core.records import Group, Prompt, Sampling, Trajectory
from fastgrpo.problems import Task
from fastgrpo.problems.episodes.environment import Environment
from fastgrpo.problems.task import environments_of
from fastgrpo.rollouts.episodes import EpisodeLoop
from fastgrpo.rollouts.prompts import Renderer
from fastgrpo.rollouts.scorer import TaskScorer


class Scorer(Protocol):
    def score(self, groups: Sequence[Group], trainer_state: Any) -> list[Group]:
        """Give every trajectory its score. `trainer_state` is None in an evaluation."""


@dataclass
class RolloutWorker:
    renderer: Renderer
    sampler: Sampler
    scorer: Scorer
    environments: Mapping[str, Environment] = field(default_factory=dict)  # of the tasks that have episodes
    scoring_seconds: float = 0.0  # spent in the scorer so far, while nothing was being sampled

    @classmethod
    def for_tasks(cls, config: Config, tasks: Mapping[str, Task], backend: "backends.Backend") -> "RolloutWorker":
        return cls(Renderer(config, backend.tokenizer), backend, TaskScorer(tasks, config), environments_of(tasks))

    def rollout(self, prompts: Sequence[Prompt], sampling: Sampling, trainer_state: Any = None) -> list[Group]:
        """Sample a group of `sampling.samples` trajectories from each prompt, and score them."""
        if not prompts:
            return []
        groups = self.play(prompts, sampling)
        started = time.perf_counter()
        groups = self.score(groups, trainer_state)
        self.scoring_seconds += time.perf_counter() - started
        return groups

    def rollout_on_all_ranks(
        self, prompts: Sequence[Prompt], sampling: Sampling, trainer_state: Any = None
    ) -> list[Group]:
        """Under torchrun, each rank rolls out its share of the prompts and gets every group back."""

        def own_share() -> list[tuple[Trajectory, ...]]:
            return [group.trajectories for group in self.rollout(ranks.share(prompts), sampling, trainer_state)]

        gathered = ranks.gather_shares(own_share)
        return [Group(prompt.problem, each, prompt.hint) for prompt, each in zip(prompts, gathered, strict=True)]

    def play(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Group]:
        """Sample each prompt's group: whole episodes if its task has an environment, and single turns if not."""
        with_environment = [prompt for prompt in prompts if prompt.problem.task in self.environments]
        without = [prompt for prompt in prompts if prompt.problem.task not in self.environments]
        loop = EpisodeLoop(self.renderer, self.sampler, self.environments)
        episodes = iter(loop.play(with_environment, sampling) if with_environment else [])
        turns = iter(self._single_turns(without, sampling) if without else [])
        return [next(episodes if prompt.problem.task in self.environments else turns) for prompt in prompts]

    def score(self, groups: Sequence[Group], trainer_state: Any) -> list[Group]:
        """Score the groups, and then release their environments' instances, which reward functions may read."""
        with sharing_the_gil():  # task.extract may be a regular expression
            groups = self.scorer.score(groups, trainer_state)
        for number, group in enumerate(groups):
            outcomes = [each.outcome for each in group.trajectories if each.outcome]
            for outcome in outcomes:
                self.environments[group.problem.task].release(outcome.instance)
            if outcomes:
                groups[number] = group.with_values("outcome", [replace(each, instance=None) for each in outcomes])
        return groups

    def _single_turns(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Group]:
        sampled = self.sampler.sample([prompt.ids for prompt in prompts], sampling)
        groups = []
        for prompt, completions in zip(prompts, sampled, strict=True):
            start = Trajectory().with_context(prompt.ids)
            opening = prompt.opening + prompt.hint
            trajectories = [start.with_turn(each, opening + self.renderer.decode(each.ids)) for each in completions]
            groups.append(Group(prompt.problem, tuple(trajectories), prompt.hint))
        return groups
