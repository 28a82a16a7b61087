"""What the rest of fastgrpo asks of a sampler. The implementations are in `samplers/`."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from fastgrpo.core.records import Completion, Published, Request, Sampling, Tokens

_FULL = 0.75  # of the slots


class Stream:
    """Rows that are decoded under one set of weights. When a row finishes, the next that waits takes its slot.

    Each request grows in place. One that is unfinished when the stream closes can go on in another.
    """

    def __init__(self, slots: int) -> None:
        self.slots = slots  # the most rows that are decoded at once
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []

    @property
    def unfinished(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def is_full(self) -> bool:
        """Whether enough rows are left to be worth a pass of their own."""
        return self.unfinished >= _FULL * self.slots

    def submit(self, requests: Iterable[Request]) -> None:
        self._waiting.extend(request for request in requests if not request.is_finished)

    def poll(self) -> None:
        """Fill the free slots, in the order of submission, and decode a little further."""
        count = self._how_many_start(min(self.slots - len(self._running), len(self._waiting)))
        starting = [self._waiting.popleft() for _ in range(count)]
        self._advance(starting)
        self._running = [request for request in self._running + starting if not request.is_finished]

    def _how_many_start(self, most: int) -> int:
        return most

    def _advance(self, starting: Sequence[Request]) -> None:
        """Start these rows, and extend those that are running."""
        raise NotImplementedError


class WholeRows(Stream):
    """A stream for a sampler that cannot stop part of the way: each poll finishes the rows that it starts."""

    def __init__(self, slots: int, finish: Callable[[Sequence[Request]], None]) -> None:
        super().__init__(slots)
        self._finish = finish

    @property
    def is_full(self) -> bool:
        return self.unfinished > 0

    def _advance(self, starting: Sequence[Request]) -> None:
        self._finish(starting)


class Sampler(Protocol):
    context: int  # the most tokens in a prompt and its completion together

    def stream(self, sampling: Sampling) -> AbstractContextManager[Stream]:
        """Open a stream on `sampling.weights`, or on the weights as they are now, which must then stay as they are."""

    def sample(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[list[Completion]]:
        """Sample `sampling.samples` completions of each prompt."""
        groups = [requests_for(prompt, number, sampling) for number, prompt in enumerate(prompts)]
        with self.stream(sampling) as stream:
            for group in groups:
                stream.submit(group)
            while stream.unfinished:
                stream.poll()
        return [[request.written for request in group] for group in groups]

    def publish(self, saved: Path | None = None) -> Published:
        """Keep the weights as they are now, or those that were `saved` so, for later streams. Only replicas can."""
        raise TypeError(f"{type(self).__name__} samples only the current weights")

    def close(self) -> None:
        """Release whatever the sampler holds besides the model. Most hold nothing."""
        return


def requests_for(prompt: Tokens, number: int, sampling: Sampling) -> list[Request]:
    """Return a request for each sample of the prompt that has this `number` in its call."""
    budget = sampling.budget(number)
    return [Request(prompt, budget, sampling.seed, number, sample) for sample in range(sampling.samples)]
