"""Attention in float32, over a prefix tree and over the cache. The kernels are the two *_attention.cpp files."""

from typing import Any

import torch
from torch import Tensor

from fastgrpo.backends import kernels


def takes(query: Tensor, value: Tensor) -> bool:
    """Return whether the kernels can attend with these tensors, which are on [1, heads, tokens, head size]."""
    is_float32 = query.dtype == value.dtype == torch.float32
    if not (query.is_cpu and is_float32 and query.shape[3] == value.shape[3]):
        return False
    return kernels.library() is not None and query.shape[3] % kernels.panel_width() == 0


def over_tree(query: Tensor, key: Tensor, value: Tensor, seen_by: Tensor, scale: float) -> Tensor:
    """Attend where each key is seen by the queries from `seen_by[0, key]` to `seen_by[1, key]`."""
    return _OverTree.run(query[0].transpose(0, 1), key[0], value[0], seen_by, float(scale))[None]


def over_cache(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, paths: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    """Write each row's key and value to the last node of its path, and attend over that path."""
    query, key, value = (part.transpose(1, 2).contiguous() for part in (query, key, value))
    output = torch.empty_like(query)
    key_heads, capacity, _, size = cache.shape
    sizes = (len(paths), paths.stride(0), capacity, query.shape[2], key_heads, size)
    is_bfloat16 = int(cache.dtype == torch.bfloat16)
    kernels.call(
        "cached_attention", query, key, value, output, cache, paths, lengths, *sizes, float(scale), is_bfloat16
    )
    return output


class _OverTree(kernels.Operation):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, seen_by: Tensor, scale: float) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        first, last = torch.nn.functional.pad(seen_by, (0, -key.shape[1] % kernels.panel_width()), value=-1)
        context.tree = (first, last, len(query), key.shape[1], query.shape[1], len(key), key.shape[2], scale)
        context.save_for_backward(query, key, value)
        output = torch.empty_like(query)
        kernels.call("tree_attention", query, key, value, output, *context.tree)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value = context.saved_tensors
        threads = torch.get_num_threads()
        query_gradient = torch.empty_like(query)
        shares = key.new_zeros(threads, 2, *key.shape)
        tensors = (query, key, value, gradient.contiguous(), query_gradient, shares)
        kernels.call("tree_attention_backward", *tensors, *context.tree, threads)
        key_gradient, value_gradient = shares.sum(0)
        return query_gradient, key_gradient, value_gradient, None, None
