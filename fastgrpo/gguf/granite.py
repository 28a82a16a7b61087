"""A dense Granite model is a Llama with four multipliers, which can be folded into its weights."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from fastgrpo.core.shapes import head_size

# What the two configs have in common.
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_POSITIONS = ("max_position_embeddings", "rope_parameters")
_SHARED = (*_SIZES, *_POSITIONS, "hidden_act", "rms_norm_eps", "attention_bias", "tie_word_embeddings")


def is_dense(shape: Any) -> bool:
    """Return whether the model is Granite 3, or Granite 4 without Mamba layers and experts."""
    if shape.model_type != "granitemoehybrid":
        return shape.model_type == "granite"
    is_plain = all("attention" in kind and "linear" not in kind for kind in shape.layer_types)
    return is_plain and not shape.num_local_experts and shape.position_embedding_type == "rope"


def llama_shape(shape: Any) -> Any:
    width = getattr(shape, "shared_intermediate_size", shape.intermediate_size)
    own = {"intermediate_size": width, "head_dim": head_size(shape), "mlp_bias": getattr(shape, "mlp_bias", False)}
    return LlamaConfig(**{name: getattr(shape, name) for name in _SHARED}, **own)


def as_llama(model: Any) -> Any:
    """Return the Llama that computes the same. It takes over the model's tensors."""
    shape = model.config
    factors = {
        "embed_tokens": shape.embedding_multiplier,
        "q_proj": shape.attention_multiplier * head_size(shape) ** 0.5,
        "o_proj": shape.residual_multiplier,
        "down_proj": shape.residual_multiplier,
        # A tied head grows with the embeddings, and the last norm makes up for that.
        "norm": 1 / shape.logits_scaling / (shape.embedding_multiplier if shape.tie_word_embeddings else 1),
    }
    weights: dict[str, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
        if "shared_mlp.input_linear" in name:
            halves = (name.replace("shared_mlp.input_linear", f"mlp.{half}_proj") for half in ("gate", "up"))
            weights |= dict(zip(halves, parameter.data.chunk(2), strict=True))
        else:
            weights[name] = parameter.data.mul_(factors.get(name.split(".")[-2], 1))
    with torch.device("meta"):
        llama = AutoModelForCausalLM.from_config(llama_shape(shape))
    llama.load_state_dict(weights, strict=False, assign=True)
    llama.tie_weights()
    return llama
