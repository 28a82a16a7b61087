"""`python -m benchmarks.curriculum`: the curriculum against fixed difficulty, for the same wall time."""

import time
from tempfile import TemporaryDirectory
from typing import Any

import typer
from transformers import TrainerCallback

import fastgrpo

# The problems of the final figure, and the only ones that the fixed run trains on.
TARGET = {"min_terms": 2, "max_terms": 3, "min_digits": 1, "max_digits": 2}


class Deadline(TrainerCallback):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._end = time.monotonic() + self._seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop = time.monotonic() >= self._end


def main(curriculum: bool = False, seed: int = 1, seconds: float = 240) -> None:
    with TemporaryDirectory() as folder:
        run = fastgrpo.train(
            "cpu",
            task={"name": "chain_sum", "params": TARGET, "curriculum": curriculum},
            output=folder,
            steps=10_000,
            settings={"train.seed": seed, "train.schedule": "constant", "train.warmup": 3, "eval.every": 0},
            callbacks=[Deadline(seconds)],
        )
    signal = sum(step["signal"] for step in run.metrics) / len(run.metrics)
    levels = sorted({int(step["level"]) for step in run.metrics if "level" in step})
    print(f"{len(run.metrics)} steps, {signal:.0%} of groups with signal, levels {levels}\n{run.evaluation}")


if __name__ == "__main__":
    typer.run(main)
