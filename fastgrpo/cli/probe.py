"""`fastgrpo probe`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option

from fastgrpo.cli.options import (
    ConfigOption,
    JsonOption,
    ModelOption,
    SetOption,
    TaskOption,
    TrustOption,
    parsed,
)
from fastgrpo.core import console
from fastgrpo.core.secrets import without_known


def probe(
    config: ConfigOption = None,
    task: TaskOption = None,
    model: ModelOption = None,
    size: Annotated[int | None, Option(metavar="N", min=1, help="Problems for each row. [default: by device]")] = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
    trust: TrustOption = False,
) -> None:
    """Say whether a run would learn, and with which settings, from a few of the model's samples."""
    from fastgrpo.commands.probe import plan_probe, run_probe
    from fastgrpo.runs.trust import check_sources

    settings = parsed(assignments, {"model.name": model})
    resolved = plan_probe(config, task, settings)
    if not trust:
        check_sources([config, task, resolved.model.adapter], resolved, settings)
    with console.stdout_to_stderr():
        result = run_probe(resolved, size)
    print(without_known(json.dumps(asdict(result)) if as_json else str(result)))
