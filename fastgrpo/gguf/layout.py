"""How llama.cpp names and orders the weights of the architectures that we convert."""

import re
from typing import Any

import gguf
from torch import Tensor

from fastgrpo.core import UserError
from fastgrpo.core.shapes import head_size

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # transformers and llama.cpp call these by the same names
REMEDY = "Export with --format merged, and convert that with llama.cpp's own script."

# Of the names that the gguf package translates, those that these architectures use.
_MODULES = re.compile(
    r"lm_head|model\.(embed_tokens|norm)"
    r"|model\.layers\.\d+\.(self_attn\.[qkvo]_(proj|norm)|mlp\.(gate|up|down)_proj|(input|post_attention)_layernorm)"
)


def module_names(layers: int) -> dict[str, str]:
    """Return llama.cpp's name for each of transformers' module names."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, layers)  # Qwen3 has every module of the other two
    return {module: names[module] for module in names.mapping if _MODULES.fullmatch(module)}


def projection_names(layers: int) -> dict[str, str]:
    return {module: name for module, name in module_names(layers).items() if module.endswith("_proj")}


def to_gguf_rows(name: str, weights: Tensor, shape: Any) -> Tensor:
    """Reorder the rows of each head: llama.cpp's llama rotates neighbours, and transformers the two halves."""
    return _regroup(name, weights, shape, head=(2, head_size(shape) // 2))


def from_gguf_rows(name: str, weights: Tensor, shape: Any) -> Tensor:
    return _regroup(name, weights, shape, head=(head_size(shape) // 2, 2))


def check_architecture(name: str) -> None:
    if name not in ARCHITECTURES:
        raise UserError(f"GGUF is supported for the Llama, Qwen2 and Qwen3 architectures, and this model is {name}.")


def check_supported(shape: Any) -> None:
    """Refuse the settings that llama.cpp would pass over in silence, or fail on."""
    check_architecture(shape.model_type)
    head_width = head_size(shape) * shape.num_attention_heads
    lacking = {
        f"hidden_act={shape.hidden_act}": shape.hidden_act not in ("silu", "swish"),
        "sliding-window attention": "sliding_attention" in (getattr(shape, "layer_types", None) or ()),
        "attention_bias": shape.model_type == "qwen3" and shape.attention_bias,
        "this head_dim": shape.model_type == "qwen2" and head_width != shape.hidden_size,
    }
    for feature, applies in lacking.items():
        if applies:
            raise UserError(f"llama.cpp cannot run a {shape.model_type} model with {feature}.")


def _regroup(name: str, weights: Tensor, shape: Any, head: tuple[int, int]) -> Tensor:
    """Read each head's rows as a grid of the size `head`, and transpose it. Only Llama's queries and keys need it."""
    is_rotated = shape.model_type == "llama" and re.match(r"blk\.\d+\.attn_[qk]\.", name)
    return weights.unflatten(0, (-1, *head)).transpose(1, 2).reshape(weights.shape) if is_rotated else weights
