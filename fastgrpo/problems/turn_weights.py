"""The marks by which a recorded turn says whether it is taught, such as `weight: 0`."""

import json
from collections.abc import Mapping
from typing import Any

_WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
# For each mark, whether each of its values asks for the turn to be taught.
_MEANINGS: dict[str, dict[str, bool]] = {
    **dict.fromkeys([*_WEIGHTS, "train", "training", "trainable"], _TRUTH),
    "masked": {text: not truth for text, truth in _TRUTH.items()},
    # `mask: 1` means "taught" to some programs and "not taught" to others. The rest mark spans of a turn.
    **{key: {} for key in ("mask", "train_detail", "training_detail")},
}


def is_muted(turn: Mapping[str, Any]) -> bool:
    """Return whether the turn is marked as context alone."""
    return False in _marks(turn).values()


def is_marked_as_taught(turn: Mapping[str, Any]) -> bool:
    return set(_marks(turn).values()) == {True}


def unreadable_mark(turn: Mapping[str, Any]) -> str | None:
    """Return, as it is written, the first mark that says neither "all of the turn" nor "none of it"."""
    for key, is_taught in _marks(turn).items():
        if is_taught is None:
            return f"{key}: {json.dumps(turn[key], default=str):.40}"
    return None


def _marks(turn: Mapping[str, Any]) -> dict[str, bool | None]:
    keys = [key for key, value in turn.items() if key in _MEANINGS and value is not None]
    return {key: _MEANINGS[key].get(str(turn[key]).lower()) for key in keys}
