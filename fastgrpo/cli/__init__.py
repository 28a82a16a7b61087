"""The command line. Each command parses, calls and prints, and imports late so that `--help` is quick."""

import io
import json
import sys
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Exit, Option, Typer

from fastgrpo.cli import after
from fastgrpo.cli.evaluate import evaluate, report
from fastgrpo.cli.options import (
    ConfigOption,
    JsonOption,
    SetOption,
    TaskOption,
    TrustOption,
    parsed,
)
from fastgrpo.cli.probe import probe
from fastgrpo.cli.sweep import sweep
from fastgrpo.cli.train import train
from fastgrpo.core import RunError, UserError, console, hardware
from fastgrpo.core.disk import check_writable
from fastgrpo.core.secrets import without_known
from fastgrpo.gym import Gym

app = Typer(
    help="Teach a language model to reason with GRPO.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack letters that the data has
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with console.logs_on_stderr():
            app(prog_name="fastgrpo")
    except (UserError, RunError) as error:
        print(console.printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"fastgrpo {metadata.version('fastgrpo')}")
        raise Exit


app.command()(train)
app.command()(sweep)
app.command()(probe)
app.command("eval")(evaluate)
app.command()(report)


@app.command("tasks")
def show_tasks(
    name: Annotated[str | None, Argument(help="A task, a preset in tasks/, or a YAML file.")] = None,
    split: Annotated[Literal["train", "eval", "validation"], Option(help="Whose problems to print.")] = "train",
    size: Annotated[
        int | None, Option(metavar="N", min=1, help="How many; per task, if held out. [default: 3; with --json, all]")
    ] = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
    trust: TrustOption = False,
) -> None:
    """List the tasks, or show one task's params, levels and problems."""
    from fastgrpo.cli.tasks import print_catalog, print_task
    from fastgrpo.config.load import load_training_config
    from fastgrpo.runs.trust import check_sources

    if name is None and config is None and not assignments:
        print_catalog(as_json)
        return
    settings = parsed(assignments)
    resolved = load_training_config(config, name, settings)
    if not trust:
        check_sources([config, name], resolved, settings)
    print_task(resolved, split, size, as_json)


@app.command()
def score(
    file: Annotated[Path, Argument(help="JSON lines, each with a problem and a completion.")],
    task: TaskOption = None,
    config: ConfigOption = None,
    assignments: SetOption = None,
    trust: TrustOption = False,
) -> None:
    """Say whether completions would be right, and what they would earn, without a model.

    A line holds a completion and its row's columns, or for reasoning-gym its problem's seed and index.
    """
    from fastgrpo.commands.rescoring import score_gym_lines, score_task_lines
    from fastgrpo.config import load_config
    from fastgrpo.config.secrets import with_secrets
    from fastgrpo.runs.trust import check_sources

    with console.stdout_to_stderr(), Gym() as gym:  # a user's reward may print
        if task or config or assignments:
            source = task if task or config else {"data": file}
            settings = parsed(assignments)
            resolved = load_config(config, source, settings)
            if not trust:
                check_sources([config, task], resolved, settings)
            lines = score_task_lines(file, with_secrets(resolved), gym)
        else:
            lines = score_gym_lines(file, gym)
    for line in lines:
        print(json.dumps(without_known(line)))


@app.command()
def export(
    format: Annotated[str, Option(metavar="merged|gguf-lora|gguf", help="What to write.")],
    output: Annotated[Path, Option(metavar="PATH", help="A folder for merged, or else a file.")],
    source: Annotated[
        Path | None, Argument(metavar="[DIR]", help="A run, checkpoint, PEFT adapter or model, or a parent of runs.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="ID", help="The adapter's base, or without DIR, the model to export.")
    ] = None,
    precision: Annotated[
        str | None, Option(metavar="TYPE", help="f16 or bf16; for gguf also q8_0, or a K-quant such as q4_k_m.")
    ] = None,
    original_base: Annotated[
        bool, Option("--original-base", help="After 4-bit training, merge into the unrounded weights.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the model's own code, and a received run's.")
    ] = False,
) -> None:
    """Write a merged model, a GGUF model or a GGUF adapter, and check it."""
    from fastgrpo.export import export_model

    with console.stdout_to_stderr():
        result = export_model(
            source,
            format=format,
            output=output,
            model=model,
            precision=precision,
            original_base=original_base,
            overwrite=overwrite,
            trust_remote_code=trust_remote_code,
        )
    print(result)


@app.command()
def doctor(as_json: JsonOption = False) -> None:
    """Check this machine, and print the command that fixes each problem."""
    from fastgrpo.commands.doctor import run_checks

    problems = 0
    for finding in run_checks():
        print(json.dumps(asdict(finding)) if as_json else finding, flush=True)
        problems += finding.status == "problem"
    if problems and not as_json:
        print(f"\n{problems} {'problem' if problems == 1 else 'problems'} to fix.")
    elif not as_json:
        print(f"\nReady. Next: fastgrpo train --config {hardware.suggested_recipe()} --dry-run")
    raise Exit(1 if problems else 0)


@app.command()
def lab(
    context: Context,
    seeds: Annotated[list[str] | None, Option(metavar="N,...", help="A run for each. [default: 0,1,2]")] = None,
    betas: Annotated[
        list[str] | None, Option(metavar="X,...", help="Weights of the KL penalty. [default: 0,1]")
    ] = None,
    algorithm: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Presets to compare. [default: gspo, at epsilon 0.2]")
    ] = None,
    rounds: Annotated[int | None, Option(metavar="N", help="Batches to sample. [default: 20]")] = None,
    groups: Annotated[int | None, Option(metavar="N", help="Groups in a batch. [default: 8]")] = None,
    group_size: Annotated[int | None, Option(metavar="N", help="Samples in a group. [default: 8]")] = None,
    updates: Annotated[int | None, Option(metavar="N", help="Updates a round. [default: 3]")] = None,
    learning_rate: Annotated[float | None, Option(metavar="X", help="Of SGD. [default: 0.5]")] = None,
    epsilon: Annotated[
        float | None, Option(metavar="X", help="Both clip bounds. [default: 0.2, or each preset's own]")
    ] = None,
    output: Annotated[Path, Option(metavar="DIR", help="For lab.json and lab.png.")] = Path("outputs/lab"),
) -> None:
    """Watch the objectives train a policy of two binary choices, in seconds."""
    from fastgrpo.commands.lab.settings import parse

    options = {name: value for name, value in context.params.items() if name != "output"}
    settings = parse(options | {"seeds": _split(seeds), "betas": _split(betas), "algorithm": _split(algorithm)})
    output = output.expanduser()
    check_writable(output)
    _check_lab_files(output)

    from fastgrpo.commands.lab import experiment, results

    runs = experiment.run_all(settings)
    print(f"After round {settings.rounds}, as a mean over seeds:", results.table(runs), sep="\n")
    results.save(settings, runs, output)
    print(f"\nEvery round is in {output / 'lab.json'} and {output / 'lab.png'}")


def _check_lab_files(folder: Path) -> None:
    """Refuse to replace a lab.json or a lab.png that the lab did not write."""
    try:
        is_ours = json.loads((folder / "lab.json").read_bytes()).keys() >= {"settings", "algorithms", "runs"}
    except (OSError, ValueError, AttributeError):
        is_ours = False
    for path in (folder / "lab.json", folder / "lab.png"):
        if path.exists() and not is_ours:
            raise UserError(f"{path} is not the lab's, and would be lost. Choose another --output.")


def _split(values: list[str] | None) -> list[str] | None:
    """Return the single values of an option that may be repeated, and may hold a list each time."""
    return " ".join(values).replace(",", " ").split() if values else None


app.add_typer(after.app)
