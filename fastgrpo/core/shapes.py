"""What a model's transformers config implies without always stating it."""

from typing import Any


def head_size(shape: Any) -> int:
    return getattr(shape, "head_dim", None) or shape.hidden_size // shape.num_attention_heads


def longer_context(shape: Any, context: int, room: int) -> int:
    """Return `context` plus `room` tokens, as far as the model's positions go."""
    limits = [context + room, getattr(shape, "max_position_embeddings", None)]
    rope = getattr(shape, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and context <= rope["original_max_position_embeddings"]:
        # In a longer context, vLLM gives even short rows the other frequencies, and the trainer does not.
        limits.append(rope["original_max_position_embeddings"])
    return min(limit for limit in limits if limit)


def attention_window(shape: Any) -> int | None:
    return getattr(shape, "sliding_window", None) or getattr(shape, "attention_chunk_size", None)


def attends_to_everything(shape: Any, context: int) -> bool:
    """Return whether tokens meet only in attention and each sees all before it, so a mask can part rows."""
    window = attention_window(shape)
    other_layers = set(getattr(shape, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    return not other_layers and not (window and window < context)


def cached_per_token(shape: Any) -> int:
    """Return how many numbers a token's keys and values hold in all layers: none without attention heads."""
    heads = getattr(shape, "num_key_value_heads", None) or getattr(shape, "num_attention_heads", 0)
    return 2 * shape.num_hidden_layers * heads * head_size(shape) if heads else 0
