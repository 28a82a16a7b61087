"""Tensors that FSDP2 has split over the ranks. Each function takes a plain tensor too."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from fastgrpo.core import ranks


def local(tensor: Tensor) -> Tensor:
    """Return this rank's share, which shares its memory with the tensor."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(value: Any) -> Any:
    """Gather a tensor that is split, which takes all ranks."""
    return value.full_tensor().detach() if isinstance(value, DTensor) else value


def whole_on_writer(value: Any) -> Any:
    """Gather a tensor that is split into the writer's main memory. The other ranks get None."""
    if not isinstance(value, DTensor):
        return value
    gathered = whole(value)
    return gathered.cpu() if ranks.is_writer() else None


def split_like(model: Tensor, value: Tensor) -> Tensor:
    """Copy a whole tensor, split as `model` is split. Every rank has read it, so nothing is sent."""
    if not isinstance(model, DTensor) or value.shape != model.shape:
        return value.clone()
    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None).clone()
