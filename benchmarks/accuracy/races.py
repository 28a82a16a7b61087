"""The races: what is learnt, to which accuracy, and with which settings."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

RECIPE = "cpu-needle"
"""The release takes its own recipe of this name, and the peers take this checkout's."""
RELEASE = "76c334b"
TARGET = 0.6
SEEDS = (1, 2, 3)
PATIENCE = 8
"""A run is given up after this many times what fastgrpo took with the same seed."""

Settings = dict[str, Any]


def _needle(_: Path) -> Settings:
    return {"eval.every": 5}


def _counting(folder: Path) -> Settings:
    """List 10 or 11 numbers of three digits. A right completion has 51 or 56 tokens."""
    rows = (
        {
            "prompt": f"List every number from {first} to {first + count - 1}, separated by commas.",
            "answer": ", ".join(map(str, range(first, first + count))),
        }
        for first in range(100, 980)
        for count in (10, 11)
    )
    (data := folder / "counting.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    # A reward for the tags alone can teach the model to close them at once, and then it never counts.
    task = {"task.data": str(data), "task.format_weight": 0}
    return task | {"rollout.max_tokens": 64, "eval.every": 2, "eval.validation_size": 50}


RACES: dict[str, Callable[[Path], Settings]] = {"needle": _needle, "counting": _counting}
"""What each race changes in the recipe, given a folder for its data."""
