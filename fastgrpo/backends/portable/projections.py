"""Faster projections on a CPU. The model's own weights are never written.

Decoding spends longer reading the weights than multiplying by them. Most checkpoints hold 16-bit numbers, so a packed
16-bit copy gives the same float32 result from half the bytes. With bfloat16 units, the products are in 16 bits too.
Our kernels do both. oneDNN stands in on AMX, which they do not use, and beside FBGEMM where there is no compiler.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from fastgrpo.backends import kernels
from fastgrpo.backends.kernels.linear import Adapter, Frozen, Product
from fastgrpo.backends.matmul import Forward, bfloat16_forwards, frozen_linear
from fastgrpo.backends.portable import fused
from fastgrpo.core import hardware

_UNDERFLOW = 2.0**-24  # float16's smallest step: all that a bfloat16 number near zero can lose


class Projections:
    def __init__(self, model: nn.Module, dtype: torch.dtype, in_bfloat16: bool, apart: Sequence[Any] = ()) -> None:
        left_out = {module for part in apart for module in part.modules()}
        modules = [module for name, module in model.named_modules() if ".lora_" not in name and module not in left_out]
        if dtype != torch.float32:  # autocast chooses the products then
            modules = []
        self._linears: list[Any] = list(filter(_is_frozen_float32_on_cpu, modules))
        self._adapted: list[Any] = list(filter(_is_plain_lora, modules))
        self._model = model
        self.are_rounded = in_bfloat16 and bool(self._linears)
        self._frozen: dict[tuple[nn.Module, ...], Frozen] = {}

    def for_decoding(self) -> AbstractContextManager[None]:
        if self._for_kernels:
            return _replaced(self._kernel_forwards())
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
        if self._for_kernels:
            return _replaced(self._kernel_forwards())
        forwards = dict(self._rounded)
        for linear in self._linears:
            forwards.setdefault(linear, partial(frozen_linear, weight=linear.weight, bias=linear.bias))
        for layer in self._adapted:
            if not _drops_out(layer):
                forwards[layer] = partial(_adapted_product, layer)
        return _replaced(forwards)

    def for_plain_path(self) -> AbstractContextManager[None]:
        return _replaced(self._rounded)

    def multiply_back(self, linear: Any, slope: Tensor) -> Tensor:
        """Return `slope @ linear.weight`."""
        if linear in self._for_kernels:
            return self._product([linear]).backward(slope)[0]
        return frozen_linear(slope, linear.weight.T)

    def _kernel_forwards(self) -> dict[nn.Module, Any]:
        """Return a product for each projection that the kernels take, and a whole layer wherever they take all."""
        adapted = [layer for layer in self._adapted if layer.base_layer in self._for_kernels and not _drops_out(layer)]
        forwards: dict[nn.Module, Any] = {each: self._product([each]) for each in (*self._for_kernels, *adapted)}
        for layer in self._fusable:
            groups = fused.projections_of(layer)
            if all(each in forwards for each in chain(*groups)):
                forwards[layer] = fused.FusedLayer(layer, [self._product(group) for group in groups])
        return forwards

    def _product(self, group: list[Any]) -> Product:
        linears = tuple(getattr(layer, "base_layer", layer) for layer in group)
        if linears not in self._frozen:
            self._frozen[linears] = Frozen(linears, self.are_rounded)
        return Product(self._frozen[linears], [_adapter(layer) for layer in group])

    @cached_property
    def _for_kernels(self) -> set[nn.Module]:
        if not self._linears or (self.are_rounded and hardware.has_amx()) or not kernels.library():
            return set()
        if self.are_rounded or all(_fits_bfloat16(linear.weight) for linear in self._linears):
            return set(self._linears)
        return set()

    @cached_property
    def _fusable(self) -> list[nn.Module]:
        return list(filter(fused.is_fusable, self._model.modules()))

    @cached_property
    def _rounded(self) -> dict[nn.Module, Forward]:
        return bfloat16_forwards(self._model, self._linears) if self.are_rounded else {}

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


def _drops_out(layer: Any) -> bool:
    return layer.training and any(getattr(each, "p", 0) for each in layer.lora_dropout.values())


def _adapter(layer: Any) -> Adapter | None:
    if type(layer) is not lora.Linear or layer.disable_adapters or layer.merged:
        return None
    (name,) = layer.active_adapters
    if name not in layer.lora_A:  # another of the model's adapters put this layer there
        return None
    return Adapter(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])


def _fits_bfloat16(weight: Tensor) -> bool:
    return all(torch.equal(part.bfloat16().float(), part) for part in weight.split(1024))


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
