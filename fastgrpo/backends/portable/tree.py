"""Many sequences as one prefix tree, so that a forward pass reads each shared token once.

The tree's nodes go through the model as a single row. Position ids give each node its depth, and a mask
lets it see only its ancestors. transformers calls our attention function, so no model code is needed.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from fastgrpo.backends.kernels import attention
from fastgrpo.backends.vision import Vision
from fastgrpo.core.records import Tokens, common_length

ATTENTION = "fastgrpo_shared"

T = TypeVar("T")
KeyValues = dict[int, tuple[Tensor, Tensor]]  # for each layer, keys and values on [1, key heads, tokens, head size]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""(layer, query, key, value, scale) to the attention's output on [1, tokens, heads, head size]."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    attend: Attend | None = options.pop("attend", None)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if attend:
        return attend(module.layer_idx, query, key, value, scale), None
    sees_all = attention_mask is None and options.get("is_causal") is False and not options.get("dropout")
    if sees_all and attention.takes(query, value):  # a vision encoder's, where our kernel saves a third
        seen_by = torch.tensor([[0], [query.shape[2] - 1]], dtype=torch.int32).repeat(1, key.shape[2])
        tiles = zip(query.split(1), key.split(1), value.split(1), strict=True)
        return torch.cat([attention.over_tree(*tile, seen_by, scale) for tile in tiles]), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def forward(decoder: Any, attend: Attend, input_ids: Tensor, position_ids: Tensor, **inputs: Any) -> Tensor:
    """Return the hidden states of one row on [tokens, hidden], with `attend` deciding what each token sees."""
    unused_mask = input_ids.new_ones((1, 1, 1, 1), dtype=torch.bool)  # given four dimensions, the model builds none
    inputs |= {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": unused_mask}
    return decoder(**inputs, use_cache=False, attend=attend).last_hidden_state[0]


class Prefix(NamedTuple):
    """Tokens that were computed earlier, and that every sequence of a tree begins with."""

    length: int
    key_values: KeyValues
    routing: Tensor | float = 0.0  # its tokens' sum, where an update wants the routing


NO_PREFIX = Prefix(0, {})


class History(Protocol):
    """Tokens whose keys and values are known already."""

    def path(self, ids: Tokens) -> list[int]:
        """Return the nodes of as many of the first tokens as are known."""

    def states(self, nodes: list[int]) -> Tensor:
        """Return the nodes' states on [layers, key or value, key heads, tokens, head size]."""


