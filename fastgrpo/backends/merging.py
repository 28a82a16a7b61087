"""Measures whether an adapter survives merging into 16-bit weights, with which vLLM samples faster.

The sampler's gap cannot tell. A small adapter moves a log-prob by less than two 16-bit passes differ anyway, so the
gap looks the same with all of it lost. The loss is measured on the weights instead.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MOST_LOST = 0.1
_ROWS = 32  # of each weight, which stand for all of it
_ADAPTER = "default"
_16_BIT = (torch.bfloat16, torch.float16)


def mergeable_layers(model: Any) -> list[Any]:
    """Return the adapter's layers, or none unless every one of them stands on a plain 16-bit weight."""
    layers = [module for module in model.modules() if _ADAPTER in getattr(module, "lora_A", ())]
    bases = [layer.base_layer for layer in layers]
    return layers if all(type(base) is torch.nn.Linear and base.weight.dtype in _16_BIT for base in bases) else []


@torch.no_grad()
def share_lost(layers: Sequence[Any]) -> float:
    """Return how much of the adapter's change D is missing from the change R that merging makes: 1 - <R, D> / <D, D>.

    A change of less than half a weight's last place rounds to nothing, which pulls every rollout towards the base
    model. The rest of the error is noise of at most that size, and the sampler correction deals with it.
    """
    products = []
    for layer in layers:
        weight = _some_rows(layer.base_layer.weight)
        up = _some_rows(layer.lora_B[_ADAPTER].weight)
        down = layer.lora_A[_ADAPTER].weight
        wanted = layer.scaling[_ADAPTER] * up.float() @ down.float()
        made = (weight.float() + wanted).to(weight.dtype).float() - weight.float()
        products.append(torch.stack([(made * wanted).sum(), wanted.square().sum()]))
    kept, whole = torch.stack(products).sum(0).tolist()
    return 1 - kept / whole if whole else 0.0


def fingerprint(layers: Sequence[Any]) -> Tensor:
    """Copy the bits in some rows of every base weight."""
    return torch.cat([_some_rows(layer.base_layer.weight).flatten().view(torch.int16) for layer in layers])


def _some_rows(matrix: Tensor) -> Tensor:
    return matrix[:: max(1, len(matrix) // _ROWS)]
