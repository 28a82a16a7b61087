"""`fastgrpo sweep`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fastgrpo.cli.options import ConfigOption, JsonOption, ModelOption, TaskOption, TrustOption
from fastgrpo.core import console

if TYPE_CHECKING:
    from fastgrpo.config import Config

_SET_HELP = "A config key's values to try, such as lora.rank=8,16, or its one value for all trials. Repeatable."


def sweep(
    config: ConfigOption = None,
    task: TaskOption = None,
    model: ModelOption = None,
    output: Annotated[Path | None, Option(metavar="DIR", help="For the trials. [default: outputs/TASK-sweep]")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Optimiser steps of a whole trial.")] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=A,B", help=_SET_HELP)] = None,
    seeds: Annotated[list[str] | None, Option(metavar="N,...", help="Rank settings by their mean over these.")] = None,
    restart: Annotated[bool, Option("--restart", help="Set the folder's sweep aside, and start anew.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and list the trials; load no weights.")] = False,
    as_json: JsonOption = False,
    trust: TrustOption = False,
) -> None:
    """Try lists of settings on one loaded model, drop the laggards early, and evaluate the winner."""
    from fastgrpo import api
    from fastgrpo.sweep.grid import parse_grid
    from fastgrpo.sweep.halving import run_sweep
    from fastgrpo.sweep.plan import plan_sweep
    from fastgrpo.sweep.results import describe_plan

    def planner(settings: Mapping[str, Any], folder: Path | None) -> "Config":
        return api.plan_training(config, task, model, folder, steps, settings, folder is None, trust)[0]

    options = []
    for name, value in {"--config": config, "--task": task, "--model": model, "--steps": steps}.items():
        if value is not None:
            options += [name, str(value)]
    if trust:
        options.append("--trust-remote-code")
    grid = parse_grid(assignments or [], seeds or [])

    with console.stdout_to_stderr():
        plan = plan_sweep(planner, options, grid, output and output.expanduser(), restart)
        result = None if dry_run else run_sweep(plan)
    if result is None:
        print(describe_plan(plan, as_json))
    else:
        print(result.to_json() if as_json else result)
