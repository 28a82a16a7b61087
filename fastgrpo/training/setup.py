"""Gets a run ready: checks its settings, locks its folder, finds where it resumes, and loads its problems and model."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastgrpo import backends, tracking
from fastgrpo.backends.hub import resolve_model
from fastgrpo.config import Config
from fastgrpo.config.minutes import without_default_length
from fastgrpo.core import UserError, clock, ranks
from fastgrpo.core.records import Group, Metrics, Problem
from fastgrpo.evaluation.provenance import digests_of
from fastgrpo.evaluation.suites import load_suite
from fastgrpo.evaluation.summary import EvalSet
from fastgrpo.problems import Mix, Solutions, open_mix, open_solutions, preflight, with_epochs_as_steps
from fastgrpo.problems.frames import save_frames
from fastgrpo.problems.table_task import TableTask
from fastgrpo.rollouts import Renderer
from fastgrpo.rollouts.label_room import labelled_examples, with_room_for_labels
from fastgrpo.rollouts.teacher import load_teacher_tokenizer
from fastgrpo.runs import Digests, RunFolder, changes, check_starting_adapter, locked, resume
from fastgrpo.runs.folder import in_stored_precision
from fastgrpo.runs.lock import check_in_place
from fastgrpo.tracking.monitors import Monitor
from fastgrpo.training.budget import Budget
from fastgrpo.training.options.difficulty import with_room_to_learn
from fastgrpo.training.scores import Results
from fastgrpo.training.stopping import StopRequest, explaining_failures

log = logging.getLogger(__name__)

_PREVIEW = 16  # training problems per task whose length is checked before the model loads


@dataclass
class Shared:
    """What the runs of a sweep have in common. A run on its own has a new one."""

    load: backends.Loader | None = None
    first_validations: dict[str, Results] = field(default_factory=dict)


@dataclass
class Run:
    config: Config  # as it is stored
    folder: RunFolder
    start: resume.Start
    digests: Digests
    mix: Mix
    solutions: Mapping[str, Solutions]
    stop: StopRequest
    reporter: tracking.Reporter
    budget: Budget | None  # under train.minutes
    shared: Shared
    # `load_model` fills these in.
    eval_sets: list[EvalSet] = field(default_factory=list)
    validation: dict[str, list[Problem]] = field(default_factory=dict)
    first_place: dict[str, Any] = field(default_factory=dict)  # in the problems, before any was drawn
    base_answers: list[dict[str, Any]] = field(default_factory=list)  # if its evaluation comes before training

    @property
    def live_config(self) -> Config:
        """The config with `model.dtype` decided, and checkpoints so close that a kill costs little of a budget."""
        config = in_stored_precision(self.config)
        if config.train.minutes:
            return config.updated("train", save_minutes=min(config.train.save_minutes, config.train.minutes / 10))
        return config


@dataclass(frozen=True)
class FolderCheck(Monitor):
    """Stops the run before a step is logged, if its folder has been moved."""

    folder: RunFolder

    def log_step(self, step: int, metrics: Metrics, groups: Sequence[Group] = ()) -> None:
        check_in_place(self.folder)


@contextmanager
def open_run(config: Config, output: Path, restart: bool, shared: Shared | None = None) -> Iterator[Run]:
    """Refuse all that can be refused without a model, and keep other processes out of the folder."""
    started = clock.command_started()
    config = without_default_length(config)
    folder = RunFolder(output)
    if ranks.is_writer():
        folder.check_available()
    backends.check_requirements(config, training=True)
    tracking.check(config)
    check_starting_adapter(config)
    if config.eval.suite:
        load_suite(config.eval.suite).check()

    ranks.join()
    stop = StopRequest()
    with stop.listening(), explaining_failures(folder), ExitStack() as stack:
        if ranks.is_writer():
            stack.enter_context(locked(output))
        if not restart:
            ranks.from_writer(lambda: changes.check_unchanged(folder, config))
        dtype = ranks.from_writer(lambda: changes.dtype_to_store(folder, config, restart=restart))
        config = config.updated("model", dtype=dtype)

        mix = stack.enter_context(open_mix(config))
        config = with_epochs_as_steps(config, mix)
        solutions = open_solutions(mix.tasks, config)
        digests = ranks.from_writer(lambda: digests_of(config, mix.tasks))
        start = ranks.from_writer(lambda: resume.find_start(folder, config, digests, restart=restart))
        reporter = stack.enter_context(tracking.Reporter(config, folder))
        budget = Budget(config, folder, started, start) if config.train.minutes and not start.is_trained else None
        yield Run(config, folder, start, digests, mix, solutions, stop, reporter, budget, shared or Shared())


@contextmanager
def load_model(run: Run) -> Iterator["backends.Backend"]:
    """Load the weights to go on from. Only then is the folder changed, so that a failure to load costs nothing."""
    start = run.start
    run.first_place = run.mix.state()
    checkpoint = start.checkpoint or start.warm
    if checkpoint:
        run.mix.restore(checkpoint.mix_state())
    name, revision = resolve_model(run.config.model.name, resume.base_revision(run.folder, run.config, start))
    tokenizer = _prepare_prompts(run, name)
    config = run.config
    pinned = run.live_config.updated("model", name=name)

    if ranks.is_writer():
        log.info("Training %s on %s; writing to %s.", config.model.name, config.task.title, run.folder.path)
    adapter = Path(config.model.adapter) if config.model.adapter else None
    weights = start.warm.path if start.warm else start.weights  # the warm ones first: they are the KL's reference
    backend = backends.load_backend(
        pinned,
        tokenizer,
        adapter=adapter,
        trainable=True,
        checkpoint=weights,
        shared=run.folder.published,
        load=run.shared.load,
    )
    backend.name_base(config.model.name)

    with closing(backend), ExitStack() as stack:
        if weights is None and config.task.finds_difficulty:
            run.config = with_room_to_learn(config, backend)
        if run.config != config:
            run.mix = stack.enter_context(open_mix(run.config))
            run.solutions = open_solutions(run.mix.tasks, run.config)
            _hold_out(run)
            _check_prompts(run, backend.tokenizer)
            run.reporter.configure(run.config)
        if run.budget and not start.step:
            run.budget.require()
        ranks.from_writer(lambda: resume.begin(run.folder, run.config, start, revision, run.digests))
        ranks.from_writer(lambda: save_frames(run.mix.tasks.values(), run.folder.prompt))
        yield backend


def check_run(config: Config) -> Config:
    """Refuse what a new run would before it loads weights, or one that cannot validate. Return its config."""
    with TemporaryDirectory(prefix="fastgrpo-") as scratch, open_run(config, Path(scratch, "run"), False) as run:
        name, _ = resolve_model(config.model.name, resume.base_revision(run.folder, config, run.start))
        _prepare_prompts(run, name)
        if not run.validation:
            raise UserError("The data has too few rows for validation. Add rows.")
        return run.config


def _prepare_prompts(run: Run, model: str) -> "backends.Tokenizer":
    tokenizer = backends.load_tokenizer(run.live_config.updated("model", name=model).model)
    run.config = with_room_for_labels(run.config, labelled_examples(run.mix.tasks.values()), tokenizer)
    run.reporter.configure(run.config)
    _hold_out(run)
    _check_prompts(run, tokenizer)
    if run.config.teacher.model:
        load_teacher_tokenizer(run.config, tokenizer)
    return tokenizer


def _hold_out(run: Run) -> None:
    """Choose the problems for the final figure, and other ones for validation."""
    settings = run.config.eval
    if not settings.size:
        return
    run.eval_sets = [EvalSet(name, task.held_out("eval", settings.size)) for name, task in run.mix.tasks.items()]
    if not run.config.validation_interval:
        return
    for name, task in run.mix.tasks.items():
        problems = task.held_out("validation", min(settings.validation_size, settings.size))
        if problems:  # a small table may have none
            run.validation[name] = problems
    if settings.target and not run.validation:
        raise UserError("eval.target needs validation, and the data has too few rows for that. Add rows, or unset it.")


def _check_prompts(run: Run, tokenizer: "backends.Tokenizer") -> None:
    """Refuse prompts that are too long."""
    renderer = Renderer(run.config, tokenizer)
    place = run.mix.state()
    for task in run.mix.tasks.values():
        renderer.render_fitting([task.next_problem() for _ in range(_PREVIEW)])
    run.mix.restore(place)  # training begins with those same problems

    for eval_set in run.eval_sets:
        renderer.render_fitting(eval_set.problems)
    for task in run.mix.tasks.values():
        with_picture = task.first_with_picture() if isinstance(task, TableTask) else None
        if with_picture:  # however rare they are, the model must be able to take them
            renderer.render(with_picture)
        preflight.check_lengths(task, lambda problem: renderer.fits(renderer.render(problem)))
    for problems in run.validation.values():
        renderer.render_fitting(problems)
