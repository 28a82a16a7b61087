"""A probe from start to end: load, measure, try, and write the command."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from fastgrpo import backends
from fastgrpo.backends.hub import locate_model
from fastgrpo.config import Config
from fastgrpo.config.load import load_config, load_training_config
from fastgrpo.config.settings import as_assignments, parse_settings, without_secrets
from fastgrpo.core import console
from fastgrpo.gym import Gym
from fastgrpo.probe import advice
from fastgrpo.probe.bench import Bench
from fastgrpo.probe.results import Measurement, ProbeResult, Recommendation, Settings, Trial
from fastgrpo.probe.search import can_warm_start, search
from fastgrpo.problems import open_mix
from fastgrpo.rollouts.label_room import labelled_examples, with_room_for_labels
from fastgrpo.runs import Weights, check_starting_adapter
from fastgrpo.runs.naming import default_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The options that the probe shares with `fastgrpo train`, as they were typed."""

    config: str | None = None
    task: str | None = None
    model: str | None = None
    assignments: Sequence[str] = field(default_factory=list)
    trusts_code: bool = False

    @property
    def settings(self) -> Settings:
        return parse_settings(self.assignments)

    def plan(self, more: Settings | None = None) -> Config:
        """Return the config that `train` takes from the command with `more` settings."""
        return load_training_config(self.config, self.task, self.settings | (more or {}), {"model.name": self.model})

    def command(self, more: Settings) -> str:
        options = {"--config": self.config, "--task": self.task, "--model": self.model}
        options["--output"] = _free_folder(self.plan(more))
        words = [word for option, value in options.items() if value is not None for word in (option, value)]
        typed = {key.strip(): text.strip() for key, _, text in (each.partition("=") for each in self.assignments)}
        kept = [f"{key}={text}" for key, text in without_secrets(typed).items() if key not in more]
        words += [word for each in (*kept, *as_assignments(more)) for word in ("--set", each)]
        if self.trusts_code:
            words.append("--trust-remote-code")
        return console.command_line([console.program(), "train", *words])


def plan_probe(request: Request) -> Request:
    """Give an adapter from a run that run's config, without its warm start."""
    adapter = request.settings.get("model.adapter")
    run = Weights(Path(adapter).expanduser()).run if adapter else None
    if request.config is not None or not run:
        return request
    log.info("Probing as its run was set.")
    grpo_alone = {"warm_start.steps": 0}
    if not run.stored()["train"]["steps"]:
        grpo_alone["train.steps"] = load_config().train.steps
    return replace(request, config=str(run.config), assignments=[*as_assignments(grpo_alone), *request.assignments])


def run_probe(request: Request, size: int | None = None) -> ProbeResult:
    """Measure each task as it is configured, at each of its levels, and with what might help. Nothing is written."""
    config = request.plan()
    backends.check_requirements(config, training=True)
    check_starting_adapter(config)
    locate_model(config.model.name)
    adapter = Path(config.model.adapter) if config.model.adapter else None
    with open_mix(config) as mix, Gym() as gym:
        tokenizer = backends.load_tokenizer(config.model)
        config = with_room_for_labels(config, labelled_examples(mix.tasks.values()), tokenizer)
        with closing(backends.load_backend(config, tokenizer, adapter=adapter, trainable=True)) as backend:
            bench = Bench(config, request.plan, mix, backend, size)
            as_set = bench.as_set()
            levels = {name: bench.levels(task, gym) for name, task in mix.tasks.items()}
            trials = search(bench, as_set)
            trials, recommendations, settings = _conclude(bench, as_set, levels, trials)
    measurements = [each for own in as_set.tasks for each in (own, *levels[own.task])]
    return ProbeResult(config.rollout.num_generations, measurements, trials, recommendations, request.command(settings))


def _conclude(
    bench: Bench, as_set: Trial, levels: Mapping[str, Sequence[Measurement]], trials: list[Trial]
) -> tuple[list[Trial], list[Recommendation], Settings]:
    """Return the trials, the advice and the command's settings. Another level is taken only if nothing else helps."""
    config = bench.config
    best = [as_set, *(trial for trial in trials if trial.is_taken)][-1]
    unteachable = [own.task for own in as_set.tasks if own.lacks_signal or own.is_solved]
    other_levels = [each for name in unteachable for each in advice.other_level(config, levels[name])]
    settings = best.settings
    is_stuck = all(task.is_solved for task in as_set.tasks) or (best.lacks_signal and not config.warm_start.steps)
    if is_stuck and other_levels and other_levels[0].settings:
        settings = other_levels[0].settings
        trials = [replace(trial, is_taken=False) for trial in trials]
    recommendations = [*map(advice.verdict, as_set.tasks), *advice.what_helped(config.task.title, as_set, trials)]
    if best.lacks_signal and not can_warm_start(bench):
        recommendations.append(advice.needs_solutions(config))
    return trials, recommendations + other_levels, settings


def _free_folder(config: Config) -> str | None:
    """Return another folder if the default one is in use: the command would resume its run, or be refused."""
    default = default_folder(config.task).path
    if not os.path.lexists(default):
        return None
    others = (f"{default}-{number}" for number in count(2))
    return next(path for path in others if not os.path.lexists(path))
