import json
import textwrap
from dataclasses import asdict
from enum import StrEnum
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from fastgrpo.cli.options import ConfigOption, JsonOption, SetOption

if TYPE_CHECKING:
    from fastgrpo.config import Config
    from fastgrpo.problems.mix import Mix
    from fastgrpo.records import Problem


class Split(StrEnum):
    train = "train"
    eval = "eval"
    validation = "validation"


def tasks(
    name: Annotated[str | None, typer.Argument(help="A task, a preset in tasks/, or a YAML file.")] = None,
    split: Annotated[Split, typer.Option(help="Whose problems to print.")] = Split.train,
    size: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many; per task, if held out.")
    ] = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the tasks, or show one task's params, levels and problems."""
    from fastgrpo.config import load_config
    from fastgrpo.config.layers import parse_settings
    from fastgrpo.problems.mix import open_mix

    if name is None:
        _print_catalog(as_json)
        return
    resolved = load_config(config, name, parse_settings(assignments or []))
    with open_mix(resolved) as mix:
        problems = _problems(mix, split, size or (_whole(resolved, split) if as_json else 3))
    if as_json:
        for problem in problems:
            print(json.dumps({"task": problem.task, "question": problem.question, "answer": problem.answer}))
        return
    _print_details(resolved)
    for problem in problems:
        print(
            f"\n{problem.question.strip()}\n  answer: {'any that is valid' if problem.answer is None else problem.answer}"
        )


def _whole(config: "Config", split: Split) -> int:
    if split is Split.train:
        return config.task.size or config.train.steps * config.rollout.prompts_per_step
    return config.eval.size if split is Split.eval else min(config.eval.size, config.eval.validation_size)


def _problems(mix: "Mix", split: Split, size: int) -> list["Problem"]:
    if split is Split.train:
        return [mix.next_problem() for _ in range(size)]
    return [problem for task in mix.tasks.values() for problem in task.held_out(split.value, size)]


def _print_catalog(as_json: bool) -> None:
    from fastgrpo.config import presets
    from fastgrpo.gym import Gym

    with Gym() as gym:
        catalog = sorted(gym.catalog(), key=lambda task: (task.category, task.name))
    if as_json:
        print("\n".join(json.dumps(asdict(task)) for task in catalog))
        return
    listings = {
        category: [task.name for task in group] for category, group in groupby(catalog, lambda t: t.category)
    }
    for heading, names in {**listings, "presets": list(presets.shipped("tasks"))}.items():
        print(heading, textwrap.indent(textwrap.fill(", ".join(names), 96), "  "), sep="\n")


def _print_details(config: "Config") -> None:
    from tabulate import tabulate

    from fastgrpo.gym import Gym

    with Gym() as gym:
        catalog = {task.name: task for task in gym.catalog()}
        for part in config.task.parts:
            if info := catalog.get(part.name):
                print(f"{part.title} ({info.category}): {info.summary}\n")
                params = [
                    [key, json.dumps(part.params.get(key, default))] for key, default in info.params.items()
                ]
                print(tabulate(params, ["param", "value"], disable_numparse=True))
                levels = gym.levels(part.name, part.params)
                for number, level in enumerate(levels):
                    moving = {
                        key: v for key, v in level.items() if any(other.get(key) != v for other in levels)
                    }
                    print("\n" * (number == 0) + f"level {number}: {json.dumps(moving)}")
