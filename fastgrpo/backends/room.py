"""Fits an update into the memory that vLLM leaves on a card."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

# Below this, a pass would mostly wait for its kernels to be launched.
_LEAST_TOKENS = 1024


@dataclass(frozen=True)
class Plan:
    tokens: int
    """The most tokens in a micro-batch."""
    recomputes: bool
    """Whether gradient checkpointing is on."""


def plans(tokens: int, checkpointing: bool | None) -> Iterator[Plan]:
    """Yield plans from the quickest to the thriftiest. Smaller micro-batches add no work, and recomputing does."""
    sizes = [tokens]
    while sizes[-1] // 2 >= _LEAST_TOKENS:
        sizes.append(sizes[-1] // 2)
    choices = (False, True) if checkpointing is None else (checkpointing,)
    for recomputes in choices:
        for size in sizes:
            yield Plan(size, recomputes)


def free_gpu_bytes(device: torch.device) -> int:
    """Return what the driver has left, and what torch has cached in its default pool.

    vLLM's cache and its CUDA graphs have private pools, whose spare room no other tensor can take.
    """
    free = torch.cuda.mem_get_info(device)[0]
    for segment in torch.cuda.memory_snapshot():
        if segment["device"] == device.index and tuple(segment["segment_pool_id"]) == (0, 0):
            free += segment["total_size"] - segment["active_size"]
    return free
