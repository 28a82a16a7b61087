"""Reads what a game's `reset` and `step` return, and says whether the game was won."""

import math
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

from fastgrpo.config import TaskConfig
from fastgrpo.core import RunError, UserError

SUCCESS_KEYS = ("success", "is_success", "won")

_ROUNDING = 1e-6


class Move:
    """What one step gave. Raises `RunError` if that breaks Gymnasium's contract."""

    def __init__(self, result: Any) -> None:
        if not (isinstance(result, tuple | list) and len(result) == 5):
            wanted = "(text, reward, terminated, truncated, info)"
            raise RunError(f"The environment's step should return {wanted}, not {_shown(result)}.")
        text, reward, terminated, truncated, info = result
        self.terminated = _flag(terminated, "terminated")
        self.is_last = _flag(truncated, "truncated") or self.terminated
        if not isinstance(info, Mapping | None):
            raise RunError(f"The environment's step gave the info {_shown(info)}, not a dict.")
        if not (self.is_last or isinstance(text, str)):  # nobody reads the last one
            raise RunError(f"The environment's step gave the observation {_shown(text)}, not text.")
        self.info: Mapping[str, Any] = info or {}
        self.text = "" if self.is_last else _with_suffix(text, self.info)
        self.reward = read_reward(reward, "step") or 0.0

    def wins(self, total: float, success_reward: float) -> bool:
        """Return whether a game that ends with this move is won. `total` is the sum of all its rewards."""
        flags = {key: self.info[key] for key in SUCCESS_KEYS if self.info.get(key) is not None}
        won = flags.get("won")
        if isinstance(won, str | Real) and won not in (0, 1):
            del flags["won"]  # it names the winner, or counts the winnings
        said = [_flag(value, f'info["{key}"]') for key, value in flags.items()]
        if said:
            return all(said)
        if success_reward <= 0:  # each move has a cost, so the last one alone says nothing
            return self.terminated and total >= success_reward - _ROUNDING
        is_users_score = success_reward != TaskConfig.model_fields["success_reward"].default
        if self.reward < 0 or (self.reward == 0 and not is_users_score):
            return False  # whatever it paid on the way
        return self.terminated and max(self.reward, total) >= success_reward - _ROUNDING


def read_opening(result: Any) -> str:
    """Return the text that a game's `reset` gave."""
    match result:
        case [str() as text, Mapping() | None as info]:
            return _with_suffix(text, info or {})
    raise UserError(f"The environment's reset should return (text, info) with a dict as info, not {_shown(result)}.")


def read_reward(value: Any, method: str) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if math.isfinite(value):
            return float(value)
    raise RunError(f"The environment's {method} gave the reward {_shown(value)}, not a finite number.")


def _flag(value: Any, name: str) -> bool:
    """Read a boolean. Those of numpy and torch count, and so do 0 and 1."""
    with suppress(ValueError, RuntimeError):  # an array with several values
        if value is None or value in (0, 1):
            return bool(value)
    raise RunError(f"The environment's step gave {_shown(value)} as {name}, not True or False.")


def _with_suffix(text: str, info: Mapping[str, Any]) -> str:
    """Add the board, which GEM's games give apart, as a suffix."""
    suffix = info.get("suffix")
    return f"{text}\n{suffix}" if isinstance(suffix, str) and suffix else text


def _shown(value: Any) -> str:
    return " ".join(repr(value).split())[:80]
