"""A training run from start to end: check, load, train, save, evaluate."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastgrpo import backends, tracking
from fastgrpo.backends.hub import locate_model
from fastgrpo.config import Config
from fastgrpo.errors import UserError
from fastgrpo.evaluation.harness import Exam, Examiner, run_exams
from fastgrpo.evaluation.report import write_report
from fastgrpo.evaluation.results import EvalResult, summarise
from fastgrpo.problems.mix import Mix, open_mix, with_epochs_as_steps
from fastgrpo.problems.prompts import Renderer
from fastgrpo.records import Problem, Prompt
from fastgrpo.rewards.scorer import Scorer
from fastgrpo.runs import RunFolder, is_adapter
from fastgrpo.textfiles import read_records

if TYPE_CHECKING:
    from fastgrpo.training.rollouts import Collector

log = logging.getLogger(__name__)

_PREVIEW = 16  # training problems per task whose length is checked before the model loads


@dataclass(frozen=True)
class TrainResult:
    output: Path
    """The run folder."""
    metrics: list[dict[str, Any]]
    """The lines of metrics.jsonl."""
    evaluation: EvalResult | None
    """Base against trained, unless eval.size is 0."""


def run_training(config: Config, output: Path, callbacks: Sequence[Any] = ()) -> TrainResult:
    folder = RunFolder(output)
    folder.check_available()
    backends.check_requirements(config, training=True)
    tracking.check(config)
    start = Path(config.model.adapter) if config.model.adapter else None
    if start and not is_adapter(start):
        raise UserError(f"model.adapter: there is no adapter_config.json in {start}.")
    with open_mix(config) as mix:
        config = with_epochs_as_steps(config, mix)
        revision = locate_model(config.model.name)
        exams, validation = _held_out(config, mix)
        tokenizer = backends.load_tokenizer(config.model)
        renderer = Renderer(config, tokenizer)
        for problems in [*_preview(mix), *(exam.problems for exam in exams)]:
            renderer.render_fitting(problems)
        validation_prompts = {
            name: renderer.render_fitting(problems) for name, problems in validation.items()
        }

        log.info("Training %s on %s; writing to %s.", config.model.name, config.task.title, output)
        with closing(backends.load_backend(config, tokenizer, adapter=start, trainable=True)) as backend:
            from fastgrpo.training.rollouts import Collector

            scorer = Scorer(mix.tasks, config.prompt.style, tokenizer.decode)
            examiner = Examiner(config, renderer, backend, scorer)
            folder.start(config, revision)
            _train(
                Collector(config, mix, renderer, backend, scorer),
                examiner,
                validation_prompts,
                folder,
                callbacks,
            )
            folder.save_weights(backend.save)
            evaluation = _evaluate(examiner, exams, folder) if exams else None
    write_report([folder], folder.report)
    tracking.publish(config, folder)
    return TrainResult(output, read_records(folder.metrics), evaluation)


def _held_out(config: Config, mix: Mix) -> tuple[list[Exam], dict[str, list[Problem]]]:
    settings = config.eval
    if not settings.size:
        return [], {}
    exams = [Exam(name, task.held_out("eval", settings.size)) for name, task in mix.tasks.items()]
    if not 0 < settings.every <= config.train.steps:
        return exams, {}
    size = min(settings.validation_size, settings.size)
    return exams, {
        name: found for name, task in mix.tasks.items() if (found := task.held_out("validation", size))
    }


def _preview(mix: Mix) -> list[list[Problem]]:
    start = mix.state()
    problems = [[task.next_problem() for _ in range(_PREVIEW)] for task in mix.tasks.values()]
    mix.restore(start)
    return problems


def _train(
    collector: "Collector",
    examiner: Examiner,
    validation: dict[str, list[Prompt]],
    folder: RunFolder,
    callbacks: Sequence[Any],
) -> None:
    from fastgrpo.training.journal import Journal
    from fastgrpo.training.progress import Progress
    from fastgrpo.training.trainer import GRPOTrainer
    from fastgrpo.training.validation import Validation

    trainer = GRPOTrainer(collector, folder.checkpoints, [Progress(), *callbacks])
    trainer.add_callback(Journal(trainer, folder))
    if validation:
        trainer.add_callback(Validation(examiner, validation, folder))
    for callback in tracking.callbacks(trainer, folder):
        trainer.add_callback(callback)
    trainer.train()


def _evaluate(examiner: Examiner, exams: list[Exam], folder: RunFolder) -> EvalResult:
    folder.eval_problems.unlink(missing_ok=True)
    outcomes = {
        policy: run_exams(examiner, exams, policy, folder.eval_problems) for policy in ("base", "trained")
    }
    result = summarise(exams, outcomes["base"], outcomes["trained"], folder.training_questions())
    result.save(folder.evaluation)
    return result
