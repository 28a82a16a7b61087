"""Fits an update into the memory that vLLM leaves on a card."""

from itertools import product
from typing import NamedTuple

import torch

# Below this, a pass would mostly wait for its kernels to be launched.
_LEAST_TOKENS = 1024


class Plan(NamedTuple):
    tokens: int  # the most in a micro-batch
    recomputes: bool  # whether gradient checkpointing is on


def plans(tokens: int, checkpointing: bool | None) -> list[Plan]:
    """Return plans from the quickest to the thriftiest. Smaller micro-batches add no work, and recomputing does."""
    sizes = [tokens]
    while sizes[-1] // 2 >= _LEAST_TOKENS:
        sizes.append(sizes[-1] // 2)
    choices = (False, True) if checkpointing is None else (checkpointing,)
    return [Plan(size, recomputes) for recomputes, size in product(choices, sizes)]


def free_gpu_bytes(device: torch.device) -> int:
    """Return what the driver has left, and what torch has cached in its default pool.

    vLLM's cache and its CUDA graphs have private pools, whose spare room no other tensor can take.
    """
    free = torch.cuda.mem_get_info(device)[0]
    for segment in torch.cuda.memory_snapshot():
        if segment["device"] == device.index and tuple(segment["segment_pool_id"]) == (0, 0):
            free += segment["total_size"] - segment["active_size"]
    return free
