"""Products with a frozen float32 matrix, through oneDNN on the processors where torch's own choice is slow."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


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
