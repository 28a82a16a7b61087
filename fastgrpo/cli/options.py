"""Options that several commands share."""

from typing import Annotated

import typer

ConfigOption = Annotated[str | None, typer.Option(metavar="NAME|FILE", help="A recipe in configs/, or a YAML file.")]
TaskOption = Annotated[
    str | None, typer.Option(metavar="NAME|FILE", help="A reasoning-gym task, a preset in tasks/, or a YAML file.")
]
ModelOption = Annotated[str | None, typer.Option(metavar="ID", help="A model on the Hugging Face Hub, or a folder.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One config key, such as train.seed=1. Repeatable."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
