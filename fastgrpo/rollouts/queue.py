"""The groups that training has drawn and not yet used: scored ones, and those whose rows are unfinished.

Steps take the groups in the order of their drawing, however long their rows are. So a long answer is never lost or
put off, and the queue bounds staleness by drawing only a few batches ahead.
"""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Protocol

from pydantic import TypeAdapter

from fastgrpo.config import Config, algorithms
from fastgrpo.core import derive_seed, ranks
from fastgrpo.core.pictures import relinked
from fastgrpo.core.records import Group, Metrics, Problem, Prompt, Request, Sampling, Trajectory
from fastgrpo.rollouts.worker import Rollout, RolloutWorker

_MAX_SKIPPED_IN_A_ROW = 200


class ProblemSource(Protocol):
    def next_problem(self) -> Problem: ...

    def observe(self, groups: Sequence[Group]) -> dict[str, Metrics]:
        """Learn how a batch went, as a curriculum does, and return each task's own metrics."""

    def state(self) -> dict[str, Any]:
        """Return the place in the problems, as JSON."""

    def restore(self, state: dict[str, Any]) -> None: ...


@dataclass
class Draw:
    """One step's scored groups."""

    groups: list[Group]  # those to learn from
    metrics: Metrics  # the seconds that they took, and the prompts that were too long
    dropped: list[Group] = field(default_factory=list)  # sampled, and then replaced by an option
    drawn: list[Group] = field(init=False)  # one for each problem that was drawn, in order, as a curriculum needs

    def __post_init__(self) -> None:
        self.drawn = list(self.groups)

    def add_cost(self, other: "Draw") -> None:
        _add(self.metrics, other.metrics)


@dataclass
class Entry:
    rollout: Rollout
    place: dict[str, Any]  # in the problems, before this one was drawn
    metrics: Metrics  # its share of what sampling has cost


