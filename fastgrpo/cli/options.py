"""The options that several commands have."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

ConfigOption = Annotated[str | None, Option(metavar="NAME|FILE", help="A recipe in configs/, or a YAML file.")]
_TASK_HELP = "A task, a preset, a YAML file, file.py:Class, or data: a file, a folder or a Hub dataset."
TaskOption = Annotated[str | None, Option(metavar="NAME|FILE", help=_TASK_HELP)]
ModelOption = Annotated[str | None, Option(metavar="ID", help="A model on the Hugging Face Hub, or a folder.")]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One config key, such as train.seed=1. Repeatable.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
TrustOption = Annotated[bool, Option("--trust-remote-code", help="Run the code that someone else's run names.")]
AdapterOption = Annotated[
    Path | None, Option(metavar="DIR", help="A run, checkpoint or PEFT adapter, or a parent of runs.")
]


def parsed(assignments: list[str] | None, flags: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the config keys that the `flags` and `--set` give."""
    from fastgrpo.config.settings import parse_settings, with_flags

    return with_flags(flags or {}, parse_settings(assignments or []))
