"""Faster projections on a CPU. The model's own weights are never written.

Decoding spends longer reading the weights than multiplying by them. Most checkpoints hold 16-bit numbers,
so FBGEMM can read a packed 16-bit copy and compute in float32: half the bytes, and the same result.
With bfloat16 units, the products themselves are made in 16 bits, in the update too.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from fastgrpo.backends.matmul import Forward, bfloat16_forwards, frozen_linear

_UNDERFLOW = 2.0**-24  # float16's smallest step: all that a bfloat16 number near zero can lose


class Projections:
    def __init__(self, model: nn.Module, in_bfloat16: bool = False) -> None:
        self._linears: list[Any] = [module for module in model.modules() if _is_frozen_float32_on_cpu(module)]
        self._adapted: list[Any] = [module for module in model.modules() if _is_plain_lora(module)]
        self._rounded = bfloat16_forwards(model, self._linears) if in_bfloat16 else {}
        self.are_rounded = bool(self._rounded)

    def for_decoding(self) -> AbstractContextManager[None]:
        forwards = dict(self._rounded or self._packed)
        for layer in self._adapted:
            base = forwards.pop(layer.base_layer, None)
            if base and layer.disable_adapters:
                forwards[layer] = base
            elif base:
                down, up = _factors(layer)
                forwards[layer] = partial(_add_adapter, base, down.contiguous(), up.contiguous())
        return _replaced(forwards)

    def for_training(self) -> AbstractContextManager[None]:
        forwards = dict(self._rounded)
        for linear in self._linears:
            forwards.setdefault(linear, partial(frozen_linear, weight=linear.weight, bias=linear.bias))
        for layer in self._adapted:
            has_dropout = layer.training and any(getattr(each, "p", 0) for each in layer.lora_dropout.values())
            if not has_dropout:
                forwards[layer] = partial(_adapted_product, layer)
        return _replaced(forwards)

    def for_plain_path(self) -> AbstractContextManager[None]:
        return _replaced(self._rounded)

    @cached_property
    def _packed(self) -> dict[nn.Module, Forward]:
        if "fbgemm" not in torch.backends.quantized.supported_engines:
            return {}
        return {module: _packed_product(module) for module in self._linears if _fits_float16(module.weight)}


@contextmanager
def _replaced(forwards: dict[nn.Module, Forward]) -> Iterator[None]:
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def _is_frozen_float32_on_cpu(module: Any) -> bool:
    fits = (part.is_cpu and part.dtype == torch.float32 and not part.requires_grad for part in module.parameters())
    return type(module) is nn.Linear and all(fits)


def _is_plain_lora(module: Any) -> bool:
    return (
        type(module) is lora.Linear
        and _is_frozen_float32_on_cpu(module.base_layer)
        and len(module.active_adapters) == 1
        and not module.lora_variant
        and not any(module.lora_bias.values())
    )


def _fits_float16(weight: Tensor) -> bool:
    return all(part.half().float().sub_(part).abs_().max() <= _UNDERFLOW for part in weight.split(1024))


def _packed_product(linear: Any) -> Forward:
    weight = torch.ops.quantized.linear_prepack_fp16(linear.weight, linear.bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda inputs: multiply(inputs, weight)


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    """Return the adapter as two matrices to multiply by, in turn."""
    (name,) = layer.active_adapters
    return layer.lora_A[name].weight.T, (layer.lora_B[name].weight * layer.scaling[name]).T


def _adapted_product(layer: Any, inputs: Tensor) -> Tensor:
    return _add_adapter(layer.base_layer, *_factors(layer), inputs)


def _add_adapter(base: Forward, down: Tensor, up: Tensor, inputs: Tensor) -> Tensor:
    """Compute what PEFT does, less its two passes over the output to scale and to add."""
    rows = inputs.flatten(0, -2)
    return base(rows).addmm_(rows @ down, up).view(*inputs.shape[:-1], -1)
