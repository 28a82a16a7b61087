"""A decoder layer's pass over one new token in each row, as one call. The kernel is decode_layer.cpp."""

from collections.abc import Sequence
from ctypes import Structure, c_double, c_long, c_void_p
from typing import Any

import torch
from torch import Tensor

from fastgrpo.backends import kernels
from fastgrpo.backends.kernels.linear import Product


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Linear(Structure):
    _fields_ = (*_fields(c_void_p, "weight down up bias"), *_fields(c_long, "inputs outputs rank rounds"))


class _Layer(Structure):
    _fields_ = (
        *_fields(_Linear, "qkv out gate_up down"),
        *_fields(c_void_p, "first_norm second_norm query_norm key_norm"),
        *_fields(c_long, "heads key_heads size"),
        *_fields(c_double, "epsilon attention_scale residual_scale"),
    )


class DecodeLayer:
    """Holds the addresses of a layer's weights and of its four products' packed ones, so those must outlive it."""

    def __init__(self, layer: Any, products: Sequence[Product], norms: Sequence[Any]) -> None:
        attention = layer.self_attn
        self._layer = _Layer(
            *map(_linear, products),
            *(norm.weight.data_ptr() for norm in norms),
            heads=attention.config.num_attention_heads,
            key_heads=attention.config.num_key_value_heads,
            size=attention.head_dim,
            epsilon=norms[0].variance_epsilon,
            attention_scale=attention.scaling,
            residual_scale=getattr(layer, "residual_multiplier", 1),
        )

    def __call__(
        self, hidden: Tensor, angles: tuple[Tensor, Tensor], cache: Tensor, paths: Tensor, lengths: Tensor
    ) -> Tensor:
        """Return the layer's output, and write each row's key and value to the last node of its path."""
        output = hidden.clone(memory_format=torch.contiguous_format)
        cos, sin = (part.contiguous() for part in angles)
        sizes = (len(paths), paths.stride(0), cache.shape[1], int(cache.dtype == torch.bfloat16))
        kernels.call("decode_layer", self._layer, output, cos, sin, cache, paths, lengths, *sizes)
        return output


def _linear(product: Product) -> _Linear:
    frozen = product.frozen
    down, up = product.forward_factors or (None, None)
    addresses = (None if part is None else part.data_ptr() for part in (frozen.forward, down, up, frozen.bias))
    return _Linear(*addresses, frozen.inputs, sum(frozen.widths), product.rank, frozen.rounds)
