"""RMSNorm, rotary positions and SwiGLU on float32 rows, with gradients for their inputs. See pointwise.cpp."""

from typing import Any

import torch
from torch import Tensor

from fastgrpo.backends import kernels


class RmsNorm(kernels.Operation):
    """Normalises [rows, width]."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inputs = inputs.contiguous()
        context.save_for_backward(inputs, weight)
        context.epsilon = epsilon
        outputs = torch.empty_like(inputs)
        kernels.call("rms_norm", inputs, weight, outputs, *inputs.shape, epsilon)
        return outputs

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight = context.saved_tensors
        gradient = torch.empty_like(inputs)
        kernels.call("rms_norm_backward", inputs, weight, slope.contiguous(), gradient, *inputs.shape, context.epsilon)
        return gradient, None, None


class Rotate(kernels.Operation):
    """Turns [tokens, heads, size], in which each token is contiguous, by `cos` and `sin` on [1, tokens, size]."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.angles = (cos.contiguous(), sin.contiguous())
        return _rotate(inputs, context.angles, direction=1.0)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return _rotate(slope.contiguous(), context.angles, direction=-1.0), None, None


def _rotate(inputs: Tensor, angles: tuple[Tensor, Tensor], direction: float) -> Tensor:
    outputs = inputs.new_empty(inputs.shape)
    kernels.call("rotate", inputs, *angles, outputs, *inputs.shape, inputs.stride(0), direction)
    return outputs


class SwiGlu(kernels.Operation):
    """Takes [rows, the gate's outputs and then the up projection's], each of whole panels."""

    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        outputs = inputs.new_empty(len(inputs), inputs.shape[1] // 2)
        kernels.call("swiglu", inputs, outputs, *outputs.shape)
        return outputs

    @staticmethod
    def backward(context: Any, slope: Tensor) -> Tensor:
        (inputs,) = context.saved_tensors
        gradient = torch.empty_like(inputs)
        kernels.call("swiglu_backward", inputs, slope.contiguous(), gradient, *slope.shape)
        return gradient
