"""`python -m benchmarks.sweep`: a sweep of six settings against the six runs, as real commands."""

import json
import subprocess
import sys
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import typer
from tabulate import tabulate

from fastgrpo.evaluation.results import EvalResult
from fastgrpo.runs import RunFolder

# SmolLM2-135M learns to find who said what. In so few steps, the lowest rate hardly does.
RECIPE = "cpu-needle"
LISTS = {"train.learning_rate": ["1e-4", "3e-4", "1e-3"], "lora.alpha": ["8", "32"]}


def run(*arguments: str) -> tuple[float, str]:
    """Return the seconds that a command took, and what it printed."""
    started = time.perf_counter()
    finished = subprocess.run([sys.executable, "-m", "fastgrpo", *arguments], capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    return time.perf_counter() - started, finished.stdout


def held_out(folder: Path) -> str:
    [task] = EvalResult.load(RunFolder(folder).evaluation).tasks.values()
    return str(task.cells(task.headline)[task.columns.index("trained")])


def main(steps: int = 30, seed: int = 1, size: int = 200, output: Path | None = None) -> None:
    """`size` is the number of held-out problems. The runs are kept in `output`, which must be new."""
    shared = [f"--config={RECIPE}", f"--steps={steps}", f"--set=train.seed={seed}", f"--set=eval.size={size}"]
    with TemporaryDirectory() as scratch:
        folder = output or Path(scratch, "runs")
        folder.mkdir(parents=True)  # a finished run would take no time
        run("train", f"--config={RECIPE}", "--steps=1", "--set=eval.size=0", f"--output={scratch}/first")  # compiles

        lists = [f"--set={key}={','.join(values)}" for key, values in LISTS.items()]
        sweep_seconds, printed = run("sweep", *shared, *lists, f"--output={folder / 'sweep'}", "--json")
        result = json.loads(printed)
        standings = {tuple(each["values"].values()): each for each in result["settings"]}
        print(f"The sweep took {sweep_seconds:.0f} s.", flush=True)

        rows = []
        total = 0.0
        for number, values in enumerate(product(*LISTS.values()), 1):
            own = [f"--set={key}={value}" for key, value in zip(LISTS, values, strict=True)]
            seconds, _ = run("train", *shared, *own, f"--output={folder / str(number)}")
            total += seconds
            standing = standings[values]
            fate = f"{standing['outcome']} at step {standing['step']}"
            rows.append([*values, f"{seconds:.0f}", held_out(folder / str(number)), fate])

        print(tabulate(rows, [*LISTS, "seconds", "held out, 95% interval", "in the sweep"], disable_numparse=True))
        print(f"\nThe sweep's winner: {held_out(Path(result['winner']))} held out.")
        print(f"Six runs took {total:.0f} s, and the sweep {sweep_seconds:.0f} s: {sweep_seconds / total:.0%} of that.")


if __name__ == "__main__":
    typer.run(main)
