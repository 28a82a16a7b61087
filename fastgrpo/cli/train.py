"""`fastgrpo train`: in this process, or on several cards."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from fastgrpo.cli.options import ConfigOption, ModelOption, SetOption, TaskOption, TrustOption, parsed
from fastgrpo.core import UserError, clock, console, ranks

if TYPE_CHECKING:
    from fastgrpo.config import Config

log = logging.getLogger(__name__)


@clock.timing_command()
def train(
    config: ConfigOption = None,
    task: TaskOption = None,
    model: ModelOption = None,
    output: Annotated[Path | None, Option(metavar="DIR", help="The run folder. [default: outputs/TASK]")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Optimiser steps.")] = None,
    assignments: SetOption = None,
    restart: Annotated[bool, Option("--restart", help="Set the folder's run aside, and start anew.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the config, a prompt and a memory estimate; load no weights.")
    ] = False,
    trust: TrustOption = False,
    gpus: Annotated[int, Option(metavar="N", min=1, help="Cards to divide between sampling and learning.")] = 1,
    replicas: Annotated[
        int | None, Option(metavar="N", min=0, help="With --gpus: vLLM replicas. [default: two thirds of the cards]")
    ] = None,
) -> None:
    """Train, then compare base and trained on held-out problems."""
    from fastgrpo import api

    if replicas and gpus == 1:
        raise UserError("--replicas needs --gpus 2 or more.")
    settings = parsed(assignments)
    resolved, folder = api.plan_training(config, task, model, output, steps, settings, restart, trust)

    if gpus > 1:
        from fastgrpo.launch.plan import plan_launch
        from fastgrpo.launch.processes import check_machine, run_launch

        def planner(more: dict[str, Any]) -> "Config":
            return api.plan_training(config, task, model, folder, steps, settings | more, restart, trust)[0]

        with console.stdout_to_stderr():
            launch = plan_launch(planner, folder, gpus, replicas, restart=restart)
        if dry_run:
            if len(launch.cards) < gpus:
                log.warning("This machine would refuse the run. It shows %d of the %d GPUs.", len(launch.cards), gpus)
            _describe(launch.config, folder, restart, launch.describe())
            return
        if not launch.is_finished:
            check_machine(launch, gpus)
            options = {"--config": config, "--task": task, "--model": model, "--steps": steps}
            arguments = [f"{name}={value}" for name, value in options.items() if value is not None]
            arguments += [f"--set={each}" for each in assignments or ()]
            arguments += [name for name, is_on in {"--restart": restart, "--trust-remote-code": trust}.items() if is_on]
            raise Exit(run_launch(launch, folder, arguments))

    if dry_run:
        _describe(resolved, folder, restart)
        return
    with console.stdout_to_stderr():
        result = api.run_planned(resolved, folder, restart=restart)
    if not ranks.is_writer():
        return
    for evaluation in (result.evaluation, result.suite):
        if evaluation:
            print(console.printable(evaluation), end="\n\n")
    print(f"The run is in {result.output}")


def _describe(config: "Config", folder: Path, restart: bool, cards: str | None = None) -> None:
    from fastgrpo.commands.doctor.dry_run import describe_run

    for section in describe_run(config, folder, restart=restart, cards=cards):
        print(section, flush=True)
