"""`rollout()`: the one way to a sampler. Training, validation, evaluation and the line protocol all use it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Protocol

from fastgrpo.config import Config
from fastgrpo.core import ranks
from fastgrpo.core.limits import sharing_the_gil
from fastgrpo.core.records import Group, Prompt, Sampling, Trajectory
from fastgrpo.core.seeds import derive_seed
from fastgrpo.problems.episodes.environment import Environment
from fastgrpo.problems.task import Task, environments_of
from fastgrpo.rollouts.background import in_background
from fastgrpo.rollouts.episodes import EpisodeLoop, Sampler
from fastgrpo.rollouts.prompts import Renderer
from fastgrpo.rollouts.scorer import TaskScorer

if TYPE_CHECKING:
    from fastgrpo.backends.base import Backend


class Scorer(Protocol):
    def score(self, groups: Sequence[Group], trainer_state: Any) -> list[Group]:
        """Give every trajectory its score. `trainer_state` is None in an evaluation."""


@dataclass
class RolloutWorker:
    renderer: Renderer
    sampler: Sampler
    scorer: Scorer
    environments: Mapping[str, Environment] = field(default_factory=dict)
    """Of the tasks that have episodes."""
    scoring_seconds: float = 0.0
    """Spent in the scorer so far, while nothing was being sampled."""

    @classmethod
    def for_tasks(cls, config: Config, tasks: Mapping[str, Task], backend: "Backend") -> "RolloutWorker":
        return cls(Renderer(config, backend.tokenizer), backend, TaskScorer(tasks, config), environments_of(tasks))

    def rollout(
        self, prompts: Sequence[Prompt], sampling: Sampling, trainer_state: Any = None, parts: int = 1
    ) -> list[Group]:
        """Play `sampling.samples` episodes from each prompt, and score them. Several `parts` overlap the two."""
        if not prompts:
            return []
        if (parts := min(parts, len(prompts))) > 1:
            return self._rollout_in_parts(prompts, sampling, trainer_state, parts)
        groups = self._play(prompts, sampling)
        started = time.perf_counter()
        groups = self._score(groups, trainer_state)
        self.scoring_seconds += time.perf_counter() - started
        return groups

    def rollout_on_all_ranks(
        self, prompts: Sequence[Prompt], sampling: Sampling, trainer_state: Any = None, parts: int = 1
    ) -> list[Group]:
        """Under torchrun, each rank rolls out its share of the prompts and gets every group back."""
        own = partial(self.rollout, ranks.share(prompts), sampling, trainer_state, parts)
        gathered = ranks.gather_shares(lambda: [group.trajectories for group in own()])
        return [Group(prompt.problem, each, prompt.hint) for prompt, each in zip(prompts, gathered, strict=True)]

    def _rollout_in_parts(
        self, prompts: Sequence[Prompt], sampling: Sampling, trainer_state: Any, parts: int
    ) -> list[Group]:
        """Sample on a second thread. Rewards stay on this one, where signals and their own time limits reach them."""
        sampled_at: list[float] = []

        def play(start: int, end: int) -> list[Group]:
            groups = self._play(prompts[start:end], replace(sampling, seed=derive_seed(sampling.seed, start)))
            sampled_at.append(time.perf_counter())
            return groups

        cuts = pairwise(len(prompts) * number // parts for number in range(parts + 1))
        with in_background([partial(play, *cut) for cut in cuts]) as played:
            groups = [group for part in played for group in self._score(part.result(), trainer_state)]
        self.scoring_seconds += time.perf_counter() - sampled_at[-1]
        return groups

    def _play(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Group]:
        """Each prompt's group, without its scores."""
        longer = [prompt for prompt in prompts if prompt.problem.task in self.environments]
        single = [prompt for prompt in prompts if prompt.problem.task not in self.environments]
        loop = EpisodeLoop(self.renderer, self.sampler, self.environments)
        episodes = iter(loop.play(longer, sampling) if longer else [])
        turns = iter(self._single_turns(single, sampling) if single else [])
        return [next(episodes if prompt.problem.task in self.environments else turns) for prompt in prompts]

    def _single_turns(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Group]:
        groups = []
        for prompt, turns in zip(prompts, self.sampler.sample([each.ids for each in prompts], sampling), strict=True):
            start, opening = Trajectory().with_context(prompt.ids), prompt.opening + prompt.hint
            trajectories = tuple(start.with_turn(turn, opening + self.renderer.decode(turn.ids)) for turn in turns)
            groups.append(Group(prompt.problem, trajectories, prompt.hint))
        return groups

    def _score(self, groups: Sequence[Group], trainer_state: Any) -> list[Group]:
        """Score the groups, and then give their environments' instances back."""
        with sharing_the_gil():  # task.extract may be a regular expression
            groups = self.scorer.score(groups, trainer_state)
        for number, group in enumerate(groups):
            if outcomes := [each.outcome for each in group.trajectories if each.outcome]:
                for outcome in outcomes:
                    self.environments[group.problem.task].release(outcome.instance)
                groups[number] = group.with_values("outcome", [replace(each, instance=None) for each in outcomes])
        return groups
