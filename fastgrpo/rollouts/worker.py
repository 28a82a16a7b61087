"""The one way to a sampler. Training, validation, evaluation and the line protocol all use it."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any, Protocol, TypeVar

from fastgrpo import backends
from fastgrpo.backends.sampler import Sampler, requests_for
from fastgrpo.config import Config
from fastgrpo.core import derive_seed, ranks
from fastgrpo.core.limits import sharing_the_gil
from fastgrpo.core.records import Group, Prompt, Request, Sampling, Trajectory
from fastgrpo.core.seeds import GENERATORS
from fastgrpo.problems import Task
from fastgrpo.problems.episodes.environment import Environment
from fastgrpo.problems.task import environments_of
from fastgrpo.rollouts.episodes import EpisodeLoop
from fastgrpo.rollouts.prompts import Renderer
from fastgrpo.rollouts.scorer import TaskScorer

Item = TypeVar("Item")
Result = TypeVar("Result")


class Scorer(Protocol):
    def score(self, groups: Sequence[Group], trainer_state: Any) -> list[Group]:
        """Give every trajectory its score. `trainer_state` is None in an evaluation."""


@dataclass(eq=False)
class Rollout:
    """A prompt's group, from its first token until it is scored."""

    prompt: Prompt
    requests: list[Request]  # the rows of a single turn. Episodes have none: they are played to their end at once
    trajectories: tuple[Trajectory, ...] = ()  # once all have ended

    @property
    def group(self) -> Group:
        return Group(self.prompt.problem, self.trajectories, self.prompt.hint)

    @property
    def has_ended(self) -> bool:
        return all(request.is_finished for request in self.requests)


