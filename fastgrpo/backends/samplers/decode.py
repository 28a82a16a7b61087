"""Sampling with our own decoder, which decodes only what differs.

Rows that have drawn the same tokens so far share one branch, and part when their draws do. A finished
branch gives its slot up at once, and waiting prompts move in. In an episode, a `History` holds the earlier turns.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastgrpo.backends import draws
from fastgrpo.backends.portable import cache
from fastgrpo.backends.portable.backend import PortableBackend
from fastgrpo.backends.portable.tree import NO_PREFIX, History, Prefix, Tree, forward, pack, shared_stem
from fastgrpo.backends.sampler import Sampler
from fastgrpo.core.records import Completion, Sampling, Tokens
from fastgrpo.core.shapes import cached_per_token

# More distinct rows than this make decoding little faster.
_DECODE_ROWS = {"cpu": 64, "cuda": 512}
_SAMPLES_PER_ROW = 4  # roughly, in a large group: samples are one row until their tokens differ
_KNOWN_PER_TOKEN = 8  # so many tokens of the history cost as much in a pass as a new one


class DecodeSampler(Sampler):
    def __init__(self, backend: PortableBackend) -> None:
        self._backend = backend
        self.context = backend.context

    def sample(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[list[Completion]]:
        if not prompts:
            return []
        backend = self._backend
        with backend.inference(sampling.trained), backend.projections.for_decoding(), torch.inference_mode():
            return _Decoding(backend, prompts, sampling).run()


@dataclass(frozen=True)
class _Branch:
    prompt: int  # the first of its samples' prompts, which are all equal
    quantiles: dict[tuple[int, int], list[float]]  # its samples' random numbers, by prompt number and sample number
    ids: Tokens = ()
    logprobs: tuple[float, ...] = ()


class _Decoding:
    """The state of one call to `sample`."""

    def __init__(self, backend: PortableBackend, prompts: Sequence[Tokens], sampling: Sampling) -> None:
        self._backend = backend
        self._prompts = prompts
        self._sampling = sampling
        self._history: History | None = None
        if sampling.memory is not None:
            self._history = sampling.memory.setdefault("history", History(backend.free_bytes() // 4, backend.dtype))
        self._prefix = self._compute_prefix()
        length = max(map(len, prompts)) - self._prefix.length + sampling.max_tokens
        rows = max(_rows_that_fit(backend, length, sampling.samples), sampling.samples)
        self._slots = min(len(prompts) * sampling.samples, rows)
        self._cache = cache.SlotCache(self._prefix, self._slots, length)
        # In sorted order, prompts that begin alike are computed together.
        self._waiting = deque(sorted(range(len(prompts)), key=prompts.__getitem__))
        self._branches: list[_Branch] = []
        # Each of these blanks is replaced when its sample ends.
        self._groups = [[Completion((), (), truncated=True)] * sampling.samples for _ in prompts]

    def run(self) -> list[list[Completion]]:
        while self._branches or self._waiting:
            hidden = [self._advance()] if self._branches else []
            hidden += self._admit()
            self._place(self._draw(torch.cat(hidden)))
        return self._groups

    def _compute_prefix(self) -> Prefix:
        stem = self._prompts[0][: shared_stem(self._prompts)]
        if not stem:
            return NO_PREFIX
        tree = Tree([stem], history=self._history)
        tree.run(self._backend.decoder, keep_key_values=True)
        if self._history:
            self._history.add(stem, tree.states())
        return Prefix(len(stem), tree.key_values)

    def _last_position(self, branch: _Branch) -> int:
        return len(self._prompts[branch.prompt]) + len(branch.ids) - 1

    def _advance(self) -> Tensor:
        """Read each branch's last token, and return the hidden states."""
        positions = [self._last_position(branch) for branch in self._branches]
        attend = self._cache.step([position - self._prefix.length for position in positions])
        return forward(self._backend.decoder, [branch.ids[-1] for branch in self._branches], positions, attend)

    def _admit(self) -> list[Tensor]:
        """Start waiting prompts. That takes a pass over the weights, so it waits for a fair number of slots."""
        free = self._slots - sum(len(branch.quantiles) for branch in self._branches)
        count = min(free // self._sampling.samples, len(self._waiting))
        is_worth_a_pass = count == len(self._waiting) or free >= self._slots / 4
        if not count or not is_worth_a_pass:
            return []
        branches = self._new_branches([self._waiting.popleft() for _ in range(count)])
        costs = [self._cost(self._prompts[branch.prompt]) for branch in branches]
        hidden = []
        for batch in pack(branches, costs, self._backend.micro_batch_tokens):
            tree = Tree([self._prompts[branch.prompt] for branch in batch], self._prefix, self._history)
            states = tree.run(self._backend.decoder, keep_key_values=True)
            hidden.append(states[[path[-1] - tree.known for path in tree.paths]])
            self._cache.fill(len(self._branches), tree)
            self._branches += batch
        return hidden

    def _new_branches(self, numbers: Sequence[int]) -> list[_Branch]:
        """Make a branch for each distinct prompt. Episodes of a group are equal prompts, until their turns differ."""
        branches: dict[tuple[Tokens, int], _Branch] = {}
        for number in numbers:
            branch = branches.setdefault((self._prompts[number], self._sampling.budget(number)), _Branch(number, {}))
            for sample, row in enumerate(draws.uniforms(number, self._sampling)):
                branch.quantiles[number, sample] = row
        return list(branches.values())

    def _cost(self, prompt: Tokens) -> int:
        """Return what a prompt counts for in a pass. A token that is known costs only its part of the attention."""
        known = max(0, len(self._history.path(prompt[:-1])) - self._prefix.length) if self._history else 0
        return len(prompt) - self._prefix.length - known + known // _KNOWN_PER_TOKEN

    def _draw(self, hidden: Tensor) -> list[list[_Branch]]:
        """Draw a token for every sample, and return for each slot the branches that go on from it."""
        widest = max(len(branch.quantiles) for branch in self._branches)
        padded = []
        for branch in self._branches:
            quantiles = [row[len(branch.ids)] for row in branch.quantiles.values()]
            padded.append(quantiles + [0.0] * (widest - len(quantiles)))
        logits = self._backend.head.logits(hidden)
        tokens, logprobs = draws.draw(logits, torch.tensor(padded, device=hidden.device), self._sampling)
        successors = []
        rows = zip(self._branches, tokens.tolist(), logprobs.tolist(), strict=True)
        for slot, (branch, drawn, drawn_logprobs) in enumerate(rows):
            children: dict[int, _Branch] = {}
            for sample, token, logprob in zip(branch.quantiles, drawn, drawn_logprobs, strict=False):
                if token not in children:
                    children[token] = _Branch(branch.prompt, {}, (*branch.ids, token), (*branch.logprobs, logprob))
                children[token].quantiles[sample] = branch.quantiles[sample]
            live = [child for child in children.values() if not self._finish(child)]
            if self._history and len(live) < len(children):  # an episode's next turn goes on from here
                ids = self._prompts[branch.prompt] + branch.ids
                self._history.add(ids, self._cache.states(slot, len(ids) - self._prefix.length))
            successors.append(live)
        return successors

    def _finish(self, branch: _Branch) -> bool:
        """Record the branch's completion if it has ended, and return whether it has."""
        if self._sampling.on_tokens:
            self._sampling.on_tokens(branch.ids)
        stopped = self._backend.tokenizer.has_stopped(branch.ids, self._sampling)
        if not stopped and len(branch.ids) < self._sampling.budget(branch.prompt):
            return False
        completion = Completion(branch.ids, branch.logprobs, truncated=not stopped)
        for prompt, sample in branch.quantiles:
            self._groups[prompt][sample] = completion
        return True

    def _place(self, successors: list[list[_Branch]]) -> None:
        """Keep the live branches in the first slots, moving as few as possible."""
        count = sum(map(len, successors))
        placed = {slot: branches[0] for slot, branches in enumerate(successors[:count]) if branches}
        vacant = [slot for slot in range(count) if slot not in placed]
        for source, branches in enumerate(successors):
            moving = branches[1:] if source < count else branches
            for branch in moving:
                target = vacant.pop()
                placed[target] = branch
                self._cache.copy(source, target, self._last_position(branch) - self._prefix.length)
        self._branches = [placed[slot] for slot in range(count)]


def _rows_that_fit(backend: PortableBackend, tokens: int, samples: int) -> int:
    """Return how many rows of so many tokens to decode at once, in groups of so many `samples`."""
    row_bytes = cached_per_token(backend.shape) * tokens * cache.DTYPE.itemsize
    most = _DECODE_ROWS[backend.device.type]
    if backend.device.type == "cpu":
        most *= min(max(samples // _SAMPLES_PER_ROW, 1), _SAMPLES_PER_ROW)
    return min(most, backend.free_bytes() // 2 // row_bytes)
