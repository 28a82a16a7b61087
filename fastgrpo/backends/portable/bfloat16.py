"""Frozen float32 layers that multiply on a CPU's bfloat16 units. What goes in and comes out stays float32.

A call to oneDNN costs about as much as a small product does. So layers that read the same input share one call.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_USUAL_ROWS = 64  # oneDNN lays the weights out for this many, and takes any number


def forwards(model: nn.Module, linears: Sequence[nn.Linear]) -> dict[nn.Module, Forward]:
    """Return a replacement for the forward method of each of the model's `linears`."""
    replacements: dict[nn.Module, Forward] = {}
    for group in _groups(model, linears):
        product = _Product(group)
        for place, linear in enumerate(group):
            replacements[linear] = partial(product.output, place)
    return replacements


def _groups(model: nn.Module, linears: Sequence[nn.Linear]) -> Iterator[list[nn.Linear]]:
    """Yield the layers that are expected to read the same input, and each other layer alone."""
    alone = set(linears)
    for parent in model.modules():
        for names in _SIBLINGS:
            children = [getattr(parent, name, None) for name in names]
            group: list[Any] = [getattr(child, "base_layer", child) for child in children]
            if alone.issuperset(group) and len({linear.in_features for linear in group}) == 1:
                alone.difference_update(group)
                yield group
    yield from ([linear] for linear in alone)


class _Product:
    """Multiplies by several layers' weights at once, and holds the outputs until each layer asks for its own."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        self._linears = linears
        self._widths = [linear.out_features for linear in linears]
        self._multiply = _multiplier(self._weight())
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}
        """By a layer's place: an input, and that layer's output for it."""

    def output(self, place: int, inputs: Tensor) -> Tensor:
        if inputs.dim() != 2:  # an adapted layer is given rows, and its sibling without an adapter is not
            return self.output(place, inputs.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], -1)
        if place in self._waiting:
            seen, output = self._waiting.pop(place)
            if seen.is_set_to(inputs):
                return output
        outputs = _WithGradient.apply(inputs, self) if inputs.requires_grad else self.forward(inputs)
        self._waiting = {other: (inputs, each) for other, each in enumerate(outputs) if other != place}
        return outputs[place]

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        parts = self._multiply(inputs.bfloat16()).split_with_sizes(self._widths, -1)
        outputs = tuple(part.float() for part in parts)
        for output, linear in zip(outputs, self._linears, strict=True):
            if linear.bias is not None:
                output += linear.bias
        return outputs

    def backward(self, gradients: Sequence[Tensor]) -> Tensor:
        return self._multiply_back(torch.cat([each.bfloat16() for each in gradients], -1)).float()

    @cached_property
    def _multiply_back(self) -> Forward:
        """Make the backward product at first use: it takes another copy of the weights, which only training needs."""
        return _multiplier(self._weight().T.contiguous())

    def _weight(self) -> Tensor:
        return torch.cat([linear.weight.bfloat16() for linear in self._linears])


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, product: _Product) -> tuple[Tensor, ...]:
        context.product = product
        return product.forward(inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.product.backward(gradients), None


def _multiplier(weight: Tensor) -> Forward:
    """Return a function that computes `inputs @ weight.T` in bfloat16."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        # A run that was moved here keeps its rounding. torch's own bfloat16 would be many times slower.
        return lambda inputs: nn.functional.linear(inputs.float(), weight.float()).bfloat16()
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: multiply(inputs, packed, None, "none", [], "")
