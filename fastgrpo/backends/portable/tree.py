"""Many sequences as one prefix tree, so that a forward pass reads each shared token once.

The tree's nodes go through the model as a single row. Position ids give each node its depth, and a mask
lets it see only its ancestors. transformers calls our attention function, so no model code is needed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from fastgrpo.core.records import Tokens, common_length

ATTENTION = "fastgrpo_shared"

T = TypeVar("T")
KeyValues = dict[int, tuple[Tensor, Tensor]]  # for each layer, keys and values on [1, key heads, tokens, head size]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""(layer, query, key, value, scale) to the attention's output on [1, tokens, heads, head size]."""


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    attend: Attend | None = options.pop("attend", None)
    if attend is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    return attend(module.layer_idx, query, key, value, options.get("scaling") or query.shape[-1] ** -0.5), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def forward(decoder: Any, tokens: Sequence[int], positions: Sequence[int], attend: Attend) -> Tensor:
    """Return hidden states on [tokens, hidden], with `attend` deciding what each token sees."""
    ids, position_ids = torch.tensor([[tokens], [positions]], device=decoder.device)
    unused_mask = ids.new_ones((1, 1, 1, 1), dtype=torch.bool)  # given four dimensions, the model builds none
    output = decoder(
        input_ids=ids, position_ids=position_ids, attention_mask=unused_mask, use_cache=False, attend=attend
    )
    return output.last_hidden_state[0]


class Prefix(NamedTuple):
    """Tokens that were computed earlier, and that every sequence of a tree begins with."""

    length: int
    key_values: KeyValues


NO_PREFIX = Prefix(0, {})


class History:
    """A prefix tree that keeps keys and values between the turns of episodes. Once it is full, it takes no more."""

    def __init__(self, room_bytes: int, dtype: torch.dtype) -> None:
        self._room_bytes = room_bytes
        self._dtype = dtype
        self._nodes: dict[tuple[int, int], int] = {}
        self._states: list[Tensor] = []  # each on [layers, key or value, key heads, head size]

    def path(self, ids: Tokens) -> list[int]:
        """Return the nodes of as many of the first tokens as are known."""
        path = [-1]
        for token in ids:
            if (path[-1], token) not in self._nodes:
                break
            path.append(self._nodes[path[-1], token])
        return path[1:]

    def states(self, nodes: list[int]) -> Tensor:
        """Return the nodes' states on [layers, key or value, key heads, tokens, head size]."""
        return torch.stack([self._states[node] for node in nodes], 3)

    def add(self, ids: Tokens, states: Tensor) -> None:
        """Store the `states` of the last tokens of `ids`, if all those before them are known."""
        path = self.path(ids)
        start = len(ids) - states.shape[3]
        new = states[:, :, :, len(path) - start :]
        if len(path) < start or new.nbytes > self._room_bytes:
            return
        self._room_bytes -= new.nbytes
        node = path[-1] if path else -1
        # The caller writes over its own tensor.
        copies = new.movedim(3, 0).to(self._dtype, copy=True, memory_format=torch.contiguous_format)
        for token, state in zip(ids[len(path) :], copies, strict=True):
            node = self._nodes.setdefault((node, token), len(self._states))
            self._states.append(state)


class Tree:
    """Sequences as nodes. Those that a `history` knows come first, and run again only if they end a sequence."""

    def __init__(self, sequences: Sequence[Tokens], prefix: Prefix = NO_PREFIX, history: History | None = None) -> None:
        self.prefix = prefix
        self.tokens: list[int] = []  # of the nodes to compute
        self.positions: list[int] = []
        self.key_values: KeyValues = {}  # of the prefix and then of the nodes, once the tree has run
        self.paths: list[list[int]] = []  # for each sequence, the nodes of its tokens after the prefix
        known: dict[int, int] = {}  # from the history's numbers to ours
        for sequence in sequences:
            recalled = history.path(sequence[:-1])[prefix.length :] if history else []
            self.paths.append([known.setdefault(node, len(known)) for node in recalled])
        self.known = len(known)
        # Keys and values that need no computing, in parts. Each part is indexed as `KeyValues` is.
        self._earlier: list[KeyValues | Tensor] = [prefix.key_values] if prefix.length else []
        if history and known:
            self._earlier.append(history.states(list(known))[:, :, None])
        nodes: dict[tuple[int, int], int] = {}
        for sequence, path in zip(sequences, self.paths, strict=True):
            node = path[-1] if path else -1
            for position in range(prefix.length + len(path), len(sequence)):
                node = nodes.setdefault((node, sequence[position]), self.known + len(nodes))
                if node == self.known + len(self.tokens):
                    self.tokens.append(sequence[position])
                    self.positions.append(position)
                path.append(node)

    def run(self, decoder: Any, *, keep_key_values: bool = False) -> Tensor:
        """Return hidden states on [computed nodes, hidden]."""
        is_one_row = not self._earlier and len(self.tokens) == max(map(len, self.paths))
        mask = None if is_one_row else self._mask().to(decoder.device)
        key_values, earlier = self.key_values, self._earlier

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if earlier:
                key = torch.cat([part[layer][0] for part in earlier] + [key], 2)
                value = torch.cat([part[layer][1] for part in earlier] + [value], 2)
            if keep_key_values:
                key_values.setdefault(layer, (key, value))  # checkpointing calls us a second time
            if query.is_cuda:  # there, the kernel that takes a mask wants a key head for every query head
                key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
            output = scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=not query.is_cuda
            )
            return output.transpose(1, 2)

        return forward(decoder, self.tokens, self.positions, attend)

    def states(self) -> Tensor:
        """Return the nodes' keys and values, on [layers, key or value, key heads, nodes, head size]."""
        pairs = (self.key_values[layer] for layer in range(len(self.key_values)))
        return torch.stack([torch.cat(pair)[:, :, self.prefix.length :] for pair in pairs])

    def _mask(self) -> Tensor:
        ancestors = torch.zeros(len(self.tokens), self.known + len(self.tokens), dtype=torch.bool)
        for path in [torch.tensor(nodes) for nodes in self.paths if nodes]:
            ancestors[path[path >= self.known, None] - self.known, path] = True
        # Nodes are numbered parents first, so the lower triangle drops each path's descendants.
        return torch.cat([ancestors.new_ones(len(self.tokens), self.prefix.length), ancestors.tril(self.known)], 1)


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