class Tree:
    """Sequences as nodes, after a `prefix` or else with a `history`.

    The nodes that the history knows come first, and run again only if they end a sequence.
    """

    def __init__(self, sequences: Sequence[Tokens], prefix: Prefix = NO_PREFIX, history: History | None = None) -> None:
        self.prefix = prefix
        self._sequences = sequences
        # These three describe the nodes to compute.
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.parents: list[int] = []
        self.key_values: KeyValues = {}  # of the prefix and then of the nodes, once the tree has run
        self.paths: list[list[int]] = []  # for each sequence, the nodes of its tokens after the prefix
        known: dict[int, int] = {}  # from the history's numbers to ours
        for sequence in sequences:
            recalled = history.path(sequence[:-1]) if history else []
            self.paths.append([known.setdefault(node, len(known)) for node in recalled])
        self.recalled = list(known)
        self._earlier = prefix.key_values  # those that need no computing
        if history and known:
            states = history.states(self.recalled)[:, :, None]
            self._earlier = {layer: (key, value) for layer, (key, value) in enumerate(states)}
        nodes: dict[tuple[int, int], int] = {}
        # In sorted order, a node's descendants get neighbouring numbers.
        for sequence, path in sorted(zip(sequences, self.paths, strict=True)):
            for position in range(prefix.length + len(path), len(sequence)):
                parent = path[-1] if path else -1
                path.append(nodes.setdefault((parent, sequence[position]), len(known) + len(nodes)))
                if len(nodes) > len(self.tokens):
                    self.tokens.append(sequence[position])
                    self.positions.append(position)
                    self.parents.append(parent)

    def run(self, decoder: Any, vision: Vision, *, keep_key_values: bool = False) -> Tensor:
        """Return hidden states on [computed nodes, hidden]."""
        sees_ahead = vision.sees_both_ways and min(self.tokens) < 0
        is_one_row = not (self._earlier or sees_ahead) and len(self.tokens) == max(map(len, self.paths))
        seen_by = torch.tensor(self._seen_by(sees_ahead), device=decoder.device)
        mask = cache(partial(_mask, seen_by, len(self.tokens)))
        key_values, earlier = self.key_values, self._earlier

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if earlier:
                key = torch.cat([earlier[layer][0], key], 2)
                value = torch.cat([earlier[layer][1], value], 2)
            if keep_key_values:
                key_values.setdefault(layer, (key, value))  # checkpointing calls us a second time
            if attention.takes(query, value):
                return attention.over_tree(query, key, value, seen_by, scale)
            if query.is_cuda:  # there, the kernel that takes a mask wants a key head for every query head
                key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
            layout = {"is_causal": True} if is_one_row else {"attn_mask": mask()}
            output = scaled_dot_product_attention(query, key, value, **layout, scale=scale, enable_gqa=query.is_cpu)
            return output.transpose(1, 2)

        with vision.showing([self.tokens]) as inputs:
            return forward(decoder, attend, position_ids=self._position_ids(vision, decoder.device), **inputs)

    def states(self) -> Tensor:
        """Return the computed nodes' keys and values, on [layers, key or value, key heads, nodes, head size]."""
        layers = []
        for layer in range(len(self.key_values)):
            layers.append(torch.cat([part[:, :, -len(self.tokens) :] for part in self.key_values[layer]]))
        return torch.stack(layers)

    def _position_ids(self, vision: Vision, device: torch.device) -> Tensor:
        """Return the computed nodes' depths on [1, nodes], or on [3, 1, nodes] if a picture has its own numbering."""
        positions = torch.tensor([self.positions], device=device)
        known = len(self.recalled)
        for sequence, path in dict(zip(self._sequences, self.paths, strict=True)).items():
            own = vision.positions(sequence)
            if own is not None:
                nodes = [node - known for node in path if node >= known]
                positions = positions.expand(3, 1, -1).contiguous()
                positions[:, 0, nodes] = own[:, -len(nodes) :]
        return positions

    def _seen_by(self, sees_ahead: bool = False) -> np.ndarray:
        """Return, on [2, keys], the first and the last of the computed nodes that see each key."""
        known, count = len(self.recalled), len(self.tokens)
        first, last = np.full(known + count, count), np.zeros(known + count)
        for nodes in filter(None, self.paths):
            path = np.array(nodes)
            earliest = np.maximum(path, path[path >= known][0]) - known  # itself, or the path's first to compute
            first[path] = np.minimum(first[path], earliest)
            last[path] = np.maximum(last[path], path[-1] - known)
        if sees_ahead:  # a picture is shared whole or not at all, so its nodes are neighbours
            for node in range(known + 1, known + count):
                if self.tokens[node - known] < 0 and self.tokens[node - known - 1] < 0:
                    first[node] = first[node - 1]
        of_prefix = np.tile([[0], [count - 1]], self.prefix.length)
        return np.concatenate([of_prefix, [first, last]], axis=1).astype(np.int32)


def _mask(seen_by: Tensor, count: int) -> Tensor:
    queries = torch.arange(count, device=seen_by.device)[:, None]
    return (seen_by[0] <= queries) & (queries <= seen_by[1])


def shared_stem(prompts: Sequence[Tokens]) -> int:
    """Return how many tokens all prompts begin with. Each keeps its last, which predicts its completion."""
    return min(common_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)


def pack(items: Sequence[T], sizes: Sequence[int], budget: int) -> Iterator[Sequence[T]]:
    """Yield runs of neighbours whose sizes fit the budget together. What is too large stands alone."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total + size > budget and index > start:
            yield items[start:index]
            start, total = index, 0
        total += size
    yield items[start:]
