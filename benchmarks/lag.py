"""Sampling while learning against taking turns: the time of a step, and what the run learns.

Usage: python -m benchmarks.lag URL [--seeds 1 2 3] [--set KEY=VALUE ...]. The replica at URL runs the model of the
`cpu-needle` recipe, on other cores or cards than this command.
"""

import time
from argparse import ArgumentParser
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from tabulate import tabulate
from transformers import TrainerCallback

import fastgrpo
from fastgrpo.config.settings import parse_settings

_WARM_UP = 2  # steps that are not timed: the first compiles kernels, and has no batch to overlap with
_HEADERS = ["seed", "lag", "step (s)", "sampling (s)", "learning (s)", "step / the longer", "base", "trained"]


class Clock(TrainerCallback):
    """Notes when each step ends, so that whatever the run's own metrics leave out is counted."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.perf_counter())


def compare(seed: int, settings: dict[str, Any]) -> list[list[Any]]:
    """Return a row for each lag. Sampling and learning are timed at lag 0, where each has the machine to itself."""
    rows = []
    for lag in (0, 1):
        clock = Clock()
        own = {"train.seed": seed, "rollout.max_lag": lag, "eval.every": 0} | settings
        with TemporaryDirectory() as folder:
            result = fastgrpo.train("cpu-needle", output=folder, settings=own, callbacks=[clock])
        timed = result.metrics[_WARM_UP:]
        step = (clock.times[-1] - clock.times[_WARM_UP - 1]) / len(timed)
        if not lag:
            sampling = fmean(line["rollout_seconds"] for line in timed)
        learning = fmean(line["scoring_seconds"] + line["update_seconds"] for line in timed)
        tasks = list(result.evaluation.tasks.values()) if result.evaluation else []
        skills = [policy["lenient_accuracy"] for task in tasks for policy in (task.base, task.trained) if policy]
        rows.append([seed, lag, step, sampling, learning, step / max(sampling, learning), *skills])
    return rows


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    options = parser.parse_args()
    settings = {"rollout.servers": options.url} | parse_settings(options.assignments)
    for seed in options.seeds:
        print(tabulate(compare(seed, settings), _HEADERS, floatfmt=".3f"), flush=True)


if __name__ == "__main__":
    main()
