"""The commands, as functions."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastgrpo.commands.benchmarks.plan import plan_benchmarks
from fastgrpo.commands.benchmarks.results import BenchmarkResult
from fastgrpo.commands.benchmarks.run import run_benchmarks
from fastgrpo.commands.inference.chat import Chat
from fastgrpo.commands.inference.generate import generate_rows
from fastgrpo.commands.inference.model import plan_inference
from fastgrpo.config import Config, Reference, with_secrets
from fastgrpo.config.load import load_training_config
from fastgrpo.config.settings import with_flags
from fastgrpo.config.stored import with_stored_values
from fastgrpo.core import UserError, console, ranks
from fastgrpo.evaluation.plan import Plan, plan_evaluation
from fastgrpo.evaluation.results import EvalResult
from fastgrpo.evaluation.run import run_evaluation
from fastgrpo.runs import RunFolder, trust
from fastgrpo.runs.changes import has_begun
from fastgrpo.runs.naming import default_folder
from fastgrpo.runs.signatures import code_of
from fastgrpo.training.run import TrainResult, run_training

__all__ = ["BenchmarkResult", "Chat", "EvalResult", "TrainResult", "chat", "evaluate", "generate", "lm_eval", "train"]

log = logging.getLogger(__name__)


def train(
    config: Reference | None = None,
    *,
    task: Reference | None = None,
    model: str | Path | None = None,
    output: str | Path | None = None,
    steps: int | None = None,
    settings: Mapping[str, Any] | None = None,
    callbacks: Sequence[Any] = (),
    restart: bool = False,
    trust_remote_code: bool = False,
) -> TrainResult:
    """Train, save, and evaluate on held-out problems.

    The same call resumes an unfinished run in `output`, and returns a finished one as it is.
    With `restart`, that run moves to `output/set-aside-N` and a new one starts.
    An interrupt saves the step in progress before it raises `KeyboardInterrupt`.

    `config` and `task` are a preset's name, a YAML file or a dict. `settings` maps dotted keys, such as
    "train.learning_rate", to values. `callbacks` are transformers' `TrainerCallback`s.
    `trust_remote_code`, here and below, allows the code that someone else's run names.
    Raises `UserError` for a mistake in the input, and `RunError` for a run that failed.
    """
    resolved, folder = plan_training(config, task, model, output, steps, settings, restart, trust_remote_code)
    with console.logs_on_stderr():
        return run_planned(resolved, folder, callbacks, restart=restart)


def evaluate(
    adapter: str | Path | None = None,
    *,
    model: str | Path | None = None,
    task: Reference | None = None,
    suite: str | Path | None = None,
    size: int | None = None,
    samples: int | None = None,
    output: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> EvalResult:
    """Evaluate an `adapter` against its base model, or a bare `model`.

    The model, task and prompt come from the adapter's run folder unless they are given here.
    """
    with console.logs_on_stderr():
        plan = plan_eval(adapter, model, task, suite, size, samples, settings, trust_remote_code)
        return run_evaluation(plan, Path(output).expanduser() if output else None)


def lm_eval(
    tasks: str | Sequence[str | Path],
    adapter: str | Path | None = None,
    *,
    model: str | Path | None = None,
    size: int | None = None,
    shots: int | None = None,
    chat_template: bool = False,
    output: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> BenchmarkResult:
    """Evaluate an `adapter` against its base model, or a bare `model`, on lm-evaluation-harness's `tasks`."""
    if adapter is None and model is None:
        raise UserError("Give --adapter or --model.")
    with console.logs_on_stderr():
        plan = plan_benchmarks(tasks, adapter, model, size, shots, chat_template, settings or {}, trust_remote_code)
        return run_benchmarks(plan, Path(output).expanduser() if output else None)


def generate(
    prompts: Any,
    adapter: str | Path | None = None,
    *,
    model: str | Path | None = None,
    task: Reference | None = None,
    base: bool = False,
    settings: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> list[dict[str, Any]]:
    """Return each row of `prompts` with its `completion` and `extracted` answer, as the run would pose it.

    `prompts` is a list of texts, conversations or rows, or a file or anything else that `task.data` takes.
    With `base`, a row also gets `base_completion` and `base_extracted`.
    """
    with console.logs_on_stderr():
        plan = plan_inference(adapter, model, task, settings or {}, trust_remote_code)
        return list(generate_rows(plan, prompts, with_base=base))


def chat(
    adapter: str | Path | None = None,
    *,
    model: str | Path | None = None,
    task: Reference | None = None,
    base: bool = False,
    settings: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Chat:
    """Load the model for a conversation under the run's prompt, stops and tools. With `base`, its base model too."""
    with console.logs_on_stderr():
        return Chat(plan_inference(adapter, model, task, settings or {}, trust_remote_code), with_base=base)


def plan_training(
    config: Reference | None,
    task: Reference | None,
    model: str | Path | None,
    output: str | Path | None,
    steps: int | None,
    settings: Mapping[str, Any] | None,
    restart: bool = False,
    trust_remote_code: bool = False,
) -> tuple[Config, Path]:
    """Return the config and the folder of a training command. Nothing is written."""
    settings = settings or {}
    flags = {"model.name": model and str(model), "train.steps": steps}
    asked = load_training_config(config, task, settings, flags)
    folder = RunFolder(Path(output).expanduser()) if output else default_folder(asked.task)
    resolved = asked
    if has_begun(folder) and not restart:
        resolved = with_stored_values(asked, folder.stored(), names_recipe=config is not None)
    if not trust_remote_code:
        trust.check_sources([config, task], asked, settings)
        brought = set(code_of(resolved)) - set(code_of(asked))
        if brought:  # the folder may be someone else's
            trust.check_run(folder, resolved)
            # That check sees only code that the run had. Any other is left out, so the differences are refused.
            if not brought.issubset(code_of(folder.load_config())):
                resolved = asked
    return with_secrets(resolved, folder.path), folder.path


def run_planned(config: Config, output: Path, callbacks: Sequence[Any] = (), *, restart: bool = False) -> TrainResult:
    """Log the recipe that `plan_training` chose, and train."""
    if ranks.is_writer():
        log.info("Recipe: %s.", config.origin.recipe or "the run's own config")
        if config.origin.kept:
            log.info("The run keeps its own %s. --restart takes today's.", ", ".join(config.origin.kept))
    return run_training(config, output, callbacks, restart=restart)


def plan_eval(
    adapter: str | Path | None,
    model: str | Path | None,
    task: Reference | None,
    suite: str | Path | None,
    size: int | None,
    samples: int | None,
    settings: Mapping[str, Any] | None,
    trust_remote_code: bool,
    dry_run: bool = False,
) -> Plan:
    """Return what an evaluation works with. A `dry_run` only counts problems, and so needs no model."""
    if adapter is not None and model is not None:
        raise UserError("Give --adapter or --model, not both: an adapter names its own base model.")
    flags = {"model.name": model and str(model), "eval.size": size, "eval.samples": samples}
    folder = None if adapter is None else Path(adapter).expanduser()
    plan = plan_evaluation(folder, task, suite, with_flags(flags, settings), trust_remote_code=trust_remote_code)
    if adapter is None and model is None and not dry_run:
        raise UserError("Give --adapter or --model.")
    return plan
