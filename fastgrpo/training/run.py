"""A training run from start to end: load, warm start, train, save, evaluate. Each part is skipped if it is done."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastgrpo import backends
from fastgrpo.config import Config
from fastgrpo.core import DivergedError, ranks
from fastgrpo.core.textfiles import append_records, read_records
from fastgrpo.evaluation import harness
from fastgrpo.evaluation.provenance import TrainingPrompts
from fastgrpo.evaluation.results import EvalResult
from fastgrpo.evaluation.run import evaluate_run_suite
from fastgrpo.rollouts import RolloutWorker
from fastgrpo.runs import Checkpoint, Checkpoints, RunFolder, Weights, resume
from fastgrpo.tracking.live_report import LiveReport
from fastgrpo.tracking.monitors import Journal, Monitor, ProgressBar
from fastgrpo.training.setup import FolderCheck, Run, Shared, load_model, open_run
from fastgrpo.training.stopping import releasing_memory
from fastgrpo.training.validation import Validator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    output: Path  # the run folder
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl
    evaluation: EvalResult | None  # base against trained, unless eval.size is 0
    suite: EvalResult | None = None  # the same on eval.suite, if that is set


def run_training(
    config: Config, output: Path, callbacks: Sequence[Any] = (), *, restart: bool = False, shared: Shared | None = None
) -> TrainResult:
    """Do whatever the run in `output` still lacks: all of it, the rest of it, or nothing.

    With `restart`, a run that is there is set aside, once the new one's model has loaded.
    Under torchrun every rank calls this, and only the first, the writer, writes files.
    """
    with open_run(config, output, restart, shared) as run:
        if not run.start.is_finished:
            with releasing_memory(), run.budget.recording() if run.budget else nullcontext():
                _train_and_evaluate(run, callbacks)
        elif ranks.is_writer():
            if not shared:  # a sweep's trial cannot be extended
                log.info("The run in %s is already finished. %s, or add --restart.", output, _how_to_extend(run))
            run.folder.adopt(run.config)
            _publish(run)

        if run.config.eval.suite and ranks.is_writer():
            with releasing_memory():
                is_new = evaluate_run_suite(run.folder, run.config)
            if is_new:
                _publish(run)
        return ranks.from_writer(lambda: _read_result(run.folder))


@releasing_memory()
def train_until(config: Config, output: Path, step: int, shared: Shared) -> None:
    """Take a run as far as `step`, which it must validate, and pause it there. It meets no held-out problem.

    At its last step it saves its final weights. `run_training` then only evaluates them.
    """
    with open_run(config, output, False, shared) as run:
        if run.start.is_trained:
            return
        with load_model(run) as backend:
            from fastgrpo.training.pausing import Pause

            worker = RolloutWorker.for_tasks(run.live_config, run.mix.tasks, backend)
            _warm_start(run, backend, worker)
            monitors, validator = _watchers(run, backend, worker)
            assert validator
            if run.start.step < step:
                _train(run, backend, worker, validator, monitors, [Pause(step)])
            else:
                validator.begin(run.start.step)  # it may have failed after the step was saved
            if step == run.config.train.steps:
                run.folder.save_weights(backend.save, validator.choose_weights(step))
            else:
                LiveReport(run.folder).write(is_running=False)


def _train_and_evaluate(run: Run, callbacks: Sequence[Any]) -> None:
    with load_model(run) as backend:
        ranks.from_writer(LiveReport(run.folder).write)
        worker = RolloutWorker.for_tasks(run.live_config, run.mix.tasks, backend)  # live: with its dtype decided

        warm = _warm_start(run, backend, worker)

        if not run.start.is_trained:
            step = _train_and_choose(run, backend, worker, callbacks)
            ranks.from_writer(lambda: run.folder.save_weights(backend.save, step))

        if run.eval_sets:
            ranks.from_writer(lambda: _evaluate(run, backend, worker, warm))
        if ranks.is_writer():
            _publish(run)  # before the model closes, because shutting vLLM down can take the process with it


def _warm_start(run: Run, backend: "backends.Backend", worker: RolloutWorker) -> Checkpoint | None:
    if not run.config.warm_start.steps:
        return None
    # Late, here and in `_train`: these import TRL, which Unsloth must patch first.
    from fastgrpo.training.warm_start import warm_start

    run.stop.check = run.budget.warm_step_ended if run.budget else None
    warm = warm_start(run, backend, worker)
    run.stop.check = None
    return warm


def _train_and_choose(run: Run, backend: "backends.Backend", worker: RolloutWorker, callbacks: Sequence[Any]) -> int:
    """Leave the run's final weights in the backend, the last or the best, and return their step."""
    monitors, validator = _watchers(run, backend, worker)
    step = run.start.step
    try:
        if step < run.config.train.steps and not run.start.has_ended:
            step = _train(run, backend, worker, validator, monitors, callbacks)
    except DivergedError as error:
        if not validator or not validator.best_step() or run.config.eval.keep == "last":
            raise
        log.warning("Training ends early. %s", error)
        return validator.load_best()
    return validator.choose_weights(step) if validator else step


