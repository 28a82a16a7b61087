"""Compares validation results: which weights are better, and whether the last ones have collapsed."""

from collections.abc import Mapping
from itertools import chain
from math import sqrt
from statistics import fmean, stdev

from fastgrpo.core.records import Metrics
from fastgrpo.evaluation.statistics import t_quantile

# A few problems seldom pass a t-test, so a large fall on several of them counts without one.
_LARGE_FALL = 0.2
_SEVERAL = 3

Results = dict[str, list[Metrics]]  # each problem's metrics, by task


def score(tasks: Mapping[str, Metrics]) -> float:
    """Return the mean skill over the tasks."""
    return fmean(map(_skill, tasks.values()))


def describe(tasks: Mapping[str, Metrics]) -> str:
    """Return the score in words, first of all, and then what else tells two validations apart."""
    if not all("accuracy" in metrics for metrics in tasks.values()):
        text = f"score {score(tasks):.3f}"
    else:
        strict = fmean(metrics["accuracy"] for metrics in tasks.values())
        in_format = f" ({strict:.1%} in the format)" if strict != score(tasks) else ""
        text = f"{score(tasks):.1%} right{in_format}, reward {mean_reward(tasks):.2f}"
    if len(tasks) > 1:
        text += "; " + ", ".join(f"{name} {_skill(metrics):.3f}" for name, metrics in tasks.items())
    return text


def standard_error(results: Results) -> float:
    skills = [_skill(metrics) for metrics in chain(*results.values())]
    return stdev(skills) / sqrt(len(skills)) if len(skills) > 1 else 0.0


def is_clearly_worse(last: Results, best: Results) -> bool:
    """Return whether, on the same problems, skill or reward fell by more than its 95% interval, or skill fell far."""
    pairs = list(zip(chain(*best.values()), chain(*last.values()), strict=True))
    skill_falls = [_skill(before) - _skill(after) for before, after in pairs]
    reward_falls = [_reward(before) - _reward(after) for before, after in pairs]
    fallen = sum(fall > 0 for fall in skill_falls)
    if min(skill_falls) >= 0 and fmean(skill_falls) >= _LARGE_FALL and fallen >= _SEVERAL:
        return True
    if len(pairs) < 2:
        return False
    reach = t_quantile(len(pairs) - 1) / sqrt(len(pairs))
    return any(fmean(falls) > reach * stdev(falls) for falls in (skill_falls, reward_falls))


def is_better(new: Mapping[str, Metrics], best: Mapping[str, Metrics], problems: int, highest: float = 0) -> bool:
    """Compare by skill. Where that differs by less than a standard error, as it does by luck, compare by reward."""
    skill = score(new)
    best_skill = score(best)
    if not all("accuracy" in metrics for metrics in best.values()):
        return (skill, mean_reward(new)) > (best_skill, mean_reward(best))

    def error(rate: float) -> float:
        return sqrt(rate * (1 - rate) / problems)

    # Skill must stay near the highest so far, or a slow decline would be the best at every step.
    highest = max(highest, best_skill)
    if skill < highest - error(highest):
        return False
    return skill > best_skill + error(best_skill) or mean_reward(new) > mean_reward(best)


def mean_reward(tasks: Mapping[str, Metrics]) -> float:
    return fmean(map(_reward, tasks.values()))


def _skill(metrics: Metrics) -> float:
    """Return the share of right answers, in or out of the format. Reward stands in where a task has none."""
    return metrics.get("lenient_accuracy", metrics.get("accuracy", _reward(metrics)))


def _reward(metrics: Metrics) -> float:
    return metrics.get("reward", 0.0)
