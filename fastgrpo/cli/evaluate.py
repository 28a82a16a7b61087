"""`fastgrpo eval` and `fastgrpo report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastgrpo.cli.options import (
    AdapterOption,
    JsonOption,
    ModelOption,
    SetOption,
    TaskOption,
    TrustOption,
    parsed,
)
from fastgrpo.core import UserError, console


def evaluate(
    adapter: AdapterOption = None,
    model: ModelOption = None,
    task: TaskOption = None,
    suite: Annotated[str | None, Option(metavar="NAME|FILE", help="A suite in eval/, or a YAML file.")] = None,
    lm_eval: Annotated[str | None, Option(metavar="TASKS", help="Tasks of lm-evaluation-harness, with commas.")] = None,
    shots: Annotated[int | None, Option(metavar="N", help="With --lm-eval: examples in each prompt.")] = None,
    chat_template: Annotated[bool, Option("--chat-template", help="With --lm-eval: prompt as a chat.")] = False,
    size: Annotated[int | None, Option(metavar="N", help="Problems per task.")] = None,
    samples: Annotated[int | None, Option(metavar="K", help="Samples per problem, for pass@k.")] = None,
    output: Annotated[Path | None, Option(metavar="DIR", help="Where results go. [default: RUN/evals]")] = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Count the problems; load no model.")] = False,
    trust: TrustOption = False,
) -> None:
    """Evaluate an adapter against its base model, or a bare model."""
    from fastgrpo import api
    from fastgrpo.commands.benchmarks.plan import plan_benchmarks
    from fastgrpo.commands.benchmarks.run import load_tasks
    from fastgrpo.evaluation.run import run_evaluation

    settings = parsed(assignments)
    if lm_eval is None and (shots is not None or chat_template):
        raise UserError("--shots and --chat-template go with --lm-eval. For other tasks, set the prompt keys.")
    if lm_eval is not None and (task, suite, samples) != (None, None, None):
        raise UserError("--lm-eval has its own problems and sampling. Leave out --task, --suite and --samples.")

    result: api.EvalResult | api.BenchmarkResult
    if lm_eval is None:
        plan = api.plan_eval(adapter, model, task, suite, size, samples, settings, trust, dry_run)
        if dry_run:
            _print_counts(plan.counts(), as_json)
            return
        with console.stdout_to_stderr():
            result = run_evaluation(plan, output.expanduser() if output else None)
    elif dry_run:
        with console.stdout_to_stderr():
            tasks = load_tasks(plan_benchmarks(lm_eval, adapter, model, size, shots, chat_template, settings, trust))
        _print_counts({name: (None, count) for name, count in tasks.counts(size).items()}, as_json)
        return
    else:
        with console.stdout_to_stderr():
            result = api.lm_eval(
                lm_eval,
                adapter,
                model=model,
                size=size,
                shots=shots,
                chat_template=chat_template,
                output=output,
                settings=settings,
                trust_remote_code=trust,
            )
    print(result.to_json() if as_json else console.printable(result))


def _print_counts(counts: dict[str, tuple[str | None, int]], as_json: bool) -> None:
    from tabulate import tabulate

    if as_json:
        tasks = {name: {"n": size, "category": category} for name, (category, size) in counts.items()}
        print(json.dumps({"tasks": tasks}))
        return
    rows = [(name, *count) for name, count in counts.items()]
    rows.append(("total", "", sum(size for _, size in counts.values())))
    print(console.printable(tabulate(rows, ["task", "category", "problems"])))


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Runs, parents of runs, or saved evaluations.")],
    output: Annotated[
        Path | None, Option(metavar="FILE", help="[default: DIR/report.html; for several runs, ./report.html]")
    ] = None,
) -> None:
    """Write one HTML page about a run, or comparing several, and print its path."""
    from fastgrpo.evaluation.report import find_runs, is_running, write_report
    from fastgrpo.runs.folder import is_report

    runs = [run for folder in folders for run in find_runs(folder.expanduser())]
    default = runs[0].report if len(runs) == 1 else Path("report.html")
    path = output.expanduser() if output else default
    try:
        if path.is_dir():
            path /= "report.html"
        is_empty = path.is_file() and path.stat().st_size == 0
        if path.exists() and not (is_empty or is_report(path)):
            raise UserError(f"{path} is not one of fastgrpo's reports, and would be lost. Choose another --output.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_report(runs, path, running=list(filter(is_running, runs)))
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. Choose another --output.") from error
    print(path)
