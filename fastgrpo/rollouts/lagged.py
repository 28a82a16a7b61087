"""Sampling on replicas while the trainer learns: `rollout.servers` with `rollout.max_lag`.

A step starts the batch that is `max_lag` ahead on its own weights, and then waits for its own. So the step alone
decides which weights sample which prompts, however quick either side is. A checkpoint holds the weights of the
batches that are under way, and a resumed run asks for the same samples again.
"""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from fastgrpo.config import Config
from fastgrpo.core import limits, ranks
from fastgrpo.core.records import Published, Sampling, Trajectory
from fastgrpo.rollouts.queue import Draw, Entry, ProblemSource, RolloutQueue, as_draw
from fastgrpo.rollouts.worker import Rollout, RolloutWorker


@dataclass
class _Job:
    """Up to a batch of groups that are sampled together, on a thread of the writer's."""

    entries: list[Entry]
    step: int  # the one that started it
    call: str
    weights: Published | None = None
    sampled: Future[tuple[list[Rollout], float]] | None = None  # the rollouts, and the seconds that they took


class LaggedQueue(RolloutQueue):
    def __init__(self, config: Config, problems: ProblemSource, worker: RolloutWorker) -> None:
        super().__init__(config, problems, worker)
        self._jobs: deque[_Job] = deque()  # for the entries that are not scored yet
        self._adopted: list[Entry] = []  # those of a checkpoint that was written without replicas

    def take(self, count: int, step: int, call: int, trainer_state: Any) -> Draw:
        started = time.perf_counter()
        self.worker.scoring_seconds = 0.0
        for job in self._new_jobs(count + self._groups_ahead(step) - len(self._entries), step, call):
            self._start(job)
        while not all(entry.rollout.trajectories for entry in islice(self._entries, count)):
            self._finish(self._jobs.popleft(), trainer_state)
        draw = as_draw([self._entries.popleft() for _ in range(count)])
        draw.metrics["scoring_seconds"] += self.worker.scoring_seconds
        draw.metrics["rollout_seconds"] += time.perf_counter() - started - self.worker.scoring_seconds
        return draw

    def state(self) -> dict[str, Any] | None:
        state = super().state()
        jobs = []
        for job in self._jobs:
            jobs.append({"size": len(job.entries), "step": job.step, "call": job.call, "weights": job.weights})
        return state and state | {"jobs": jobs}

    def restore(self, state: dict[str, Any] | None) -> None:
        super().restore(state)
        waiting = deque(entry for entry in self._entries if not entry.rollout.trajectories)
        for saved in (state or {}).get("jobs", ()):
            entries = [waiting.popleft() for _ in range(saved["size"])]
            self._start(_Job(entries, saved["step"], saved["call"]), saved["weights"])
        self._adopted = list(waiting)

    def _new_jobs(self, count: int, step: int, call: int) -> list[_Job]:
        """Draw so many more groups, and return all those that are not started yet, a batch to a job."""
        jobs = [_Job(self._adopted, step, "adopted")] if self._adopted else []
        self._adopted = []
        size = self.config.rollout.prompts_drawn
        with self.worker.playing:  # an environment poses its problems itself
            for first in range(0, count, size):
                label = f"{call}.{first}"
                entries = list(self._draw(min(size, count - first), self._sampling(step, label)))
                self._entries += entries
                jobs.append(_Job(entries, step, label))
        return jobs

    def _start(self, job: _Job, saved: Published | None = None) -> None:
        def start() -> None:
            job.weights = self.worker.sampler.publish(saved.folder if saved else None)
            sampling = replace(self._sampling(job.step, job.call), weights=job.weights)
            # Copies, so that a checkpoint never meets a request that is being written.
            rollouts = [Rollout(entry.rollout.prompt, deepcopy(entry.rollout.requests)) for entry in job.entries]
            job.sampled = limits.start_thread(partial(self._sample_timed, rollouts, sampling), "fastgrpo-sampling")

        ranks.from_writer(start)
        self._jobs.append(job)

    def _sample_timed(self, rollouts: Sequence[Rollout], sampling: Sampling) -> tuple[list[Rollout], float]:
        started = time.perf_counter()
        self.worker.play(rollouts, sampling)
        return list(rollouts), time.perf_counter() - started

    def _finish(self, job: _Job, trainer_state: Any) -> None:
        def scored() -> tuple[list[tuple[Trajectory, ...]], float]:
            assert job.sampled
            rollouts, seconds = job.sampled.result()
            started = time.perf_counter()
            self.worker.score(rollouts, trainer_state)
            self.worker.scoring_seconds += time.perf_counter() - started
            return [rollout.trajectories for rollout in rollouts], seconds

        groups, seconds = ranks.from_writer(scored)
        for entry, trajectories in zip(job.entries, groups, strict=True):
            entry.rollout.trajectories = trajectories
            entry.metrics["sampling_seconds"] = seconds / len(groups)
