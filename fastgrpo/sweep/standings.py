"""Reads trials' validations, and says which setting is ahead."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fastgrpo.core.textfiles import read_records
from fastgrpo.sweep.plan import Trial
from fastgrpo.training.scores import mean_reward


def validations(trial: Trial) -> dict[int, dict[str, Any]]:
    return {record["step"]: record for record in read_records(trial.folder.validation)}


def curve(trials: Sequence[Trial]) -> dict[int, tuple[float, float]]:
    """Return the mean score and reward over the trials, at each step at which all were validated."""
    records = list(map(validations, trials))
    means = {}
    for step in sorted(set(records[0]).intersection(*records)):
        score = fmean(own[step]["score"] for own in records)
        reward = fmean(mean_reward(own[step]["tasks"]) for own in records)
        means[step] = (round(score, 9), round(reward, 9))  # so that the order of a sum breaks no tie
    return means


def merit(trials: Sequence[Trial], step: int) -> list[tuple[float, float]]:
    """Return a sort key: the score at `step`, then its reward, and then the same for each validation before it."""
    return [figures for earlier, figures in reversed(curve(trials).items()) if earlier <= step]
