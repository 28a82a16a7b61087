"""Frozen layers that read the same input, and their LoRA adapters, as one product. The kernel is linear.cpp."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fastgrpo.backends import kernels


@dataclass(frozen=True)
class Adapter:
    down: Tensor
    up: Tensor
    scale: float


class Frozen:
    """The weights of some layers, packed for each direction at its first use. With `rounds`, products are bfloat16."""

    def __init__(self, linears: Sequence[nn.Linear], rounds: bool) -> None:
        self._linears = linears
        self.rounds = rounds
        self.inputs = linears[0].in_features
        self.widths = [linear.out_features for linear in linears]
        self.bias = None
        if any(linear.bias is not None for linear in linears):
            self.bias = torch.cat([torch.zeros(own.out_features) if own.bias is None else own.bias for own in linears])

    @cached_property
    def forward(self) -> Tensor:
        return _pack(self._weight(), self.rounds)

    @cached_property
    def backward(self) -> Tensor:
        return _pack(self._weight().T, self.rounds)

    def _weight(self) -> Tensor:
        return torch.cat([linear.weight.bfloat16() for linear in self._linears])


class Product:
    """Computes the layers' outputs side by side, for as long as their adapters keep their values.

    The adapters act as one: their down factors are stacked, and their up factors make a block diagonal.
    """

    def __init__(self, frozen: Frozen, adapters: Sequence[Adapter | None] = ()) -> None:
        self.frozen = frozen
        self._adapters: list[tuple[Adapter, slice, slice]] = []  # each with its inner values and its outputs
        self.rank = 0
        for adapter, start, width in zip(adapters, accumulate(frozen.widths, initial=0), frozen.widths, strict=False):
            if adapter:
                inner = slice(self.rank, self.rank + len(adapter.down))
                self._adapters.append((adapter, inner, slice(start, start + width)))
                self.rank = inner.stop
        self._parameters = [factor for adapter, _, _ in self._adapters for factor in (adapter.down, adapter.up)]

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = _Projection.run(inputs, self, *self._parameters)
        return outputs if self.frozen.bias is None else outputs + self.frozen.bias

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and the adapter's inner values."""
        frozen = self.frozen
        return self._multiply(inputs, frozen.forward, self.forward_factors, frozen.inputs, sum(frozen.widths))

    def backward(self, slope: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the inputs, and of the adapter's inner values."""
        frozen = self.frozen
        return self._multiply(slope, frozen.backward, self._backward_factors, sum(frozen.widths), frozen.inputs)

    def factor_gradients(self, inputs: Tensor, inner: Tensor, slope: Tensor, inner_slope: Tensor) -> list[Tensor]:
        downs = _factor_gradient(inner_slope[:, : self.rank], inputs.flatten(0, -2))
        gradients = []
        for adapter, own, outputs in self._adapters:
            up = _factor_gradient(inner[:, own], slope.flatten(0, -2)[:, outputs])
            gradients += [downs[own], up.mul_(adapter.scale).T]
        return gradients

    @cached_property
    def forward_factors(self) -> list[Tensor]:
        return [_pack(factor, self.frozen.rounds) for factor in self._factors()]

    @cached_property
    def _backward_factors(self) -> list[Tensor]:
        return [_pack(factor.T, self.frozen.rounds) for factor in reversed(self._factors())]

    @torch.no_grad()
    def _factors(self) -> list[Tensor]:
        if not self._adapters:
            return []
        down = torch.cat([adapter.down for adapter, _, _ in self._adapters]).float()
        up = down.new_zeros(sum(self.frozen.widths), self.rank)
        for adapter, own, outputs in self._adapters:
            up[outputs, own] = adapter.up * adapter.scale
        return [down, up]

    def _multiply(
        self, inputs: Tensor, weight: Tensor, factors: list[Tensor], depth: int, width: int
    ) -> tuple[Tensor, Tensor]:
        assert inputs.dtype == torch.float32 and inputs.shape[-1] == depth
        panel = kernels.panel_width()
        rows = inputs.numel() // depth
        outputs = inputs.new_empty((*inputs.shape[:-1], width + -width % panel))
        inner = inputs.new_empty((rows, self.rank + -self.rank % panel))
        sizes = (rows, depth, width, self.rank, int(self.frozen.rounds))
        kernels.call("linear", inputs.contiguous(), weight, *(factors or (None, None)), inner, outputs, *sizes)
        if width % panel:
            outputs = outputs[..., :width].clone(memory_format=torch.contiguous_format)
        return outputs, inner


class _Projection(kernels.Operation):
    @staticmethod
    def forward(context: Any, inputs: Tensor, product: Product, *factors: Tensor) -> Tensor:
        outputs, inner = product.forward(inputs)
        context.product = product
        context.save_for_backward(*((inputs, inner) if factors else ()))
        return outputs

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        slope = slope.contiguous()
        gradient, inner_slope = context.product.backward(slope)
        saved = context.saved_tensors
        return gradient, None, *(context.product.factor_gradients(*saved, slope, inner_slope) if saved else ())


def _factor_gradient(inner: Tensor, wide: Tensor) -> Tensor:
    """Return `inner.T @ wide`."""
    width = wide.shape[1]
    missing = -width % kernels.panel_width()
    if missing or wide.stride(1) != 1:
        wide = nn.functional.pad(wide, (0, missing)).contiguous()
    gradient = wide.new_zeros(inner.shape[1], width + missing)
    kernels.call("factor_gradient", inner, wide, gradient, len(inner), *gradient.shape, inner.stride(0), wide.stride(0))
    return gradient[:, :width]


def _pack(weight: Tensor, rounds: bool) -> Tensor:
    """Return [outputs, inputs] on [panels, inputs, a panel's outputs], filled up with zeros.

    With `rounds`, the inputs come in pairs of bfloat16 numbers.
    """
    panel = kernels.panel_width()
    outputs, inputs = weight.shape
    dtype = torch.bfloat16 if rounds else weight.dtype
    whole = weight.new_zeros(outputs + -outputs % panel, inputs + (inputs % 2 if rounds else 0), dtype=dtype)
    whole[:outputs, :inputs] = weight
    if rounds:
        whole = whole.view(torch.int32)
    return whole.unflatten(0, (-1, panel)).mT.contiguous()
