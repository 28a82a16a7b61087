"""The options that several commands have."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from fastgrpo.config import Config

ConfigOption = Annotated[str | None, typer.Option(metavar="NAME|FILE", help="A recipe in configs/, or a YAML file.")]
TaskOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE",
        help="A task, a preset, a YAML file, file.py:Class, or data: a file, a folder or a Hub dataset.",
    ),
]
ModelOption = Annotated[str | None, typer.Option(metavar="ID", help="A model on the Hugging Face Hub, or a folder.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One config key, such as train.seed=1. Repeatable."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TrustOption = Annotated[bool, typer.Option("--trust-remote-code", help="Run the code that someone else's run names.")]
AdapterOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A run, checkpoint or PEFT adapter, or a parent of runs.")
]


def parsed(assignments: list[str] | None, flags: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the config keys that the `flags` and `--set` give."""
    from fastgrpo.config.settings import parse_settings, with_flags

    return with_flags(flags or {}, parse_settings(assignments or []))


def check_trust(allowed: bool, sources: list[str | None], config: "Config", settings: dict[str, Any]) -> None:
    """Refuse the code of a --config or --task that is someone else's run, unless it is `allowed`."""
    from fastgrpo.runs import trust

    if not allowed:
        trust.check_sources(sources, config, settings)
