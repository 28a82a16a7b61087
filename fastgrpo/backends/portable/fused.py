"""The decoder layer of Llama and its relatives, as a dozen calls to our kernels, or one when decoding."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor

from fastgrpo.backends import kernels
from fastgrpo.backends.kernels.decode_layer import DecodeLayer
from fastgrpo.backends.kernels.linear import Product
from fastgrpo.backends.kernels.pointwise import RmsNorm, Rotate, SwiGlu
from fastgrpo.backends.portable.cache import CachedAttention
from fastgrpo.backends.portable.tree import Attend

# By transformers' name. The tests compare each of them with its own forward and backward pass.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "granite", "granitemoehybrid")


def is_fusable(layer: Any) -> bool:
    """Return whether `FusedLayer` computes what this module does, given products for its projections."""
    kind = type(layer)
    is_known = kind.__module__ in (f"transformers.models.{name}.modeling_{name}" for name in FAMILIES)
    if not (is_known and kind.__name__.endswith("DecoderLayer") and layer.self_attn):
        return False
    config = layer.self_attn.config
    has_rotary_positions = getattr(config, "position_embedding_type", "rope") == "rope"
    if config.hidden_act != "silu" or not has_rotary_positions or getattr(layer, "has_experts", False):
        return False
    norms = norms_of(layer)
    are_plain = all(type(norm).__module__ == kind.__module__ and not norm.weight.requires_grad for norm in norms)
    [last] = projections_of(layer)[-1]
    return are_plain and getattr(last, "in_features", 1) % kernels.panel_width() == 0


def norms_of(layer: Any) -> list[Any]:
    """Return the layer's two norms, and then any of its queries and keys."""
    attention = layer.self_attn
    of_heads = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
    return [layer.input_layernorm, layer.post_attention_layernorm, *of_heads]


def projections_of(layer: Any) -> list[list[Any]]:
    """Return the layer's projections in four groups, each of which reads one input."""
    attention = layer.self_attn
    groups = [[attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]]
    if hasattr(layer, "shared_mlp"):
        return [*groups, [layer.shared_mlp.input_linear], [layer.shared_mlp.output_linear]]
    return [*groups, [layer.mlp.gate_proj, layer.mlp.up_proj], [layer.mlp.down_proj]]


class FusedLayer:
    """Stands in for a layer's forward method, given a product for each group of its projections."""

    def __init__(self, layer: Any, products: list[Product]) -> None:
        self._layer, self._products = layer, products
        self._qkv, self._out, self._gate_up, self._down = products
        first, second, *self._head_norms = norms_of(layer)
        self._first_norm, self._second_norm = _norm(first), _norm(second)
        self._residual_scale = getattr(layer, "residual_multiplier", 1)
        attention = self._attention = layer.self_attn
        self._heads = [attention.config.num_attention_heads, *[attention.config.num_key_value_heads] * 2]

    def __call__(
        self, hidden_states: Tensor, *, position_embeddings: tuple[Tensor, Tensor], attend: Attend, **_: Any
    ) -> Tensor:
        if isinstance(attend, CachedAttention) and self._decode:
            cache = attend.store[self._attention.layer_idx]
            return self._decode(hidden_states, position_embeddings, cache, attend.paths, attend.lengths)
        hidden = hidden_states[0]
        attended = self._attend(self._first_norm(hidden), position_embeddings, attend)
        hidden = hidden.add(self._out(attended), alpha=self._residual_scale)
        activated = SwiGlu.run(self._gate_up(self._second_norm(hidden)))
        return hidden.add(self._down(activated), alpha=self._residual_scale)[None]

    @cached_property
    def _decode(self) -> DecodeLayer | None:
        widths = (self._attention.head_dim, self._attention.config.hidden_size)
        are_whole_panels = all(width % kernels.panel_width() == 0 for width in widths)
        return DecodeLayer(self._layer, self._products, norms_of(self._layer)) if are_whole_panels else None

    def _attend(self, hidden: Tensor, angles: tuple[Tensor, Tensor], attend: Attend) -> Tensor:
        attention = self._attention
        query, key, value = self._qkv(hidden).view(len(hidden), -1, attention.head_dim).split_with_sizes(self._heads, 1)
        if self._head_norms:
            query, key = self._head_norms[0](query).contiguous(), self._head_norms[1](key).contiguous()
        parts = (Rotate.run(query, *angles), Rotate.run(key, *angles), value)
        query, key, value = (part[None].transpose(1, 2) for part in parts)
        return attend(attention.layer_idx, query, key, value, attention.scaling).reshape(len(hidden), -1)


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    weight, epsilon = module.weight, float(module.variance_epsilon)
    return lambda hidden: RmsNorm.run(hidden, weight, epsilon)
