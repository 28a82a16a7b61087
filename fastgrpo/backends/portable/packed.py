"""Faster projections for CPU decoding, where reading the weights takes longer than multiplying by them.

Most checkpoints hold 16-bit numbers. FBGEMM reads a packed 16-bit copy of those and computes in float32,
which halves the bytes and gives the same result. The model's own weights are never written.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

_UNDERFLOW = 2.0**-24  # float16's smallest step: all that a bfloat16 number near zero can lose


class PackedLinears:
    def __init__(self, model: nn.Module) -> None:
        self._adapted = [module for module in model.modules() if _is_plain_lora(module)]
        self._packed: dict[nn.Module, Any] = {}
        if "fbgemm" in torch.backends.quantized.supported_engines:
            self._packed = {
                module: torch.ops.quantized.linear_prepack_fp16(module.weight, module.bias)
                for module in model.modules()
                if _packs_exactly(module)
            }

    @contextmanager
    def installed(self) -> Iterator[None]:
        forwards = {module: _product(weight) for module, weight in self._packed.items()}
        for layer in self._adapted:
            if base := forwards.pop(layer.base_layer, None):
                forwards[layer] = base if layer.disable_adapters else _with_adapter(base, layer)
        for module, forward in forwards.items():
            module.forward = forward
        try:
            yield
        finally:
            for module in forwards:
                del module.forward


def _packs_exactly(module: nn.Module) -> bool:
    if (
        type(module) is not nn.Linear
        or module.weight.device.type != "cpu"
        or module.weight.dtype != torch.float32
    ):
        return False
    if any(parameter.requires_grad for parameter in module.parameters()):
        return False
    return bool(module.weight.half().float().sub_(module.weight).abs_().max() <= _UNDERFLOW)


def _is_plain_lora(module: Any) -> bool:
    return type(module) is lora.Linear and not module.lora_variant and not any(module.lora_bias.values())


def _product(weight: Any) -> Callable[[Tensor], Tensor]:
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda inputs: multiply(inputs, weight)


def _with_adapter(base: Callable[[Tensor], Tensor], layer: Any) -> Callable[[Tensor], Tensor]:
    (name,) = layer.active_adapters
    down = layer.lora_A[name].weight.detach().T
    up = (layer.lora_B[name].weight.detach() * layer.scaling[name]).T.contiguous()

    def forward(inputs: Tensor) -> Tensor:
        output = base(inputs)
        output[0].addmm_(inputs[0] @ down, up)  # a tree is a single row
        return output

    return forward
