"""Sampling from the `vllm serve` replicas of `rollout.servers`. Under torchrun, the writer alone talks to them."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from itertools import cycle, groupby
from pathlib import Path

from fastgrpo.backends import vllm_engine
from fastgrpo.backends.base import Backend
from fastgrpo.backends.replicas.command import serve_command
from fastgrpo.backends.replicas.connection import Failed
from fastgrpo.backends.replicas.pool import Homes, Pool
from fastgrpo.backends.replicas.probe import Probe
from fastgrpo.backends.replicas.replica import Replica
from fastgrpo.backends.replicas.versions import Versions
from fastgrpo.backends.sampler import Sampler, Stream
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.config import Config
from fastgrpo.core import limits
from fastgrpo.core.records import Completion, Published, Request, Sampling, Tokens


def connect(config: Config, tokenizer: Tokenizer, adapter: Path | None, trainable: bool) -> Pool:
    """Reach the replicas. These checks need no model, so a wrong address is refused before one loads."""
    command = serve_command(config, adapter, trainable, "Unset rollout.servers")
    ids = sorted(tokenizer.pretrained.get_vocab().values())
    text = tokenizer.pretrained.decode(ids)
    needed = min(config.model.max_seq_length, tokenizer.max_positions or sys.maxsize)

    async def check(replica: Replica) -> None:
        await replica.introduce()
        await replica.check_tokenizer(ids, text)
        if replica.context < needed:
            raise Failed(f"has a context of {replica.context} tokens, and model.max_seq_length needs {needed}")

    pool = Pool(config, str(command))
    try:
        pool.require(check)
    except BaseException:
        pool.close()
        raise
    return pool


class ReplicaSampler(Sampler):
    def __init__(self, backend: Backend, pool: Pool, config: Config, shared: Path | None) -> None:
        self._backend = backend
        self._pool = pool
        self._has_own_weights = backend.has_adapter or config.model.full_finetuning
        self.context = min(backend.context, *(replica.context for replica in pool.replicas))
        probe = Probe.of(backend, self.context)
        for replica in pool.replicas:
            replica.probe = probe
        pool.require(lambda replica: replica.offer(None))
        self._versions = Versions(backend, shared, pool.release)

    def offer_weights(self) -> None:
        """Have the replicas load the weights now, so that a refusal comes before any work."""
        if self._has_own_weights:
            published = self.publish()
            self._pool.require(lambda replica: replica.offer(published.folder))

    def publish(self, saved: Path | None = None) -> Published:
        return self._versions.copy_of(saved) if saved else self._versions.current()

    @contextmanager
    def stream(self, sampling: Sampling) -> Iterator[Stream]:
        weights = sampling.weights
        if not weights and sampling.trained and self._has_own_weights:
            weights = self.publish()
        with closing(_Remote(self._pool, sampling, weights, self._backend.head.barred)) as stream:
            yield stream

    def close(self) -> None:
        with closing(self._versions):
            self._pool.close()


class _Remote(Stream):
    """Sends each group as one request, at once: the replicas have slots and queues of their own."""

    def __init__(self, pool: Pool, sampling: Sampling, weights: Published | None, barred: Sequence[int]) -> None:
        super().__init__(sys.maxsize)
        self._pool = pool
        self._sampling = sampling
        self._weights = weights
        self._barred = barred
        self._homes: Homes = {}
        self._calls: dict[Future[list[Completion]], list[Request]] = {}

    @property
    def is_full(self) -> bool:
        return self.unfinished > 0

    def close(self) -> None:
        for call in self._calls:
            call.cancel()

    def _advance(self, starting: Sequence[Request]) -> None:
        for _, rows in groupby(starting, _call_of):
            self._send(list(rows))
        ended, _ = wait(self._calls, limits.POLL_SECONDS, FIRST_COMPLETED)
        limits.check_not_abandoned()
        for call in ended:
            for request, completion in zip(self._calls.pop(call), cycle(call.result())):
                request.add(completion.ids, completion.logprobs, self._sampling.version)
                request.end(has_stopped=not completion.truncated)

    def _send(self, rows: list[Request]) -> None:
        first = rows[0]
        settings = vllm_engine.sampling_params(first, self._sampling, self._barred)
        settings |= {"presence_penalty": 0, "frequency_penalty": 0, "prompt": first.ids}
        settings["n"] = len(rows) if self._sampling.temperature else 1  # vLLM refuses several greedy samples
        folder = self._weights.folder if self._weights else None
        group = first.number if first.group is None else first.group
        self._calls[self._pool.submit(settings, folder, group, self._homes)] = rows


def _call_of(request: Request) -> tuple[int, int, Tokens]:
    return request.seed, request.number, request.ids
