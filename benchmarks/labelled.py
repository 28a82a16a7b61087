"""`python -m benchmarks.labelled train.csv`: `fastgrpo probe` on a raw CSV, and then the command that it prints.

The file is PolyAI's BANKING77, of which every eighth intent is taken, in alphabetical order.
"""

import csv
import json
import subprocess
import time
from pathlib import Path
from typing import Annotated

import typer

from fastgrpo.core import console


def main(
    file: Path,
    output: Path = Path("outputs/labelled"),
    change: Annotated[list[str] | None, typer.Option("--set", help="KEY=VALUE")] = None,
) -> None:
    output.mkdir(parents=True)
    with file.open(newline="", encoding="utf-8") as source:
        header, *rows = csv.reader(source)
    intents = sorted({intent for _, intent in rows}, key=str.casefold)[::8]
    with (output / "intents.csv").open("w", newline="", encoding="utf-8") as target:
        csv.writer(target).writerows([header, *(row for row in rows if row[1] in intents)])

    started = time.monotonic()
    probe = [console.program(), "probe", "--task", "intents.csv", "--json", *(f"--set={each}" for each in change or ())]
    command = json.loads(subprocess.check_output(probe, cwd=output))["command"]
    probed = time.monotonic()
    print(command, flush=True)
    subprocess.run(command, shell=True, cwd=output, check=True)
    ended = time.monotonic()
    print(f"The probe took {(probed - started) / 60:.1f} minutes, and its command {(ended - probed) / 60:.1f}.")


if __name__ == "__main__":
    typer.run(main)
