"""The races: what is learnt, to which accuracy, and with which settings."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

RECIPE = "cpu-needle"
"""The release takes its own recipe of this name, and the peers take this checkout's."""
RELEASE = "76c334b"
SEEDS = (1, 2, 3)
PATIENCE = 8
"""A run is given up after this many times what fastgrpo took with the same seed."""

Settings = dict[str, Any]


@dataclass(frozen=True)
class Race:
    target: float
    settings: Callable[[Path], Settings]
    """What it changes in the recipe, given a folder for its data."""


def _needle(_: Path) -> Settings:
    return {"eval.every": 5}


def _counting(folder: Path) -> Settings:
    """List 10 to 16 numbers of three digits. A right completion has 51 to 81 tokens."""
    rows = (
        {
            "prompt": f"List every number from {first} to {first + count - 1}, separated by commas.",
            "answer": ", ".join(map(str, range(first, first + count))),
        }
        for first in range(100, 980)
        for count in range(10, 17)
    )
    (data := folder / "counting.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return {
        "task.data": str(data),
        # A reward for the tags alone can teach the model to close them at once, and then it never counts.
        "task.format_weight": 0,
        "rollout.prompts_per_step": 2,
        "rollout.num_generations": 8,
        "rollout.max_tokens": 96,
        "train.steps": 48,
        "train.learning_rate": 3e-4,
        "train.schedule": "constant",
        "eval.every": 4,
        "eval.validation_size": 50,
        "eval.size": 50,
    }


RACES = {"needle": Race(0.6, _needle), "counting": Race(0.9, _counting)}
