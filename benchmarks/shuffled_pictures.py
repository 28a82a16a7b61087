"""Shows whether a run's gain comes from looking: it must vanish once each problem has another problem's pictures.

Usage: python -m benchmarks.shuffled_pictures RUN. It evaluates the run on such problems, and then trains anew on them.
"""

import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fastgrpo
from fastgrpo.core.pictures import MARK
from fastgrpo.core.records import Problem
from fastgrpo.problems import open_mix
from fastgrpo.runs import RunFolder


def with_other_pictures(problems: list[Problem]) -> list[dict[str, Any]]:
    problems = random.Random(0).sample(problems, len(problems))
    rows = []
    for problem, other in zip(problems, problems[1:] + problems[:1], strict=True):
        images = [picture.source for picture in other.pictures]
        rows.append({"question": MARK.sub("", problem.question), "images": images, "answer": problem.answer})
    return rows


def main(run: RunFolder) -> None:
    config = run.load_config()
    with open_mix(config) as mix:
        [task] = mix.tasks.values()
        held_out = task.held_out("eval", config.eval.size)
        training = [task.next_problem() for _ in range(config.train.steps * config.rollout.prompts_per_step)]
    data = {"data": with_other_pictures(training), "eval_data": with_other_pictures(held_out)}
    shuffled = {"name": "shuffled", "held_out": 0, "extract": config.task.extract, **data}
    with TemporaryDirectory() as folder:
        print("The run itself:", fastgrpo.evaluate(run.path, task=shuffled, output=folder), sep="\n", flush=True)
        again = fastgrpo.train(run.config, task=shuffled, output=Path(folder, "run"))
        print("A run that was trained so:", again.evaluation, sep="\n")


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])))
