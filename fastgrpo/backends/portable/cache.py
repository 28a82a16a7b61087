"""The key-value cache for decoding: one shared prefix, and a slot for each row's own tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastgrpo.backends.portable.tree import Attend, Prefix, Tree


class SlotCache:
    """Allocated once and written in place. The rows in use fill the first slots."""

    def __init__(self, prefix: Prefix, slots: int, length: int) -> None:
        self._prefix = prefix
        self._shape = (slots, length)
        self._store = torch.empty(0)
        """[layers, key or value, key heads, slots, tokens, head size]"""
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._cleared = (0, 0)

    def fill(self, first_slot: int, tree: Tree) -> None:
        """Give each of the tree's sequences a slot, with the keys and values of its path."""
        nodes = torch.stack(
            [torch.cat(pair)[:, :, self._prefix.length :] for pair in tree.key_values.values()]
        )
        if not self._layers:
            self._store = nodes.new_empty((*nodes.shape[:3], *self._shape, nodes.shape[-1]))
            self._layers = {
                layer: (pair[0], pair[1]) for layer, pair in zip(tree.key_values, self._store, strict=True)
            }
        self._clear(first_slot + len(tree.paths), max(map(len, tree.paths)))
        for slot, path in enumerate(tree.paths, first_slot):
            self._store[:, :, :, slot, : len(path)] = nodes[:, :, :, path]

    def copy(self, source: int, target: int, length: int) -> None:
        self._clear(target + 1, length)
        self._store[:, :, :, target, :length] = self._store[:, :, :, source, :length]

    def _clear(self, slots: int, length: int) -> None:
        """Zero what is about to come into use. A mask does not hide NaN, and untouched memory costs nothing."""
        old_slots, old_length = self._cleared
        slots, length = self._cleared = max(slots, old_slots), max(length, old_length)
        self._store[:, :, :, old_slots:slots, :length] = 0
        self._store[:, :, :, :old_slots, old_length:length] = 0

    def step(self, lengths: Sequence[int]) -> Attend:
        """Attention for one new token in each slot, which holds `lengths[slot]` tokens so far."""
        rows, width, device = len(lengths), max(lengths) + 1, self._store.device
        self._clear(rows, width)
        slots, places = torch.arange(rows, device=device), torch.tensor(lengths, device=device)
        unwritten = torch.arange(width, device=device) > places[:, None, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            keys, values = self._layers[layer]
            keys[:, slots, places], values[:, slots, places] = key[0].to(keys.dtype), value[0].to(keys.dtype)
            key_heads, size = key.shape[1], key.shape[3]
            # [key heads, rows, queries per key head, head size]
            query = (query * scale).reshape(key_heads, -1, rows, size).transpose(1, 2).contiguous()
            scores = (query @ keys[:, :rows, :width].mT).masked_fill_(unwritten, float("-inf"))
            if not self._prefix.length:
                output = scores.softmax(-1).to(values.dtype) @ values[:, :rows, :width]
            else:
                # All rows' queries meet the prefix in one product, so it is read once and never copied.
                shared_keys, shared_values = self._prefix.key_values[layer]
                shared_scores = (query.flatten(1, 2) @ shared_keys[0].mT).unflatten(1, (rows, -1))
                weights = torch.cat([scores, shared_scores], -1).softmax(-1).to(values.dtype)
                output = weights[..., :width] @ values[:, :rows, :width]
                output += (weights[..., width:].flatten(1, 2) @ shared_values[0]).view_as(output)
            return output.transpose(0, 1).reshape(1, rows, -1, size)

        return attend
