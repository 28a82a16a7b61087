"""Log-probs for an update, in micro-batches that share their prompts' forward and backward passes.

Rows with a common stem depend on it only through its keys and values, KV. By the chain rule,

    d loss / d weights = sum over micro-batches of (d loss_i / d weights, with KV held fixed)
                         + (sum over micro-batches of d loss_i / d KV) * d KV / d weights

So the stem runs once, and each micro-batch reads detached copies of its KV, in which the second sum gathers.
One backward pass then takes that sum through the stem. Stems nest: all prompts' first, then each prompt's own.
The routing of a stem's tokens, which counts for each of its rows, is handed on like its KV.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise

import torch

from fastgrpo.backends.base import Backend
from fastgrpo.backends.head import take
from fastgrpo.backends.portable.tree import NO_PREFIX, Prefix, Tree, pack, shared_stem
from fastgrpo.backends.predictions import MicroBatch, Predictions, Wanted
from fastgrpo.core.records import Row, Tokens, common_length


class SharedUpdate:
    def __init__(self, backend: Backend, rows: Sequence[Row], wanted: Wanted) -> None:
        self._backend = backend
        self._rows = rows
        self._wanted = wanted

    def micro_batches(self) -> Iterator[MicroBatch]:
        if self._rows:
            yield from self._visit(self._sorted(), NO_PREFIX)

    def separate_micro_batches(self) -> Iterator[MicroBatch]:
        """Share tokens only within a micro-batch, so that each forward pass has its backward pass right after it."""
        if self._rows:
            for part in self._joined([[index] for index in self._sorted()], NO_PREFIX):
                yield part, self._predict(part, NO_PREFIX)

    def _sorted(self) -> list[int]:
        keys = [(row.prompt, row.ids, row.mask) for row in self._rows]
        return sorted(range(len(keys)), key=keys.__getitem__)

    def _visit(self, batch: list[int], prefix: Prefix) -> Iterator[MicroBatch]:
        """Run the rows as one tree if they fit. If not, compute their common stem and visit its branches."""
        budget = self._backend.micro_batch_tokens
        if self._size(batch, prefix) <= budget or len({self._rows[index] for index in batch}) == 1:
            yield batch, self._predict(batch, prefix)
            return
        prompts = [self._rows[index].prompt for index in batch]
        with self._extended(prefix, prompts[0][: shared_stem(prompts)]) as stem:
            # The branches are the prompts; within one prompt, they are the rows.
            is_one_prompt = prompts[0] == prompts[-1]
            branches: dict[Row | Tokens, list[int]] = {}
            for index in batch:
                row = self._rows[index]
                branches.setdefault(row if is_one_prompt else row.prompt, []).append(index)
            for part in self._parts(list(branches.values()), stem):
                yield from self._visit(part, stem)

    def _parts(self, branches: list[list[int]], prefix: Prefix) -> list[list[int]]:
        """Join neighbouring branches that fit one pass. Episodes often have whole turns in common, which count once."""
        budget = self._backend.micro_batch_tokens
        if not any(self._rows[index].has_replies for index in chain.from_iterable(branches)):
            runs = pack(branches, [self._size(branch, prefix) for branch in branches], budget)
            return [list(chain.from_iterable(run)) for run in runs]
        return self._joined(branches, prefix)

    def _joined(self, branches: list[list[int]], prefix: Prefix) -> list[list[int]]:
        budget = self._backend.micro_batch_tokens
        parts = [branches[0]]
        for branch in branches[1:]:
            if self._size(parts[-1] + branch, prefix) <= budget:
                parts[-1] = parts[-1] + branch
            else:
                parts.append(branch)
        return parts

    def _size(self, batch: list[int], prefix: Prefix) -> int:
        """Count the nodes of the rows' tree."""
        inputs = sorted(self._rows[index].inputs[prefix.length :] for index in batch)
        return sum(map(len, inputs)) - sum(common_length(*pair) for pair in pairwise(inputs))

    def _predict(self, batch: list[int], prefix: Prefix) -> Predictions:
        backend = self._backend
        rows = [self._rows[index] for index in batch]
        tree = Tree([row.inputs for row in rows], prefix)
        with backend.autocast(), backend.routers.recording(self._wanted.routing) as passes:
            hidden = tree.run(backend.decoder, backend.vision)
        sources = []
        for row, path in zip(rows, tree.paths, strict=True):
            sources.append([path[source - prefix.length] for source in row.sources])
        found = backend.head.predict(hidden, sources, [row.targets for row in rows], self._wanted)
        if not self._wanted.routing:
            return found
        sums = [take(passes[0], backend.tensor(path)).sum(0) for path in tree.paths]
        return found._replace(routing=torch.stack(sums) + prefix.routing)

    @contextmanager
    def _extended(self, prefix: Prefix, tokens: Tokens) -> Iterator[Prefix]:
        """Grow the prefix to `tokens`. On exit, take the gradients of its keys and values back through it."""
        if len(tokens) <= prefix.length:
            yield prefix
            return
        tree = Tree([tokens], prefix)
        with self._backend.autocast(), self._backend.routers.recording(self._wanted.routing) as passes:
            tree.run(self._backend.decoder, self._backend.vision, keep_key_values=True)
        leaves = {layer: (_leaf(key), _leaf(value)) for layer, (key, value) in tree.key_values.items()}
        stem = Prefix(len(tokens), leaves)
        pairs = list(zip(chain(*tree.key_values.values()), chain(*leaves.values()), strict=True))
        if self._wanted.routing:
            routing = passes[0].sum(0) + prefix.routing
            pairs.append((routing, _leaf(routing)))
            stem = stem._replace(routing=pairs[-1][1])
        yield stem
        outputs, gradients = [], []
        for computed, leaf in pairs:
            if leaf.grad is not None:
                outputs.append(computed)
                gradients.append(leaf.grad)
        if outputs:
            torch.autograd.backward(outputs, gradients)


def _leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
