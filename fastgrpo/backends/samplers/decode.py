"""Sampling with our own decoder, which computes only what differs.

Prompts share the tokens that they begin with. On a CPU, so do rows that have drawn the same tokens so far.
A GPU instead runs several passes without telling the host what it drew.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fastgrpo.backends import draws
from fastgrpo.backends.portable.backend import PortableBackend
from fastgrpo.backends.portable.cache import Cache
from fastgrpo.backends.portable.tree import Tree, forward
from fastgrpo.backends.sampler import Sampler, Stream
from fastgrpo.core.records import Request, Sampling, Tokens, common_length
from fastgrpo.core.shapes import cached_per_token
from fastgrpo.core.shards import local

SLOTS = {"cpu": 128, "cuda": 512}  # more rows than this make decoding little faster
PASSES_PER_POLL = {"cpu": 1, "cuda": 16}
_LARGE_GROUP = 16  # so many samples have most of their tokens in common, and get twice the slots
_FEWEST_ON_CPU = 8
_KNOWN_PER_TOKEN = 8  # so many cached tokens cost as much in a prompt's pass as a new one
_FIRST_SWEEP = 8192  # tokens in the cache before those of finished rows are freed


class DecodeSampler(Sampler):
    def __init__(self, backend: PortableBackend) -> None:
        self._backend = backend
        self.context = backend.context

    @contextmanager
    def stream(self, sampling: Sampling) -> Iterator[Stream]:
        backend = self._backend
        with backend.inference(sampling.trained), backend.projections.for_decoding(), torch.inference_mode():
            yield _Decoding(backend, sampling)


@dataclass
class _Row:
    request: Request
    quantiles: np.ndarray
    path: np.ndarray  # the nodes of all its tokens but the last, which the next pass reads
    shift: int  # from a new token's index to its position

    def next_quantiles(self, count: int) -> np.ndarray:
        return self.quantiles[len(self.request.tokens) :][:count]


Branch = list[_Row]  # rows that are one row to the model


class _Decoding(Stream):
    def __init__(self, backend: PortableBackend, sampling: Sampling) -> None:
        super().__init__(SLOTS[backend.device.type] * (2 if sampling.samples >= _LARGE_GROUP else 1))
        self._backend = backend
        self._sampling = sampling
        self._passes = PASSES_PER_POLL[backend.device.type]
        self._cache = Cache(min(token_budget(backend, sampling), self.slots * backend.context), backend.cache_dtype)
        self._sweep_at = self._cache.capacity if sampling.has_later_turns else _FIRST_SWEEP
        self._branches: list[Branch] = []
        self._swept_for: list[Request] | None = None  # the rows that were running at the last sweep

    @property
    def is_full(self) -> bool:
        # A CPU reads a carried row's tokens again at half the cost of writing them, so it carries only stragglers.
        return self.unfinished >= _FEWEST_ON_CPU if self._backend.device.type == "cpu" else super().is_full

    def _how_many_start(self, most: int) -> int:
        """Starting takes a pass over the weights, so it waits for a fair number of rows. Each must fit to its end."""
        fewest = min(len(self._waiting), max(1, self.slots // 8))
        if most < fewest or not most:
            return 0
        requests = list(islice(self._waiting, most))
        if self._cache.used < self._sweep_at and self._how_many_fit(requests) == most:
            return most
        if not self._running or self._running != self._swept_for:
            running = [branch[0].path for branch in self._branches]
            self._cache.keep_only([*running, self._cache.path(requests[0].ids[:-1])])
            self._swept_for = self._running
            self._sweep_at = max(self._sweep_at, 2 * self._cache.used)
        if not self._running and not self._how_many_fit(requests):  # a row that passes the budget runs alone
            self._cache = Cache(len(requests[0].prompt) + requests[0].budget, self._backend.cache_dtype)
        return self._how_many_fit(requests)

    def _how_many_fit(self, requests: Sequence[Request]) -> int:
        room = self._cache.capacity - self._cache.used - sum(request.remaining for request in self._running)
        earlier: Tokens = ()
        for count, request in enumerate(requests):
            ids = request.ids
            if ids != earlier:
                room -= len(ids) - max(len(self._cache.path(ids[:-1])), common_length(earlier[:-1], ids[:-1]))
            room -= request.remaining
            if room < 0:
                return count
            earlier = ids
        return len(requests)

    def _advance(self, starting: Sequence[Request]) -> None:
        branches = self._decode(self._branches) if self._branches else []
        self._branches = branches + self._start(starting)

    def _start(self, requests: Sequence[Request]) -> list[Branch]:
        """Read the requests' tokens, with any that they drew under earlier weights, and draw the next for each."""
        alike: dict[Tokens, list[Request]] = {}
        for request in requests:
            alike.setdefault(request.ids, []).append(request)
        waiting = sorted(alike)  # those that begin alike are then computed together
        branches, hidden = [], []
        while waiting:
            count = self._how_many_share_a_pass(waiting)
            sequences, waiting = waiting[:count], waiting[count:]
            tree = Tree(sequences, history=self._cache)
            states = tree.run(self._backend.decoder, self._backend.vision, keep_key_values=True)
            hidden.append(states[[path[-1] - len(tree.recalled) for path in tree.paths]])
            for ids, path in zip(sequences, self._cache.add(tree), strict=True):
                shift = self._backend.vision.shift(ids)
                branches.append([_Row(each, draws.uniforms(each, self._sampling), path, shift) for each in alike[ids]])
        if not branches:
            return []
        tokens, logprobs = self._draw(torch.cat(hidden), self._quantiles(branches, 1)[0], self._penalised(branches))
        return self._extend(branches, tokens[..., None].tolist(), logprobs[..., None].tolist())

    def _how_many_share_a_pass(self, sequences: Sequence[Tokens]) -> int:
        cost = 0
        for count, ids in enumerate(sequences):
            shared = common_length(sequences[count - 1], ids) if count else 0
            known = max(len(self._cache.path(ids[:-1])), shared)
            cost += len(ids) - known + (known - shared) // _KNOWN_PER_TOKEN
            if count and cost > self._backend.micro_batch_tokens:
                return count
        return len(sequences)

    def _decode(self, branches: list[Branch]) -> list[Branch]:
        """Run a poll's passes. All that they need is on the device before the first, and is read after the last."""
        device = self._backend.device
        passes = min(self._passes, *(branch[0].request.remaining for branch in branches))
        known = [len(branch[0].path) for branch in branches]
        table = np.zeros((len(branches), max(known) + passes), dtype=np.int32)
        for line, branch, length in zip(table, branches, known, strict=True):
            line[:length] = branch[0].path
            line[length : length + passes] = self._cache.allocate(passes)

        stem = int((table == table[0]).all(0)[: min(known)].cumprod().sum())  # the nodes that all rows begin with
        paths = torch.tensor(table, device=device)
        lengths = self._backend.tensor(known).int()
        positions = lengths + self._backend.tensor([branch[0].shift for branch in branches])
        inputs = self._backend.tensor([branch[0].request.tokens[-1] for branch in branches])
        penalised = self._penalised(branches)
        tokens, logprobs = [], []
        for quantiles in self._quantiles(branches, passes):
            lengths = lengths + 1
            attend = self._cache.attention(paths, lengths, stem)
            hidden = forward(self._backend.decoder, attend, inputs[None], positions[None])
            drawn, drawn_logprobs = self._draw(hidden, quantiles, penalised)
            tokens.append(drawn)
            logprobs.append(drawn_logprobs)
            inputs, positions = drawn[:, 0], positions + 1
            if penalised is not None:
                penalised = torch.cat([penalised, drawn[:, :1]], 1)

        all_tokens = torch.stack(tokens, -1).tolist()
        for line, branch, length, own in zip(table, branches, known, all_tokens, strict=True):
            nodes = line[length - 1 : length + passes].tolist()
            read = [branch[0].request.tokens[-1], *own[0]]
            for at in range(passes):
                self._cache.link(nodes[at], read[at], nodes[at + 1])
            for row in branch:
                row.path = line[: length + passes]
        return self._extend(branches, all_tokens, torch.stack(logprobs, -1).tolist())

    def _quantiles(self, branches: Sequence[Branch], passes: int) -> Tensor:
        """Return the rows' next random numbers, on [passes, branches, rows of a branch]."""
        table = np.zeros((passes, len(branches), max(map(len, branches))), dtype=np.float32)
        for number, branch in enumerate(branches):
            for place, row in enumerate(branch):
                table[:, number, place] = row.next_quantiles(passes)
        return torch.tensor(table, device=self._backend.device)

    def _penalised(self, branches: Sequence[Branch]) -> Tensor | None:
        requests = [branch[0].request for branch in branches]
        return draws.penalised_tokens(requests, self._sampling, self._backend.device)

    def _draw(self, hidden: Tensor, quantiles: Tensor, penalised: Tensor | None) -> tuple[Tensor, Tensor]:
        return draws.draw(self._backend.head.logits(hidden), quantiles, self._sampling, penalised)

    def _extend(
        self, branches: Sequence[Branch], tokens: list[list[list[int]]], logprobs: list[list[list[float]]]
    ) -> list[Branch]:
        """Give each row its draws, on [branches, rows of a branch, passes], and return the branches that go on."""
        successors: dict[object, Branch] = {}
        for number, branch in enumerate(branches):
            for place, row in enumerate(branch):
                own = tokens[number][place]
                draws.extend(row.request, own, logprobs[number][place], self._backend.tokenizer, self._sampling)
                if not row.request.is_finished:
                    # Rows could not part in the middle of a poll, so with several passes each is a branch.
                    key = (number, own[0]) if self._passes == 1 else row.request
                    successors.setdefault(key, []).append(row)
        return list(successors.values())


def token_budget(backend: PortableBackend, sampling: Sampling) -> int:
    """Return how many tokens the cache may hold."""
    room = backend.free_bytes() // 2
    if sampling.carries:  # the budget then decides which weights draw a token, so a resumed run must get the same
        weights = sum(local(parameter).nbytes for parameter in backend.model.parameters())
        gradients_and_moments = 3 * sum(local(parameter).nbytes for parameter in backend.trainable_parameters)
        room = max(0, backend.total_bytes() - weights - gradients_and_moments) // 4
    return room // (cached_per_token(backend.shape) * backend.cache_dtype.itemsize)
