"""Decides which settings to try, and which of them to keep."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fastgrpo.config import Config
from fastgrpo.probe.bench import Bench
from fastgrpo.probe.results import Settings, Trial
from fastgrpo.problems import Solutions
from fastgrpo.problems.table_task import TableTask

TRIAL_STEPS = 30  # of a warm start
_WARM_STEPS = 200
_STEPS_A_CLASS = 10
_MOST_PASSES = 4  # over labelled rows
_WORKING_TOKENS = 256
_SHOTS = 4
_MOST_SHOTS = 10
_CUT_OFF = 0.3  # the share of completions from which more room is tried
_CLEAR = 0.1  # a smaller change in a share is likely luck


class Idea(NamedTuple):
    name: str
    settings: Settings
    helps: Callable[[Trial, Trial], bool]  # given the trials with it and without it


def search(bench: Bench, as_set: Trial) -> list[Trial]:
    """Try each idea on top of those that helped, and last a warm start. Return every trial, in order."""
    trials: list[Trial] = []

    def improved(best: Trial, *sources: Callable[[Bench, Trial], Iterator[Idea]]) -> Trial:
        for source in sources:
            for idea in source(bench, best):
                trial = bench.attempt(idea.name, best.settings | idea.settings)
                if trial:
                    trials.append(replace(trial, is_taken=idea.helps(trial, best)))
                    best = trials[-1] if trials[-1].is_taken else best
        return best

    laid_out = improved(as_set, _other_layout, _more_room)
    kept = len(trials)
    best = improved(laid_out, _shots, _temperature)
    is_solved = all(task.is_solved for task in best.tasks)
    if is_solved or not (best.lacks_signal or _has_labels(bench)) or not can_warm_start(bench):
        return trials

    # Once the model has learnt from examples, shots only cost time, and so does the search for a right answer.
    settings = laid_out.settings | _warm_start(bench, bench.config_with(laid_out.settings))
    steps = min(TRIAL_STEPS, settings.get("warm_start.steps", bench.config.warm_start.steps))
    warm = bench.attempt(f"a warm start's first {steps} steps", settings, steps)
    if not warm:
        return trials
    if best.lacks_signal or warm.mean("accuracy") > best.mean("accuracy"):
        trials[kept:] = [replace(trial, is_taken=False) for trial in trials[kept:]]
        warm = replace(warm, is_taken=True)
    return [*trials, warm]


def can_warm_start(bench: Bench) -> bool:
    config = bench.config
    have_solutions = all(Solutions(task, config).exist for task in bench.mix.tasks.values())
    return bool(have_solutions or config.teacher.model or config.warm_start.episodes)


def teaches_more(trial: Trial, before: Trial) -> bool:
    return trial.mean("useful") >= before.mean("useful") + _CLEAR


def _has_labels(bench: Bench) -> bool:
    return len(bench.labelled) == len(bench.mix.tasks)


def _other_layout(bench: Bench, best: Trial) -> Iterator[Idea]:
    def is_read_better(trial: Trial, before: Trial) -> bool:
        return trial.mean("accuracy") >= before.mean("accuracy") + _CLEAR

    def is_no_worse(trial: Trial, before: Trial) -> bool:
        return trial.mean("accuracy") > before.mean("accuracy") - _CLEAR

    style = bench.config.prompt.style
    is_misread = best.mean("skill") > best.mean("accuracy") + _CLEAR
    if style == "think" and _has_labels(bench):  # a label alone takes a small part of the time
        yield Idea("the label alone", {"prompt.style": "answer"}, is_no_worse)
    elif style == "think" and is_misread:
        yield Idea("the answer alone", {"prompt.style": "answer"}, is_read_better)
    elif style == "none" and is_misread:
        settings = {"prompt.style": "answer"} if _has_labels(bench) else {"task.extract": "last_number"}
        yield Idea("answer tags" if _has_labels(bench) else "the last number", settings, is_read_better)


def _more_room(bench: Bench, best: Trial) -> Iterator[Idea]:
    def finishes_more(trial: Trial, before: Trial) -> bool:
        are_fewer_cut = trial.mean("truncated") <= before.mean("truncated") - _CLEAR
        return are_fewer_cut and (teaches_more(trial, before) or trial.mean("accuracy") > before.mean("accuracy"))

    config = bench.config_with(best.settings)
    has_room_for_any_label = _has_labels(bench) and config.prompt.style != "think"
    if best.mean("truncated") > _CUT_OFF and not has_room_for_any_label:
        tokens = 2 * config.rollout.max_tokens
        yield Idea(f"{tokens} tokens", {"rollout.max_tokens": tokens}, finishes_more)


def _shots(bench: Bench, best: Trial) -> Iterator[Idea]:
    tables = [task for task in bench.mix.tasks.values() if isinstance(task, TableTask)]
    solved = [task for task in tables if task.has_solutions or task.labels.names]
    if (
        solved
        and (best.lacks_signal or _has_labels(bench))
        and not (bench.config.prompt.shots or bench.config.has_episodes)
    ):
        one_a_class = min(_MOST_SHOTS, max(len(task.labels.names) for task in solved))
        shots = min(max(_SHOTS, one_a_class), *(task.epoch_size // 4 for task in solved))
        if shots:
            yield Idea(f"{shots} shots", {"prompt.shots": shots}, teaches_more)


def _temperature(bench: Bench, best: Trial) -> Iterator[Idea]:
    """Go hotter where a group's completions mostly repeat each other, and else cooler."""
    if best.lacks_signal:
        factor = 1.5 if best.mean("distinct") <= 0.5 else 0.7
        temperature = round(factor * bench.config.rollout.temperature, 2)
        yield Idea(f"temperature {temperature:g}", {"rollout.temperature": temperature}, teaches_more)


def _warm_start(bench: Bench, config: Config) -> Settings:
    """Return the settings of a warm start, or none if the user has one."""
    if config.warm_start.steps:
        return {}
    tasks = bench.mix.tasks.values()
    if _has_labels(bench):
        classes = sum(len(problem.labels) for problem in bench.labelled)
        steps_a_pass = sum(task.epoch_size or 0 for task in tasks) / config.warm_start.batch_size
        steps = min(max(_WARM_STEPS, _STEPS_A_CLASS * classes), math.ceil(_MOST_PASSES * steps_a_pass))
        return {"warm_start.steps": max(steps, TRIAL_STEPS)}
    settings: Settings = {"warm_start.steps": _WARM_STEPS}
    if not (config.has_episodes or all(Solutions(task, config).have_room_for_working for task in tasks)):
        settings |= {"prompt.style": "think", "rollout.max_tokens": max(_WORKING_TOKENS, config.rollout.max_tokens)}
    return settings