@dataclass
class RolloutWorker:
    renderer: Renderer
    sampler: Sampler
    scorer: Scorer
    environments: Mapping[str, Environment] = field(default_factory=dict)  # of the tasks that have episodes
    scoring_seconds: float = 0.0  # spent in the scorer so far, while nothing was being sampled
    playing: Lock = field(default_factory=Lock)  # batches take turns with an environment, as its limits assume

    @classmethod
    def for_tasks(cls, config: Config, tasks: Mapping[str, Task], backend: "backends.Backend") -> "RolloutWorker":
        return cls(Renderer(config, backend.tokenizer), backend, TaskScorer(tasks, config), environments_of(tasks))

    def rollout(self, prompts: Sequence[Prompt], sampling: Sampling, trainer_state: Any = None) -> list[Group]:
        """Sample a group of `sampling.samples` trajectories from each prompt, and score them."""
        rollouts = self.start(prompts, sampling)
        self.advance(rollouts, rollouts, sampling, trainer_state)
        return [each.group for each in rollouts]

    def rollout_on_all_ranks(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Group]:
        """Under torchrun, the ranks share the prompts out, and each gets every group back."""

        def roll_out(share: Sequence[Prompt]) -> list[tuple[Trajectory, ...]]:
            return [group.trajectories for group in self.rollout(share, sampling)]

        gathered = self.share_out(prompts, roll_out)
        return [Group(prompt.problem, each, prompt.hint) for prompt, each in zip(prompts, gathered, strict=True)]

    def share_out(self, items: Sequence[Item], work: Callable[[Sequence[Item]], list[Result]]) -> list[Result]:
        """Return each item's result on every rank. With replicas the writer takes them all, and else each a share."""
        if self.renderer.config.rollout.servers:
            return ranks.from_writer(lambda: work(items))
        return ranks.gather_shares(lambda: work(ranks.share(items)))

    def start(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Rollout]:
        rollouts = []
        for number, prompt in enumerate(prompts):
            is_episode = prompt.problem.task in self.environments
            rollouts.append(Rollout(prompt, [] if is_episode else requests_for(prompt.ids, number, sampling)))
        return rollouts

    def advance(
        self,
        rollouts: Sequence[Rollout],
        needed: Sequence[Rollout],
        sampling: Sampling,
        trainer_state: Any,
        parts: int = 1,
    ) -> None:
        """Sample until the `needed` rollouts have ended and too few rows are left, and score all that have ended.

        With several `parts`, each is scored while the later ones are sampled.
        """
        ending = self._play(rollouts, needed, sampling, parts)
        if parts == 1:
            ended = {each for part in ending for each in part}
            sampled_at = time.perf_counter()
            self.score([each for each in rollouts if each in ended], trainer_state)
        else:
            from fastgrpo.rollouts.background import in_background  # late, as it imports torch

            times: list[float] = []
            with in_background(_timed(ending, times)) as ready:
                for part in ready:
                    self._score(part, trainer_state)
            [sampled_at] = times
        self.scoring_seconds += time.perf_counter() - sampled_at

    def play(self, rollouts: Sequence[Rollout], sampling: Sampling) -> None:
        """Sample the rollouts to their end, and leave them to be scored."""
        list(self._play(rollouts, rollouts, sampling, parts=1))

    def score(self, rollouts: Sequence[Rollout], trainer_state: Any) -> None:
        with GENERATORS:  # a game that is played meanwhile must not see a reward's draws
            self._score(rollouts, trainer_state)

    def _play(
        self, rollouts: Sequence[Rollout], needed: Sequence[Rollout], sampling: Sampling, parts: int
    ) -> Generator[list[Rollout], None, None]:
        """Yield the rollouts that end, in about so many parts."""
        size = max(1, math.ceil(len(rollouts) / parts))
        episodes = [each for each in rollouts if not each.requests]
        loop = EpisodeLoop(self.renderer, self.sampler, self.environments)
        for start in range(0, len(episodes), size):
            part = episodes[start : start + size]
            own_sampling = replace(sampling, seed=derive_seed(sampling.seed, "part", start)) if start else sampling
            with self.playing:
                groups = loop.play([each.prompt for each in part], own_sampling)
            for rollout, group in zip(part, groups, strict=True):
                rollout.trajectories = group.trajectories
            yield part
        if len(episodes) < len(rollouts):
            yield from self._decode([each for each in rollouts if each.requests], needed, sampling, size)

    def _decode(
        self, rollouts: list[Rollout], needed: Sequence[Rollout], sampling: Sampling, size: int
    ) -> Iterator[list[Rollout]]:
        """Keep the sampler full of single turns, and yield them whenever `size` have ended, and at the end."""
        with self.sampler.stream(sampling) as stream:
            stream.slots = min(stream.slots, size * sampling.samples)  # so that the first parts end first
            for rollout in rollouts:
                stream.submit(rollout.requests)
            # A pause costs the unfinished rows their cache, so it waits until they no longer fill a pass.
            while stream.is_full or not all(each.has_ended for each in needed):
                stream.poll()
                if size < len(rollouts) and sum(each.has_ended for each in rollouts) >= size:
                    yield self._take_ended(rollouts)
        yield self._take_ended(rollouts)

    def _take_ended(self, rollouts: list[Rollout]) -> list[Rollout]:
        """Remove the single turns that have ended from the list, and return them with their trajectories."""
        ended = [each for each in rollouts if each.has_ended]
        rollouts[:] = [each for each in rollouts if not each.has_ended]
        for rollout in ended:
            prompt = rollout.prompt
            start = Trajectory().with_context(prompt.ids)
            for request in rollout.requests:
                text = prompt.opening + prompt.hint + self.renderer.decode(request.written.ids)
                rollout.trajectories += (start.with_turn(request.written, text),)
        return ended

    def _score(self, rollouts: Sequence[Rollout], trainer_state: Any) -> None:
        """Score the rollouts, and then release their environments' instances, which reward functions may read."""
        if not rollouts:
            return
        with sharing_the_gil():  # task.extract may be a regular expression
            groups = self.scorer.score([each.group for each in rollouts], trainer_state)
        for rollout, group in zip(rollouts, groups, strict=True):
            outcomes = [each.outcome for each in group.trajectories if each.outcome]
            for outcome in outcomes:
                self.environments[group.problem.task].release(outcome.instance)
            if outcomes:
                group = group.with_values("outcome", [replace(each, instance=None) for each in outcomes])
            rollout.trajectories = group.trajectories


def _timed(parts: Generator[list[Rollout], None, None], times: list[float]) -> Generator[list[Rollout], None, None]:
    """Pass the parts on, and note in `times` when the last was done."""
    with closing(parts):
        yield from parts
    times.append(time.perf_counter())
