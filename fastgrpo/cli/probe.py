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
    """Try a few of the model's samples and the settings that might help, and print the command to train with."""
    from fastgrpo.probe import Request, plan_probe, run_probe
    from fastgrpo.runs.trust import check_sources

    request = plan_probe(Request(config, task, model, assignments or [], trust))
    if not trust:
        resolved = request.plan()
        check_sources([config, task, resolved.model.adapter], resolved, parsed(assignments, {"model.name": model}))
    with console.stdout_to_stderr():
        result = run_probe(request, size)
    print(without_known(json.dumps(asdict(result)) if as_json else str(result)))
