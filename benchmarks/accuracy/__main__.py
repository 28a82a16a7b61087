"""`python -m benchmarks.accuracy`: one race, with other settings, seeds or contestants than `make bench` takes."""

from typing import Annotated

import typer

from benchmarks.accuracy import referee
from benchmarks.accuracy.races import RACES, SEEDS
from fastgrpo.config.settings import parse_settings


def main(
    race: Annotated[str, typer.Argument(help=f"One of: {', '.join(RACES)}.")],
    seed: Annotated[list[int] | None, typer.Option(help="Repeatable; 1, 2 and 3 by default.")] = None,
    change: Annotated[list[str] | None, typer.Option("--set", help="KEY=VALUE, for every contestant.")] = None,
    release: Annotated[bool, typer.Option(help="Also race the last release, with its own recipe.")] = False,
    peer_python: Annotated[str | None, typer.Option(help="Also race stock TRL, from this Python.")] = None,
    unsloth: Annotated[bool, typer.Option(help="Also race plain Unsloth with vLLM.")] = False,
) -> None:
    if race not in RACES:
        raise typer.BadParameter(f"choose from {', '.join(RACES)}, not {race}")
    runners = referee.contestants(peer_python, unsloth=unsloth, release=release)
    referee.hold(race, runners, parse_settings(change or []), seed or SEEDS)


if __name__ == "__main__":
    typer.run(main)
