"""`python -m benchmarks.ten_intents DIR`: the `cpu-banking77` recipe on ten of the intents, under their own names.

DIR holds PolyAI's train.csv and test.csv. The ten are every eighth intent, in alphabetical order.
"""

import csv
from pathlib import Path
from typing import Annotated

import typer

import fastgrpo
from fastgrpo.config import load_config
from fastgrpo.config.settings import parse_settings

RECIPE = "cpu-banking77"
STEPS = 15


def main(
    folder: Path,
    output: Path = Path("outputs/ten_intents"),
    change: Annotated[list[str] | None, typer.Option("--set", help="KEY=VALUE")] = None,
) -> None:
    instruction, _, names = str(load_config(RECIPE).prompt.system).partition(": ")
    intents = names.split(", ")[::8]
    settings = {"prompt.system": f"{instruction}: {', '.join(intents)}", "train.steps": STEPS}
    for key, name in {"task.data": "train.csv", "task.eval_data": "test.csv"}.items():
        with (folder / name).open(newline="", encoding="utf-8") as file:
            settings[key] = [row for row in csv.DictReader(file) if row["category"] in intents]
    print(fastgrpo.train(RECIPE, output=output, settings=settings | parse_settings(change or [])).evaluation)


if __name__ == "__main__":
    typer.run(main)
