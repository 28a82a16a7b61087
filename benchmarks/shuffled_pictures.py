"""Shows whether a run on pictures has learnt to look: its gain on its held-out problems, with their pictures swapped.

Usage: python -m benchmarks.shuffled_pictures RUN...
"""

import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import fastgrpo
from fastgrpo.core.pictures import MARK
from fastgrpo.problems import open_mix
from fastgrpo.runs import RunFolder


def shuffled_rows(run: Path) -> list[dict[str, object]]:
    """Return the run's held-out problems, each with the pictures of another."""
    config = RunFolder(run).load_config()
    with open_mix(config) as mix:
        [task] = mix.tasks.values()
        problems = task.held_out("eval", config.eval.size)
    random.Random(0).shuffle(problems)
    rows: list[dict[str, object]] = []
    for problem, other in zip(problems, problems[1:] + problems[:1], strict=True):
        images = [picture.open() for picture in other.pictures]
        rows.append({"question": MARK.sub("", problem.question), "images": images, "answer": problem.answer})
    return rows


def main(runs: list[Path]) -> None:
    for run in runs:
        rows = shuffled_rows(run)
        extract = RunFolder(run).load_config().task.extract
        task = {"name": "shuffled", "data": rows, "held_out": len(rows), "extract": extract}
        with TemporaryDirectory() as folder:
            print(run, fastgrpo.evaluate(run, task=task, output=folder), sep="\n", flush=True)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