def _watchers(run: Run, backend: "backends.Backend", worker: RolloutWorker) -> tuple[list[Monitor], Validator | None]:
    folder = run.folder
    monitors = [FolderCheck(folder), Journal(folder.metrics, folder.rollouts), run.reporter, LiveReport(folder)]
    if not run.validation:
        return monitors, None
    firsts = run.shared.first_validations
    return monitors, Validator(worker, run.validation, folder, backend, monitors, run.budget, firsts)


@releasing_memory()  # the optimiser's state, which would crowd the evaluation
def _train(
    run: Run,
    backend: "backends.Backend",
    worker: RolloutWorker,
    validator: Validator | None,
    monitors: Sequence[Monitor],
    callbacks: Sequence[Any],
) -> int:
    """Take GRPO's remaining steps, and return the last one."""
    from fastgrpo.training.checkpointing import Saver
    from fastgrpo.training.events import Events
    from fastgrpo.training.loss import policy_loss
    from fastgrpo.training.options.assembly import open_batches
    from fastgrpo.training.pacing import Pacer, start_budget
    from fastgrpo.training.trainer import GRPOTrainer
    from fastgrpo.training.trl_setup import declare_validation

    config, folder, budget = run.live_config, run.folder, run.budget
    ranks.from_writer(lambda: run.reporter.begin(run.start.step))
    if validator:
        validator.begin(run.start.step)  # step 0 is validated too: a run may never be better than there
        if validator.is_at_target(run.start.step):
            return run.start.step
    if budget:
        start_budget(run, budget, worker)
        callbacks = [Pacer(budget, config.train), *callbacks]

    # The batches are `RolloutBatches`, wrapped in the options that the config turns on.
    with (
        open_batches(config, run.mix, run.solutions, worker, backend.tokenizer) as batches,
        closing(ProgressBar(budget.last_step if budget else config.train.steps)) as progress,
    ):
        trainer = GRPOTrainer(config, backend, folder.checkpoints, callbacks, loss=policy_loss)
        if validator:
            declare_validation(trainer, config.validation_interval, validator.best_score)
        events = Events(trainer, [*monitors, progress], run.stop)
        checkpointer = Saver(trainer, batches, run.mix, Checkpoints(folder), run.start.checkpoint, run.stop)
        trainer.train(batches, events, checkpointer, validator)
    return trainer.state.global_step


def _evaluate(run: Run, backend: "backends.Backend", worker: RolloutWorker, warm: Checkpoint | None) -> None:
    """Compare the base model with the saved weights, and with the warm start's if there was one."""
    from transformers import set_seed

    folder = run.folder

    def policies() -> Iterator[tuple[str, RolloutWorker]]:
        yield "base", worker  # the harness switches the adapter off
        if warm:
            backend.load(warm.path)
            yield "warm", worker
            backend.load(folder.path)
        yield "trained", worker

    LiveReport(folder).write()  # with the last steps
    folder.eval_problems.unlink(missing_ok=True)  # the eval settings may have changed since it was written
    if run.base_answers:
        append_records(folder.eval_problems, run.base_answers)  # the harness goes on from what it finds there
    training_prompts = TrainingPrompts.of_run(folder, run.mix.tasks)
    set_seed(run.config.train.seed)  # a reward that draws numbers gets the same ones after a restart
    harness.evaluate(policies(), run.eval_sets, folder, Weights(folder.path), training_prompts)


def _publish(run: Run) -> None:
    """Write the report, and tell the tracker and the Hub of the finished run."""
    awaits_suite = bool(run.config.eval.suite) and not run.folder.suite.exists()
    LiveReport(run.folder).write(is_running=awaits_suite)
    run.reporter.publish()
    run.folder.remove_leftovers()  # not earlier: a checkpoint may still be uploading from among them


def _how_to_extend(run: Run) -> str:
    if resume.is_at_target(run.folder, run.config):
        return "It reached eval.target. Raise that or set it to null"
    is_out_of_time = run.config.train.minutes and (run.folder.last_step or 0) < run.config.train.steps
    return "Raise train.minutes" if is_out_of_time else "Raise --steps"


def _read_result(folder: RunFolder) -> TrainResult:
    evaluation = EvalResult.load(folder.evaluation) if folder.evaluation.exists() else None
    suite = EvalResult.load(folder.suite) if folder.suite.exists() else None
    return TrainResult(folder.path, read_records(folder.metrics), evaluation, suite)
