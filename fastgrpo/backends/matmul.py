"""Faster products with frozen float32 weights on a CPU, through oneDNN: in float32, or on bfloat16 units."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # expected to read the same input
_USUAL_ROWS = 64  # oneDNN lays the weights out for this many, and takes any number


@cache
def prefers_onednn() -> bool:
    """Return whether this is an AMD processor with AVX-512. torch's MKL leaves that unused, at half oneDNN's speed.

    The processor decides, and never a timing: the two round differently, and a resumed run must repeat itself.
    """
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def frozen_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `inputs @ weight.T + bias`, with a gradient for the inputs alone."""
    if prefers_onednn() and inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32:
        return _OneDnnLinear.apply(inputs, weight, bias)
    return torch.nn.functional.linear(inputs, weight, bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return frozen_linear(gradient, context.weight.T), None, None


def bfloat16_forwards(model: nn.Module, linears: Sequence[nn.Linear]) -> dict[nn.Module, Forward]:
    """Return forward methods for the model's `linears` that multiply in bfloat16, from float32 and to float32.

    A call to oneDNN costs about as much as a small product does. So layers that read the same input share one call.
    """
    groups: list[list[Any]] = []
    alone = set(linears)
    for parent, names in product(model.modules(), _SIBLINGS):
        children = [getattr(parent, name, None) for name in names]
        group: list[Any] = [getattr(child, "base_layer", child) for child in children]
        if alone.issuperset(group) and len({linear.in_features for linear in group}) == 1:
            alone.difference_update(group)
            groups.append(group)
    replacements: dict[nn.Module, Forward] = {}
    for group in groups + [[linear] for linear in alone]:
        shared = _Product(group)
        replacements |= {linear: partial(shared.output, place) for place, linear in enumerate(group)}
    return replacements


class _Product:
    """Multiplies by several layers' weights at once, and holds the outputs until each layer asks for its own."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        self._linears = linears
        self._widths = [linear.out_features for linear in linears]
        self._multiply = _multiplier(self._weight())
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # by a layer's place: an input, and its output for it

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

    @cached_property
    def multiply_back(self) -> Forward:
        """Make the backward product at first use: it takes another copy of the weights, which only training needs."""
        return _multiplier(self._weight().T.contiguous())

    def _weight(self) -> Tensor:
        return torch.cat([linear.weight.bfloat16() for linear in self._linears])


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, shared: _Product) -> tuple[Tensor, ...]:
        context.shared = shared
        return shared.forward(inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.shared.multiply_back(torch.cat([each.bfloat16() for each in gradients], -1)).float(), None


def _multiplier(weight: Tensor) -> Forward:
    """Return a function that computes `inputs @ weight.T` in bfloat16."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        # A run that was moved here keeps its rounding. torch's own bfloat16 would be many times slower.
        return lambda inputs: nn.functional.linear(inputs.float(), weight.float()).bfloat16()
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: multiply(inputs, packed, None, "none", [], "")
