"""The marks by which a recorded turn says whether it is taught, such as `weight: 0`."""

import json
from collections.abc import Mapping
from typing import Any

_WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")
_TEACHING = (*_WEIGHTS, "train", "training", "trainable")
# `mask: 1` means "taught" to some programs and "not taught" to others. The rest mark spans of a turn.
_UNREADABLE = ("mask", "train_detail", "training_detail")
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_OPPOSITE = {text: not truth for text, truth in _TRUTH.items()}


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
    """Return, for each of the turn's marks, whether it asks for the turn to be taught."""
    marks: dict[str, bool | None] = {}
    for key, value in turn.items():
        if value is None:
            continue
        if key in _TEACHING:
            marks[key] = _TRUTH.get(str(value).lower())
        elif key == "masked":
            marks[key] = _OPPOSITE.get(str(value).lower())
        elif key in _UNREADABLE:
            marks[key] = None
    return marks
