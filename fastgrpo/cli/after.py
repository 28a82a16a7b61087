"""The commands for living with a trained model: generate, chat, rollouts and compare."""

import io
import json
import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from fastgrpo.cli.options import AdapterOption, JsonOption, ModelOption, SetOption, TaskOption, TrustOption, parsed
from fastgrpo.core import UserError, console

if TYPE_CHECKING:
    from fastgrpo.commands.inference.chat import Chat

log = logging.getLogger(__name__)

BaseOption = Annotated[bool, Option("--base", help="Also show what the base model says.")]
TokensOption = Annotated[int | None, Option(metavar="N", help="The longest reply. [default: the run's]")]
TemperatureOption = Annotated[float | None, Option(metavar="X", help="[default: 0, which is greedy]")]

app = Typer()


@app.command()
def generate(
    file: Annotated[Path, Argument(help="New prompts: a line each, or rows with the run's columns.")],
    adapter: AdapterOption = None,
    model: ModelOption = None,
    task: TaskOption = None,
    base: BaseOption = False,
    max_tokens: TokensOption = None,
    temperature: TemperatureOption = None,
    assignments: SetOption = None,
    trust: TrustOption = False,
) -> None:
    """Answer a file of prompts as the run posed its own, and print a JSON line for each."""
    from fastgrpo.commands.inference.generate import generate_rows
    from fastgrpo.commands.inference.model import plan_inference

    settings = parsed(assignments, {"rollout.max_tokens": max_tokens, "eval.temperature": temperature})
    lines = generate_rows(plan_inference(adapter, model, task, settings, trust), file, with_base=base)
    while True:
        with console.stdout_to_stderr():  # a tool or a library may print
            line = next(lines, None)
        if line is None:
            return
        print(json.dumps(line, default=str), flush=True)


@app.command()
def chat(
    adapter: AdapterOption = None,
    model: ModelOption = None,
    task: TaskOption = None,
    base: BaseOption = False,
    max_tokens: TokensOption = None,
    temperature: TemperatureOption = None,
    assignments: SetOption = None,
    trust: TrustOption = False,
) -> None:
    """Talk to a model, with its run's prompt and tools.

    /image FILE adds a picture to the next message, /reset starts anew, and /exit or Ctrl-D ends.
    """
    from fastgrpo.commands.inference.chat import Chat
    from fastgrpo.commands.inference.model import plan_inference

    settings = parsed(assignments, {"rollout.max_tokens": max_tokens, "eval.temperature": temperature})
    with console.stdout_to_stderr():
        conversation = Chat(plan_inference(adapter, model, task, settings, trust), with_base=base)
    if isinstance(sys.stdin, io.TextIOWrapper):  # a strict decoder would lose the lines around a bad byte
        sys.stdin.reconfigure(errors="surrogateescape")
    images: list[str] = []
    with conversation:
        while (text := _next_line()) not in (None, "/exit", "/quit"):
            command, _, file = (text or "").partition(" ")
            if command == "/image":
                images.append(_typed_path(file))
                continue
            if text == "/reset":
                conversation.reset()
            elif text:
                _print_replies(conversation, text, images, with_base=base)
            if text:
                images = []


def _typed_path(text: str) -> str:
    """Undo the quotes or backslashes that a terminal puts around the name of a file that is dropped on it."""
    return text.strip().strip("'\"").replace("\\ ", " ")


def _print_replies(conversation: "Chat", text: str, images: list[str], with_base: bool) -> None:
    def write(part: str) -> None:
        print(console.printable(part), end="", flush=True)

    speakers = ["trained", "base"] if with_base else ["trained"]
    try:
        for speaker in speakers:
            if with_base:
                write(f"{speaker}: ")
            conversation.send(text, write, images=images, base=speaker == "base")
            write(" [cut off]\n" if conversation.was_cut_off else "\n")
    except KeyboardInterrupt:
        write(" [stopped]\n")
    except UserError as error:
        log.warning("%s", error)


def _next_line() -> str | None:
    """Return the next line that can be read as text, or None at the end."""
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
            line.encode()
        except (EOFError, KeyboardInterrupt):
            return None
        except UnicodeEncodeError:
            log.warning("That line is not %s text, so it was not sent. Type it again.", sys.stdin.encoding)
        else:
            return line


@app.command()
def rollouts(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run, or a parent of runs for its newest.")],
    best: Annotated[bool, Option("--best", help="The groups with the highest mean reward.")] = False,
    worst: Annotated[bool, Option("--worst", help="Those with the lowest.")] = False,
    no_signal: Annotated[bool, Option("--no-signal", help="Only groups whose rewards are all equal.")] = False,
    step: Annotated[str | None, Option(metavar="N|N-M", help="Only this step, or these.")] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="Only this task of a mix.")] = None,
    size: Annotated[int, Option(metavar="N", min=1, help="How many groups.")] = 3,
    as_json: JsonOption = False,
) -> None:
    """Show a run's latest, best, worst or signal-less groups."""
    from fastgrpo.cli.rollouts import Order, choose_groups, describe_group

    if best and worst:
        raise UserError("Give --best or --worst, not both.")
    order: Order = "latest"
    if best or worst:
        order = "best" if best else "worst"
    groups = choose_groups(folder, order, no_signal=no_signal, steps=step, task=task, count=size)
    if not groups:
        log.info("No group matches.")
    for lines in groups:
        print("\n".join(map(json.dumps, lines)) if as_json else console.printable(describe_group(lines)) + "\n")


# An option cannot take a list of values, so --against arrives among the arguments.
@app.command(context_settings={"ignore_unknown_options": True})
def compare(
    folders: Annotated[
        list[str], Argument(metavar="A... --against B...", help="Runs, parents of runs, or saved evaluations.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Say whether the runs A did better than the runs B, beyond the luck of problems and seeds."""
    from fastgrpo.commands import compare as comparing

    runs: list[Path] = []
    baselines: list[Path] = []
    side = runs
    for word in folders:
        option, _, value = word.partition("=")
        if option == "--against":
            side = baselines
            word = value
        elif word.startswith("--"):
            raise UserError(f"compare has no option {word}.")
        if word:
            side.append(Path(word))
    if not (runs and baselines):
        raise UserError("Give the runs of both sides, as in: fastgrpo compare outputs/new-* --against outputs/old-*")
    result = comparing.compare(runs, baselines)
    print(json.dumps(asdict(result)) if as_json else console.printable(result))
