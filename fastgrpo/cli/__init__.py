"""The command line: a file per command, each of which parses, calls and prints."""

import sys
from importlib import import_module
from importlib.util import find_spec

import typer

from fastgrpo import console
from fastgrpo.cli.evaluate import evaluate
from fastgrpo.cli.score import score
from fastgrpo.cli.tasks import tasks
from fastgrpo.cli.train import train
from fastgrpo.errors import RunError, UserError

app = typer.Typer(
    help="Teach a language model to reason with GRPO.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train)
app.command("eval")(evaluate)
app.command()(tasks)
app.command()(score)
for _name in ("report", "export", "doctor", "lab"):
    if find_spec(f"fastgrpo.cli.{_name}"):
        app.command()(getattr(import_module(f"fastgrpo.cli.{_name}"), _name))


def main() -> None:
    try:
        with console.logs_on_stderr():
            app(prog_name="fastgrpo")
    except (UserError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
