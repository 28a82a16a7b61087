"""What `fastgrpo tasks` prints: the catalog, or one task's params, levels and problems."""

import json
import math
import textwrap
from dataclasses import asdict
from itertools import groupby

from fastgrpo.config import Config, TaskConfig, algorithms, presets
from fastgrpo.core import console
from fastgrpo.core.secrets import without_known
from fastgrpo.evaluation.plan import final_size
from fastgrpo.gym import Gym
from fastgrpo.problems import Mix, open_mix, with_epochs_as_steps
from fastgrpo.problems.task import Split
from fastgrpo.rewards.matching import Reference

_SAMPLES = 3
_WIDTH = 100


def print_task(config: Config, split: Split, size: int | None, as_json: bool) -> None:
    with console.stdout_to_stderr(), open_mix(config) as mix:  # a user's reward may print
        if size is None:
            size = _full_size(config, mix, split) if as_json else _SAMPLES
        if split == "train":
            problems = [mix.next_problem() for _ in range(size)]
        else:
            problems = [problem for task in mix.tasks.values() for problem in task.held_out(split, size)]
    if as_json:
        for problem in problems:
            print(json.dumps({"task": problem.task, "question": problem.question, "answer": problem.answer}))
        return
    with Gym() as gym:
        for part in config.task.parts:
            _print_details(gym, part)
    for number, problem in enumerate(problems, 1):
        _show(f"--- {split} problem {number}, {problem.task}\n{problem.question.strip()}")
        _show("(no reference answer)" if problem.answer is None else f"answer: {problem.answer}")
        if isinstance(problem.reference, Reference):
            for other in problem.reference.texts[1:]:
                _show(f"also right: {other}")


def _show(text: str) -> None:
    print(console.printable(without_known(text)))


def _full_size(config: Config, mix: Mix, split: Split) -> int:
    """Count the problems that a run takes from the split, up to one pass over a finite task."""
    if split == "eval":
        return final_size(config)
    if split == "validation":
        return min(final_size(config), config.eval.validation_size)
    train = with_epochs_as_steps(config, mix).train
    batches = math.ceil(train.steps / algorithms.resolve(train).updates_per_batch)
    drawn = batches * config.rollout.prompts_drawn
    first, *others = mix.tasks.values()
    return drawn if others else min(drawn, first.epoch_size or drawn)


def print_catalog(as_json: bool) -> None:
    with Gym() as gym:
        catalog = sorted(gym.catalog(), key=lambda task: (task.category, task.name))
    if as_json:
        print("\n".join(json.dumps(asdict(task)) for task in catalog))
        return
    for category, group in groupby(catalog, lambda task: task.category):
        print(category)
        for task in group:
            print(f"  {task.name:26}{task.summary}")
    names = textwrap.fill(", ".join(presets.shipped("tasks")), _WIDTH)
    print("presets", textwrap.indent(names, "  "), sep="\n")


def _print_details(gym: Gym, part: TaskConfig) -> None:
    if part.is_seeded:
        _show(f"{part.title}: episodes of {part.environment or part.environment_factory}\n")
        return
    if part.data:
        _show(f"{part.title}: the problems in {part.data}\n")
        return
    info = gym.describe(part.name)
    _show(f"{part.title} ({info.category}): {info.summary}\n")
    print("params:" if info.params else "It has no params.")
    for key, default in info.params.items():
        value = part.params.get(key, default)
        note = "" if value == default else f"  # default: {json.dumps(default)}"
        _show(f"  {key}: {json.dumps(value)}{note}")
    levels = gym.levels(part.name, part.params)
    print("\nlevels, for task.curriculum:" if levels else "\nIt has no levels.")
    for number, level in enumerate(levels):
        changing = {key: value for key, value in level.items() if any(other.get(key) != value for other in levels)}
        _show(f"  level {number}: {json.dumps(changing or level)}")
    print()
