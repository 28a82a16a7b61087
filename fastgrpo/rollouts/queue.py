"""The groups that are sampled and scored, and wait for their training step."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from pydantic import TypeAdapter

from fastgrpo.config import Config, algorithms
from fastgrpo.core import derive_seed, ranks
from fastgrpo.core.records import Group, Metrics, Problem, Prompt, Trajectory
from fastgrpo.rollouts.worker import RolloutWorker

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
    policy_version: int  # the learner's version when they were sampled
    metrics: Metrics  # the seconds that they took, and the prompts that were too long
    dropped: list[Group] = field(default_factory=list)  # sampled, and then replaced by an option
    drawn: list[Group] = field(init=False)  # one for each problem that was drawn, in order, as a curriculum needs

    def __post_init__(self) -> None:
        self.drawn = list(self.groups)

    def add_cost(self, other: "Draw") -> None:
        for name, value in other.metrics.items():
            self.metrics[name] += value


class RolloutQueue:
    """Samples for `rollout.steps_ahead` steps in one call, which keeps the sampler's batch large."""

    def __init__(self, config: Config, problems: ProblemSource, worker: RolloutWorker) -> None:
        self.config = config
        self.problems = problems
        self.worker = worker
        self._waiting: deque[Draw] = deque()
        self._place: dict[str, Any] = {}  # in the problems, before the waiting ones were drawn
        self._used = 0  # groups of the same call that have left the queue
        self._skipped_prompts = 0

    def pop(self, step: int, trainer_state: Any) -> Draw:
        if not self._waiting:
            self._fill(step, trainer_state)
        draw = self._waiting.popleft()
        self._used += len(draw.groups)
        return draw

    def next_prompts(self, count: int) -> Iterator[Prompt]:
        """Draw problems and render them, skipping those that do not fit the context."""
        renderer = self.worker.renderer
        for _ in range(count):
            too_long = []
            while not renderer.fits(prompt := renderer.render(self.problems.next_problem())):
                too_long.append(prompt)
                if len(too_long) == _MAX_SKIPPED_IN_A_ROW:
                    raise renderer.too_long(too_long)
            self._skipped_prompts += len(too_long)
            yield prompt

    def sample(self, prompts: Iterable[Prompt], step: int, call: int | str, trainer_state: Any) -> Draw:
        """Sample and score a group for each prompt. `call` tells the sampling calls of one step apart."""
        # A seed for each call leaves no sampler state to save, and none for an evaluation to disturb.
        seed = derive_seed(self.config.train.seed, step, call)
        if ranks.index():
            seed = derive_seed(seed, ranks.index())
        settings = self.config.rollout
        sampling = self.worker.renderer.sampling(settings.num_generations, settings.temperature, seed)
        sampling = replace(sampling, is_corrected=self.config.train.sampler_correction is not False)

        started = time.perf_counter()
        self.worker.scoring_seconds = 0.0
        self._skipped_prompts = 0
        # Every rank draws all the problems and sees all the scores, which keeps their curricula in step.
        groups = self.worker.rollout_on_all_ranks(list(prompts), sampling, trainer_state)
        metrics = {
            "rollout_seconds": time.perf_counter() - started - self.worker.scoring_seconds,
            "scoring_seconds": self.worker.scoring_seconds,
            "skipped_prompts": self._skipped_prompts,
        }
        return Draw(groups, step - 1, metrics)

    def state(self) -> dict[str, Any] | None:
        """Return the waiting draws. Their problems are left out: those may hold any object, and can be drawn again."""
        if not self._waiting:
            return None
        draws = []
        for draw in self._waiting:
            trajectories = [group.trajectories for group in draw.groups]
            draws.append({"trajectories": trajectories, "version": draw.policy_version, "metrics": dict(draw.metrics)})
        return {"place": self._place, "used": self._used, "draws": draws}

    def restore(self, state: dict[str, Any] | None) -> None:
        if not state:
            return
        current_place = self.problems.state()
        self._place = state["place"]
        self._used = state["used"]
        self.problems.restore(self._place)
        list(self.next_prompts(self._used))
        for saved in state["draws"]:
            trajectories = TypeAdapter(list[tuple[Trajectory, ...]]).validate_python(saved["trajectories"])
            prompts = self.next_prompts(len(trajectories))
            groups = [Group(prompt.problem, each) for prompt, each in zip(prompts, trajectories, strict=True)]
            self._waiting.append(Draw(groups, saved["version"], saved["metrics"]))
        self.problems.restore(current_place)

    def _fill(self, step: int, trainer_state: Any) -> None:
        """Sample for this batch and the next ones, but for none after the run's last step."""
        updates = algorithms.resolve(self.config.train).updates_per_batch
        later_batches = math.ceil(self.config.train.steps / updates) - math.ceil(step / updates)
        count = min(self.config.rollout.steps_ahead, 1 + max(later_batches, 0))
        size = self.config.rollout.prompts_drawn

        self._place = self.problems.state()
        self._used = 0
        whole = self.sample(self.next_prompts(count * size), step, 0, trainer_state)
        for start in range(0, count * size, size):
            metrics = {name: value / count for name, value in whole.metrics.items()}  # the steps share the time
            metrics["skipped_prompts"] = 0 if start else whole.metrics["skipped_prompts"]
            self._waiting.append(Draw(whole.groups[start : start + size], whole.policy_version, metrics))
