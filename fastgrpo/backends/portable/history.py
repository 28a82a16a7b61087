"""Keeps keys and values between the turns of a batch of episodes, so that no token is computed twice."""

import torch
from torch import Tensor

from fastgrpo.core.records import Tokens


class History:
    """A prefix tree whose nodes hold a token's keys and values. Once it is full, later tokens are computed anew."""

    def __init__(self, room_bytes: int, dtype: torch.dtype) -> None:
        self._room_bytes = room_bytes
        self._dtype = dtype
        self._nodes: dict[tuple[int, int], int] = {}
        self._states: list[Tensor] = []
        """For each node: [layers, key or value, key heads, head size]"""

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
