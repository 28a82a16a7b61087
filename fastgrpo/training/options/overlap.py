"""`rollout.overlap`: score one part of a step's groups while the next part is sampled."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch

from fastgrpo.core import derive_seed
from fastgrpo.core.limits import abandoning
from fastgrpo.core.records import Group, Prompt, Sampling
from fastgrpo.rollouts import RolloutWorker

T = TypeVar("T")


class OverlappingWorker(RolloutWorker):
    """Samples on a second thread. Rewards stay on this one, where signals and their own time limits reach them."""

    def rollout(self, prompts: Sequence[Prompt], sampling: Sampling, trainer_state: Any = None) -> list[Group]:
        count = min(self.renderer.config.rollout.overlap, len(prompts))
        if count <= 1:
            return super().rollout(prompts, sampling, trainer_state)
        sampled_at = []

        def play_part(start: int, end: int) -> list[Group]:
            groups = self.play(prompts[start:end], replace(sampling, seed=derive_seed(sampling.seed, start)))
            sampled_at.append(time.perf_counter())
            return groups

        bounds = [len(prompts) * number // count for number in range(count + 1)]
        groups = []
        with in_background([partial(play_part, start, end) for start, end in pairwise(bounds)]) as parts:
            for part in parts:
                groups += self.score(part.result(), trainer_state)
        self.scoring_seconds += time.perf_counter() - sampled_at[-1]
        return groups


@contextmanager
def in_background(calls: Sequence[Callable[[], T]]) -> Iterator[list[Future[T]]]:
    """Run the calls in turn on another thread. On exit, cancel those that wait, and wait for the one that runs."""
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    with ThreadPoolExecutor(1, initializer=_use_stream, initargs=(stream,)) as thread:
        futures = [thread.submit(call) for call in calls]
        try:
            yield futures
        finally:
            running = [future for future in futures if not future.cancel()]
            while not all(future.done() for future in running):
                with suppress(KeyboardInterrupt), abandoning():  # or the model would be closed while it samples
                    wait(running)


def _use_stream(stream: Any) -> None:
    """Give this thread the stream and its GPU, in place of the first GPU's default."""
    if stream is not None:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)
