"""The key-value cache for decoding: one shared prefix, and a slot for each row's own tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastgrpo.backends.portable.tree import Attend, Prefix, Tree

# The update's attention kernel keeps its scores in 32 bits, and sampling has to agree with it.
DTYPE = torch.float32


class SlotCache:
    """A cache that is written in place. The rows in use fill the first slots, so they need no gathering."""

    def __init__(self, prefix: Prefix, slots: int, length: int) -> None:
        self._shared = {layer: (k[0].to(DTYPE), v[0].to(DTYPE)) for layer, (k, v) in prefix.key_values.items()}
        self._slots = slots
        self._length = length
        self._store = torch.empty(0)  # on [layers, key or value, slots, key heads, tokens, head size]
        self._cleared = (0, 0)

    def fill(self, first_slot: int, tree: Tree) -> None:
        """Give each of the tree's sequences a slot, with the keys and values of its path."""
        nodes = tree.states()
        if not self._store.numel():
            layers, _, key_heads, _, size = nodes.shape
            self._store = nodes.new_empty((layers, 2, self._slots, key_heads, self._length, size), dtype=DTYPE)
        self._clear(first_slot + len(tree.paths), max(map(len, tree.paths)))
        for slot, path in enumerate(tree.paths, first_slot):
            self._store[:, :, slot, :, : len(path)] = nodes[:, :, :, path]

    def states(self, slot: int, length: int) -> Tensor:
        """Return a slot's first states on [layers, key or value, key heads, tokens, head size]."""
        return self._store[:, :, slot, :, :length]

    def copy(self, source: int, target: int, length: int) -> None:
        self._clear(target + 1, length)
        self._store[:, :, target, :, :length] = self._store[:, :, source, :, :length]

    def _clear(self, slots: int, length: int) -> None:
        """Zero what is about to come into use. A mask does not hide NaN, and untouched memory costs nothing."""
        old_slots, old_length = self._cleared
        slots, length = max(slots, old_slots), max(length, old_length)
        self._cleared = (slots, length)
        self._store[:, :, old_slots:slots, :, :length] = 0
        self._store[:, :, :old_slots, :, old_length:length] = 0

    def step(self, lengths: Sequence[int]) -> Attend:
        """Return the attention for one new token in each slot, which holds `lengths[slot]` tokens so far."""
        rows, width = len(lengths), max(lengths) + 1
        device = self._store.device
        self._clear(rows, width)
        in_use = self._store[:, :, :rows, :, :width]
        slots = torch.arange(rows, device=device)
        places = torch.tensor(lengths, device=device)
        unwritten = torch.arange(width, device=device) > places[:, None, None, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = in_use[layer]
            keys[slots, :, places] = key[0].transpose(0, 1).to(DTYPE)
            values[slots, :, places] = value[0].transpose(0, 1).to(DTYPE)
            # [rows, key heads, queries per key head, head size]
            queries = (query[0].transpose(0, 1).to(DTYPE) * scale).reshape(rows, key.shape[1], -1, key.shape[3])
            with torch.autocast(device.type, enabled=False):
                scores = (queries @ keys.mT).masked_fill_(unwritten, float("-inf"))
                if not self._shared:
                    output = scores.softmax(-1) @ values
                else:
                    shared_keys, shared_values = self._shared[layer]
                    weights = torch.cat([scores, _across_rows(queries, shared_keys.mT)], -1).softmax(-1)
                    output = (weights[..., :width] @ values).add_(_across_rows(weights[..., width:], shared_values))
            return output.view(1, rows, -1, key.shape[3]).to(value.dtype)

        return attend


def _across_rows(own: Tensor, shared: Tensor) -> Tensor:
    """Multiply [rows, heads, a, b] by [heads, b, c] in one product, so that `shared` is never copied."""
    return own.transpose(0, 1).flatten(1, 2).bmm(shared).unflatten(1, (len(own), -1)).transpose(0, 1)
