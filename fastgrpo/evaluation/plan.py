"""Decides what a command on trained weights works with: the config, the weights and the problems."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastgrpo.backends.hub import resolve_model
from fastgrpo.config import Config, Reference, load_config, with_secrets
from fastgrpo.config.schema import EvalConfig
from fastgrpo.core import UserError
from fastgrpo.core.records import Problem
from fastgrpo.evaluation.suites import Suite, load_suite
from fastgrpo.evaluation.summary import EvalSet
from fastgrpo.gym import Gym
from fastgrpo.problems import Task, open_mix, preflight
from fastgrpo.problems.frames import load_frames
from fastgrpo.runs import RunFolder, Weights, trust
from fastgrpo.runs.folder import in_stored_precision

log = logging.getLogger(__name__)

UNLIMITED = 2**31  # a suite's context until its prompts are known
# For a suite of several categories, many of whose answers are not numbers.
_TAGGED_ANSWER = {"prompt.style": "answer", "prompt.system": None, "task.extract": None}


@dataclass(frozen=True)
class Plan:
    config: Config
    weights: Weights | None  # None for a bare model
    suite: Suite | None
    revision: str | None = None  # the Hub commit of the base that the weights trained on, unless the user names a base

    @contextmanager
    def open_eval_sets(self) -> Iterator[tuple[Mapping[str, Task], list[EvalSet]]]:
        if self.suite:
            with Gym() as gym:
                tasks, eval_sets = self.suite.open(gym, self.config.task.extract)
                for eval_set in eval_sets:
                    for doubt in preflight.unreadable_answer(tasks[eval_set.name], eval_set.problems[0], self.config):
                        log.warning("%s: %s", eval_set.name, doubt)
                yield tasks, eval_sets
            return
        with open_mix(self.config) as mix:
            size = final_size(self.config)
            held_out = {name: task.held_out("eval", size) for name, task in mix.tasks.items()}
            yield mix.tasks, [EvalSet(name, self._with_its_labels(each)) for name, each in held_out.items()]

    def _with_its_labels(self, problems: list[Problem]) -> list[Problem]:
        """Offer all the classes that the run did, to data that has only some of them."""
        run = self.weights.run if self.weights else None
        own = {label.casefold() for label in problems[0].labels}
        for frame in load_frames(run.prompt) if own and run and run.prompt.is_file() else ():
            if own < {label.casefold() for label in frame.labels}:
                listing = frame.listing if problems[0].listing else ""
                return [replace(problem, labels=frame.labels, listing=listing) for problem in problems]
        return problems

    def on_its_base(self) -> "Plan":
        """Return this plan with the model pinned to its `revision`, or without one to the Hub's newest."""
        name, revision = resolve_model(self.config.model.name, self.revision)
        return replace(self, config=self.config.updated("model", name=name), revision=revision)

    def counts(self) -> dict[str, tuple[str | None, int]]:
        """Return each task's category and number of problems, without loading a model."""
        if self.suite:
            return self.suite.counts()
        with self.open_eval_sets() as (_, eval_sets):
            return {eval_set.name: (None, len(eval_set.problems)) for eval_set in eval_sets}


def final_size(config: Config) -> int:
    """Return `eval.size`, or its default for a run that turned evaluation off."""
    return config.eval.size or EvalConfig().size


def plan_evaluation(
    adapter: Path | None,
    task: Reference | None,
    suite: str | Path | None,
    settings: Mapping[str, Any],
    *,
    needs_task: bool = True,
    trust_remote_code: bool = False,
) -> Plan:
    """Lay the user's `settings` over the config of the run that `adapter` came from, if any."""
    _check_arguments(task, suite, settings)
    weights = Weights.find(adapter) if adapter else None
    run = weights.run if weights else None
    names_model = "model.name" in settings

    defaults: dict[str, Any] = {"rollout.servers": []}  # the run's replicas may be gone, or in use
    if weights and not run and not names_model:
        defaults["model.name"] = weights.base("--set model.name=NAME")
    loaded_suite = None if suite is None else load_suite(suite)
    if loaded_suite:
        defaults |= _suite_defaults(loaded_suite, run, settings)
        needs_task = False

    if run:
        config = in_stored_precision(run.load_config(task, defaults | dict(settings)))
        _check_paths(config, run, needs_task)
        if not trust_remote_code:
            exempt = trust.keys_given(config, settings, task) | _unused_keys(needs_task, loaded_suite)
            trust.check_run(run, config, exempt)
    else:
        if trust_remote_code:
            defaults["model.trust_remote_code"] = True
        config = load_config(None, task, defaults | dict(settings))
    if not trust_remote_code:
        trust.check_sources([task], config, settings)
    if weights:
        weights.check_base(config.model.name)

    if loaded_suite and "eval.size" in settings:
        loaded_suite = loaded_suite.resized(config.eval.size)
    config = with_secrets(config, run.path if run else None, needs_task=needs_task)
    revision = weights.base_revision if weights and not names_model else None
    return Plan(config, weights, loaded_suite, revision)


def _check_arguments(task: Reference | None, suite: str | Path | None, settings: Mapping[str, Any]) -> None:
    names_task = task is not None or any(key.split(".")[0] == "task" for key in settings)
    if suite is not None and names_task:
        raise UserError("A suite names its own tasks and params. Give --suite, or --task and task keys.")
    if settings.get("eval.size") == 0:
        raise UserError("--size should be at least 1.")
    if settings.get("model.adapter"):
        raise UserError("model.adapter is for training. Give the adapter to evaluate with --adapter.")


def _suite_defaults(suite: Suite, run: RunFolder | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"model.max_seq_length": UNLIMITED, "prompt.shots": 0} | suite.settings()
    reads_only_numbers = run and len(suite.categories) > 1 and run.load_config().task.extract == "last_number"
    if reads_only_numbers and _TAGGED_ANSWER.keys().isdisjoint(settings):
        return _TAGGED_ANSWER | defaults
    return defaults


def _unused_keys(needs_task: bool, suite: Suite | None) -> set[str]:
    """Return the keys of a run's config whose code this command does not run."""
    if suite:
        return {"eval.suite", *trust.TASK_KEYS} - {"task.extract"}
    return {"eval.suite"} if needs_task else set(trust.SCORING_KEYS)


def _check_paths(config: Config, run: RunFolder, needs_task: bool) -> None:
    """Say how to go on when a file that the run's config names is gone."""
    paths: list[tuple[str, str | None]] = [("model.name", config.model.name)]
    if needs_task:
        for part in config.task.parts:
            paths += [("task.data", part.data), ("task.eval_data", part.eval_data)]
            paths += [(f"task.{key}", name.rpartition(":")[0]) for key, name in part.functions if ".py:" in name]
    for key, path in paths:
        if path and Path(path).is_absolute() and not Path(path).exists():
            raise UserError(
                f"{key}: there is no {path}. If it has moved since the run in {run.path}, "
                f"give its new place with --set {key}=..., or correct it in {run.config}."
            )