class RolloutQueue:
    def __init__(self, config: Config, problems: ProblemSource, worker: RolloutWorker) -> None:
        self.config = config
        self.problems = problems
        self.worker = worker
        self._entries: deque[Entry] = deque()

    def take(self, count: int, step: int, call: int, trainer_state: Any) -> Draw:
        """Return the next `count` groups, scored. `call` tells one step's takings apart."""
        if sum(bool(entry.rollout.trajectories) for entry in islice(self._entries, count)) < count:
            sampling = self._sampling(step, call)
            self._entries += self._draw(count + self._groups_ahead(step) - len(self._entries), sampling)
            # Without `max_lag`, no row is left unfinished.
            needed = count if sampling.carries else len(self._entries)
            self._advance(list(self._entries), needed, sampling, trainer_state)
        return as_draw([self._entries.popleft() for _ in range(count)])

    def sample(self, prompts: Iterable[Prompt], step: int, call: str, trainer_state: Any) -> Draw:
        """Sample and score a group for each prompt, apart from the queue."""
        sampling = self._sampling(step, call)
        entries = [Entry(rollout, {}, _no_cost()) for rollout in self.worker.start(list(prompts), sampling)]
        self._advance(entries, len(entries), sampling, trainer_state)
        return as_draw(entries)

    def state(self) -> dict[str, Any] | None:
        """Return the entries. Their problems are left out: those may hold any object, and can be drawn again."""
        groups = []
        for entry in self._entries:
            rollout = entry.rollout
            requests = [] if rollout.trajectories else list(map(_saved, rollout.requests))
            own = {"place": entry.place, "metrics": dict(entry.metrics)}
            groups.append(own | {"requests": requests, "trajectories": rollout.trajectories})
        return {"groups": groups} if groups else None

    def restore(self, state: dict[str, Any] | None) -> None:
        current_place = self.problems.state()
        for saved in (state or {}).get("groups", ()):
            self.problems.restore(saved["place"])
            prompt, _ = self._next_prompt()
            requests = TypeAdapter(list[Request]).validate_python(saved["requests"])
            trajectories = TypeAdapter(tuple[Trajectory, ...]).validate_python(saved["trajectories"])
            pictures = prompt.problem.shown_pictures
            trajectories = tuple(replace(each, ids=relinked(each.ids, pictures)) for each in trajectories)
            rollout = Rollout(prompt, [replace(each, prompt=prompt.ids) for each in requests], trajectories)
            self._entries.append(Entry(rollout, saved["place"], saved["metrics"]))
        self.problems.restore(current_place)

    def _groups_ahead(self, step: int) -> int:
        """Return how many groups to draw for later batches, of which there are none after the run's last step."""
        updates = algorithms.resolve(self.config.train).updates_per_batch
        later_batches = math.ceil(self.config.train.steps / updates) - math.ceil(step / updates)
        return min(self.config.rollout.batches_ahead, max(later_batches, 0)) * self.config.rollout.prompts_drawn

    def _sampling(self, step: int, call: int | str) -> Sampling:
        settings = self.config.rollout
        # A seed for each call leaves no sampler state to save, and none for an evaluation to disturb.
        seed = derive_seed(self.config.train.seed, step, call)
        return replace(
            self.worker.renderer.sampling(settings.num_generations, settings.temperature, seed),
            version=step - 1,
            carries=settings.max_lag > 0,
            is_corrected=self.config.train.sampler_correction is not False,
            engine_slots=settings.engine_slots(ranks.count()),
        )

    def _draw(self, count: int, sampling: Sampling) -> Iterator[Entry]:
        """Draw problems. Every rank draws them all and sees all their scores, which keeps curricula in step."""
        places, prompts, costs = [], [], []
        for _ in range(count):
            places.append(self.problems.state())
            prompt, skipped = self._next_prompt()
            prompts.append(prompt)
            costs.append(_no_cost() | {"skipped_prompts": skipped})
        return map(Entry, self.worker.start(prompts, sampling), places, costs)

    def _next_prompt(self) -> tuple[Prompt, int]:
        """Return the next prompt that fits the context, and how many before it did not."""
        renderer = self.worker.renderer
        too_long = []
        while not renderer.fits(prompt := renderer.render(self.problems.next_problem())):
            too_long.append(prompt)
            if len(too_long) == _MAX_SKIPPED_IN_A_ROW:
                raise renderer.too_long(too_long)
        return prompt, len(too_long)

    def _advance(self, entries: Sequence[Entry], needed: int, sampling: Sampling, trainer_state: Any) -> None:
        """Sample until the first `needed` entries are scored."""
        unscored = [entry for entry in entries if not entry.rollout.trajectories]
        first = {entry.rollout for entry in entries[:needed]}
        if ranks.index():  # for episodes: single turns have their seeds already
            sampling = replace(sampling, seed=derive_seed(sampling.seed, ranks.index()))

        def advance(share: Sequence[Entry]) -> list[tuple[list[Request], tuple[Trajectory, ...]]]:
            own = [entry.rollout for entry in share]
            own_needed = [rollout for rollout in own if rollout in first]
            self.worker.advance(own, own_needed, sampling, trainer_state, self.config.rollout.overlap)
            return [(rollout.requests, rollout.trajectories) for rollout in own]

        started = time.perf_counter()
        self.worker.scoring_seconds = 0.0
        for entry, progress in zip(unscored, self.worker.share_out(unscored, advance), strict=True):
            entry.rollout.requests, entry.rollout.trajectories = progress
        rollout_seconds = time.perf_counter() - started - self.worker.scoring_seconds

        scored = [entry for entry in unscored if entry.rollout.trajectories]
        for entry in scored:  # the steps that will use these groups share the time
            entry.metrics["rollout_seconds"] += rollout_seconds / len(scored)
            entry.metrics["scoring_seconds"] += self.worker.scoring_seconds / len(scored)


def _no_cost() -> Metrics:
    return {"rollout_seconds": 0.0, "scoring_seconds": 0.0, "skipped_prompts": 0}


def _saved(request: Request) -> dict[str, Any]:
    """Copy the request, which will go on growing, without its prompt."""
    return {name: copy(value) for name, value in vars(request).items()} | {"prompt": ()}


def as_draw(entries: Sequence[Entry]) -> Draw:
    metrics = _no_cost()
    for entry in entries:
        _add(metrics, entry.metrics)
    return Draw([entry.rollout.group for entry in entries], metrics)


def _add(total: Metrics, more: Metrics) -> None:
    for name, value in more.items():
        total[name] = total.get(name, 0) + value
