"""Runs the harness on each model, and saves what it gave. The harness is an extra, so it is imported late."""

import glob
import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastgrpo.commands.benchmarks.plan import Plan
from fastgrpo.commands.benchmarks.results import BenchmarkResult, Output, compare
from fastgrpo.core import RunError, disk
from fastgrpo.core.secrets import redacted
from fastgrpo.core.textfiles import write_text
from fastgrpo.runs import RunFolder

if TYPE_CHECKING:
    from fastgrpo.commands.benchmarks.models import Models
    from fastgrpo.commands.benchmarks.tasks import Tasks

log = logging.getLogger(__name__)

_PARTIAL = "These figures are partial: --size took only each task's first problems. Others' figures are not comparable."
_ROUNDED = (
    "The run trained in 4-bit, so trained is its adapter on the rounded weights, and base is the original. "
    "The gain includes what rounding costs."
)


def load_tasks(plan: Plan) -> "Tasks":
    from fastgrpo.commands.benchmarks.tasks import Tasks

    return Tasks(plan.tasks, {"pretrained": plan.evaluation.config.model.name})  # some tasks need its tokenizer


def run_benchmarks(plan: Plan, output: Path | None = None) -> BenchmarkResult:
    """Evaluate the plan's models, and save the results in a new folder below `output`."""
    from fastgrpo.commands.benchmarks.models import Models

    weights = plan.evaluation.weights
    run = weights.run if weights else None
    parent = output or (run or RunFolder(Path("outputs"))).evals
    disk.check_writable(parent)
    tasks = load_tasks(plan)
    models = Models(plan)
    decoding = models.decoding(tasks.generation_settings())

    outputs = {}
    with disk.explaining_disk_errors(parent, "Then run the same command again."), _new_folder(parent) as folder:
        for policy, model in models.load():
            log.info("Evaluating the %s model on %d problems.", policy, sum(tasks.counts(plan.limit).values()))
            outputs[policy] = _evaluate(plan, tasks, model, decoding)
            _save(outputs[policy], folder / f"{policy}.json")

        benchmarks = compare(outputs["base"], outputs.get("trained"))
        notes = [_PARTIAL] if any(each.n < each.total for each in benchmarks.values()) else []
        if models.export and models.export.in_4bit:
            notes.append(_ROUNDED)
        commands = [_command(plan, tasks, models, policy, decoding) for policy in outputs]
        commands.insert(1, models.export_command() or [])
        lines = [shlex.join(command) for command in commands if command]
        result = BenchmarkResult(metadata.version("lm_eval"), benchmarks, notes, lines)
        write_text(folder / "lm_eval.json", result.to_json() + "\n")
    log.info("The figures, and the harness's record of each problem, are in %s.", folder)
    return result


def _evaluate(plan: Plan, tasks: "Tasks", model: Any, decoding: dict[str, Any]) -> Output:
    from lm_eval import simple_evaluate

    try:
        return simple_evaluate(
            model=model,
            tasks=tasks.specs(),
            task_manager=tasks.manager,
            num_fewshot=plan.shots,
            limit=plan.limit,
            apply_chat_template=plan.chat_template,
            fewshot_as_multiturn=plan.chat_template,
            gen_kwargs=decoding or None,
        )
    except Exception as error:  # each task's code has errors of its own
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise RunError(f"The harness failed. {cause}") from error


def _command(plan: Plan, tasks: "Tasks", models: "Models", policy: str, decoding: dict[str, Any]) -> list[str]:
    """Return the harness's own command for what `_evaluate` does."""
    options = {
        "--model_args": json.dumps(models.arguments(policy)),
        "--tasks": ",".join([*tasks.names, *(glob.escape(str(file)) for file in tasks.files)]),
        "--include_path": tasks.include_path,
        "--num_fewshot": plan.shots,
        "--limit": plan.limit,
        "--gen_kwargs": json.dumps(decoding) if decoding else None,
        "--device": models.device,
        "--batch_size": models.batch_size,
    }
    command = ["lm_eval", "run", "--model", "hf"]
    for flag, value in options.items():
        if value is not None:
            command += [flag, str(value)]
    return [*command, "--apply_chat_template"] if plan.chat_template else command


@contextmanager
def _new_folder(parent: Path) -> Iterator[Path]:
    """Make a folder that no other evaluation has, and remove it again if it stays empty."""
    with disk.provisional_folder(parent):
        for number in count(1):
            folder = parent / f"lm-eval-{number}"
            with suppress(FileExistsError):
                folder.mkdir()
                break
        try:
            yield folder
        finally:
            with suppress(OSError):
                folder.rmdir()


def _save(output: Output, file: Path) -> None:
    from lm_eval.utils import handle_non_serializable

    plain = json.loads(json.dumps(output, default=handle_non_serializable))
    write_text(file, json.dumps(redacted(plain)) + "\n")
