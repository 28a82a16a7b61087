"""The key-value cache for decoding: a prefix tree, in which rows that begin alike share their nodes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fastgrpo.backends import kernels
from fastgrpo.backends.kernels import attention
from fastgrpo.backends.portable.tree import Tree
from fastgrpo.core.records import Tokens

ROOT = -1
_MOST_GATHERED = 2**17  # tokens of one layer at a time


class Cache:
    """Holds up to `capacity` tokens. A row is a path: the nodes of its tokens, which may lie anywhere."""

    def __init__(self, capacity: int, dtype: torch.dtype) -> None:
        self.capacity = capacity
        self._dtype = dtype
        self._store = torch.empty(0)  # on [layers, key heads, nodes, key or value, head size]
        self._computed_in = dtype
        self._children: dict[tuple[int, int], int] = {}  # by a node and the token that follows it
        self._free = list(reversed(range(capacity)))  # the lowest go first, as untouched memory costs a CPU nothing

    @property
    def used(self) -> int:
        return self.capacity - len(self._free)

    def path(self, ids: Tokens) -> list[int]:
        """Return the nodes of as many of the first tokens as are known."""
        path = [ROOT]
        for token in ids:
            if (path[-1], token) not in self._children:
                break
            path.append(self._children[path[-1], token])
        return path[1:]

    def states(self, nodes: list[int]) -> Tensor:
        """Return the nodes' states on [layers, key or value, key heads, tokens, head size]."""
        states = self._store.index_select(2, torch.tensor(nodes, device=self._store.device))
        return states.movedim(3, 1).to(self._computed_in)

    def add(self, tree: Tree) -> list[np.ndarray]:
        """Store the nodes that the tree has computed, and return the path of each of its sequences."""
        states = tree.states().movedim(1, 3)
        if not self._store.numel():
            self._store = states.new_empty((*states.shape[:2], self.capacity, *states.shape[3:]), dtype=self._dtype)
            self._computed_in = states.dtype
            if states.is_cpu and kernels.library():
                kernels.call("prefer_huge_pages", self._store, self._store.nbytes)
        new = self.allocate(len(tree.tokens))
        self._store.index_copy_(2, torch.tensor(new, device=states.device), states.to(self._dtype))
        nodes = [*tree.recalled, *new, ROOT]  # by their numbers in the tree, whose root is -1 too
        for parent, token, node in zip(tree.parents, tree.tokens, new, strict=True):
            self.link(nodes[parent], token, node)
        by_number = np.array(nodes, dtype=np.int32)
        return [by_number[path] for path in tree.paths]

    def allocate(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def link(self, parent: int, token: int, node: int) -> None:
        """Let later prompts find a node that has been computed."""
        self._children[parent, token] = node

    def keep_only(self, paths: Iterable[Sequence[int] | np.ndarray]) -> None:
        """Free every node that is on none of the paths."""
        is_kept = np.zeros(self.capacity, dtype=bool)
        for path in paths:
            is_kept[path] = True
        self._children = {edge: node for edge, node in self._children.items() if is_kept[node]}
        self._free = np.flatnonzero(~is_kept)[::-1].tolist()

    def attention(self, paths: Tensor, lengths: Tensor, stem: int) -> "CachedAttention":
        return CachedAttention(self._store, paths, lengths, stem)


@dataclass
class CachedAttention:
    """The attention for one new token in each row, which goes to the last of its `lengths[row]` nodes.

    `paths` is on [rows, tokens], and both are int32. The first `stem` nodes are the same in every row.
    """

    store: Tensor
    paths: Tensor
    lengths: Tensor
    stem: int

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if attention.takes(query, value) and self.store.dtype != torch.float16:
            return attention.over_cache(query, key, value, self.store[layer], self.paths, self.lengths, scale)
        return self._gathering.attend(self.store[layer], query, key, value, scale)

    @cached_property
    def _gathering(self) -> "_Gathering":
        return _Gathering(self.paths, self.lengths, self.stem)


class _Gathering:
    """Attention in torch's own operations, which need each row's keys and values gathered side by side."""

    def __init__(self, paths: Tensor, lengths: Tensor, stem: int) -> None:
        self._newest = paths.gather(1, lengths[:, None].long() - 1)[:, 0].long()
        self._is_written = torch.arange(paths.shape[1], device=paths.device) < lengths[:, None]
        self._paths = paths.where(self._is_written, paths[:, :1])  # a mask would not hide NaN in unwritten memory
        self._stem = stem

    def attend(self, nodes: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        nodes.index_copy_(1, self._newest, torch.stack([key[0].to(nodes.dtype), value[0].to(nodes.dtype)], 2))
        rows, size = query.shape[2:]
        # On [key heads, rows, queries per key head, head size].
        queries = query[0].unflatten(0, (len(nodes), -1)).transpose(1, 2).to(value.dtype)
        width = self._paths.shape[1]
        # Keeping the stem apart takes float32 copies of the rest, as scores need 32 bits. Only a long stem repays that.
        is_stem_apart = value.dtype == torch.float32 or 3 * self._stem > 2 * width
        attend = self._with_one_stem if is_stem_apart else self._with_whole_rows
        count = max(1, _MOST_GATHERED // (width - self._stem if is_stem_apart else width))
        parts = [attend(nodes, queries, slice(start, start + count), scale) for start in range(0, rows, count)]
        return torch.cat(parts, 1).transpose(0, 1).reshape(1, rows, -1, size).to(value.dtype)

    def _with_whole_rows(self, nodes: Tensor, queries: Tensor, rows: slice, scale: float) -> Tensor:
        keys, values = _gathered(nodes, self._paths[rows], queries.dtype)
        mask = self._is_written[None, rows, None]
        return scaled_dot_product_attention(queries[:, rows], keys, values, mask, scale=scale)

    def _with_one_stem(self, nodes: Tensor, queries: Tensor, rows: slice, scale: float) -> Tensor:
        stem = self._stem
        queries = queries[:, rows].float() * scale
        stem_keys, stem_values = _gathered(nodes, self._paths[0, :stem], torch.float32)
        keys, values = _gathered(nodes, self._paths[rows, stem:], torch.float32)
        with torch.autocast(nodes.device.type, enabled=False):
            stem_scores = (queries.flatten(1, 2) @ stem_keys.mT).unflatten(1, queries.shape[1:3])
            scores = (queries @ keys.mT).masked_fill_(~self._is_written[rows, None, stem:], float("-inf"))
            weights = torch.cat([stem_scores, scores], -1).softmax(-1)
            from_stem = weights[..., :stem].flatten(1, 2) @ stem_values
            return weights[..., stem:] @ values + from_stem.view(queries.shape)


def _gathered(nodes: Tensor, paths: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return the paths' keys and values, each on [key heads, *paths.shape, head size]."""
    return nodes.index_select(1, paths.flatten()).unflatten(1, paths.shape).to(dtype).unbind(-2)
