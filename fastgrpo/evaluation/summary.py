"""Turns each problem's samples into means, pass@k and gains, with 95% intervals.

The problem is always the unit of an interval, because samples of one problem are not independent.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean
from typing import Any

from fastgrpo.core.records import Group, Metrics, Problem
from fastgrpo.evaluation.classes import class_results, confusions, share_without_label
from fastgrpo.evaluation.provenance import TrainingPrompts
from fastgrpo.evaluation.results import SKILL, EvalResult, Gain, TaskResult, is_rate
from fastgrpo.evaluation.statistics import Interval, paired_interval, pass_at_k, wilson_interval
from fastgrpo.rollouts import means
from fastgrpo.rollouts.metrics import columns, is_right, trajectory_metrics


@dataclass(frozen=True)
class EvalSet:
    """One task's problems in an evaluation."""

    name: str
    problems: Sequence[Problem]
    category: str | None = None


def summarise(
    eval_sets: Sequence[EvalSet], policies: Mapping[str, Mapping[str, list[Group]]], training: TrainingPrompts | None
) -> EvalResult:
    """Compare the policies. `policies` has each task's groups for "base", and for any "warm" and "trained"."""
    tasks = {}
    for eval_set in eval_sets:
        groups = {policy: by_task[eval_set.name] for policy, by_task in policies.items()}
        tasks[eval_set.name] = _task_result(eval_set, groups, training)
    categories: dict[str, dict[str, Metrics]] = defaultdict(dict)
    for category in dict.fromkeys(each.category for each in eval_sets if each.category):
        members = [task for task in tasks.values() if task.category == category]
        for policy in policies:
            categories[category][policy] = means(task.policies[policy] for task in members)
    return EvalResult(tasks, dict(categories))


def problem_metrics(groups: Sequence[Group]) -> list[Metrics]:
    """Return each problem's means over its samples. A metric that does not apply to a problem is absent."""
    trajectories = chain.from_iterable(group.trajectories for group in groups)
    has_gym_score = any(each.score.gym_score is not None for each in trajectories)
    rows = []
    for group in groups:
        samples = [dict(trajectory_metrics(each)) for each in group.trajectories]
        if has_gym_score:
            # The library gives 0 to a missing answer; text that was unsafe to hand it counts the same.
            for sample in samples:
                sample["gym_score"] = sample["gym_score"] or 0.0
        complete_skill(samples)
        rows.append(means(samples) | _pass_rates(group))
    return rows


def complete_skill(rows: Sequence[dict[str, Any]]) -> None:
    """If some rows have a lenient verdict, give the rest their strict one in its place."""
    # Games and code get a lenient verdict only where they were given room to finish.
    if any(row.get(SKILL) is not None for row in rows):
        for row in rows:
            if row.get(SKILL) is None and row.get("accuracy") is not None:
                row[SKILL] = row["accuracy"]


def largest_difference(metric: str, values: Sequence[float]) -> float:
    """Return how far two values of the metric can lie apart. A reward has no scale but the one that it shows."""
    return 1.0 if is_rate(metric) else max(values) - min(values)


def _task_result(
    eval_set: EvalSet, policies: Mapping[str, list[Group]], training: TrainingPrompts | None
) -> TaskResult:
    rows = {policy: problem_metrics(groups) for policy, groups in policies.items()}
    complete_skill(list(chain(*rows.values())))
    problems = [group.problem for group in policies["base"]]
    answers = Counter(problem.answer for problem in problems if problem.answer is not None)
    samples = [each for group in chain(*policies.values()) for each in group.trajectories]
    result = TaskResult(
        n=len(problems),
        base=means(rows["base"]),
        trained=means(rows["trained"]) if "trained" in rows else None,
        gain=_gains(rows["base"], rows["trained"]) if "trained" in rows else {},
        ci95={policy: _intervals(own) for policy, own in rows.items()},
        commonest_answer_rate=max(answers.values()) / answers.total() if answers else None,
        training_overlap=training.overlap(problems) if training else None,
        too_long=len(eval_set.problems) - len(problems),
        scorer_errors=sum(each.score.error is not None for each in samples),
        category=eval_set.category,
        warm=means(rows["warm"]) if "warm" in rows else None,
        gain_over_warm=_gains(rows["warm"], rows["trained"]) if "warm" in rows else {},
        starts_from_adapter=bool(training and training.starts_from_adapter),
        held_out_by_seed=eval_set.problems[0].seed is not None,
        out_of_room=sum(each.is_out_of_room for each in samples),
    )
    labels = eval_set.problems[0].labels
    if not labels:
        return result
    *_, last = policies.values()
    return replace(
        result,
        classes=class_results(policies, labels),
        confusions=confusions(last, labels),
        without_label=share_without_label(last, labels),
    )


def _intervals(rows: Sequence[Metrics]) -> dict[str, Interval]:
    rates = {name: values for name, values in columns(rows).items() if is_rate(name)}
    return {name: wilson_interval(fmean(values), len(values)) for name, values in rates.items()}


def _gains(base: Sequence[Metrics], trained: Sequence[Metrics]) -> dict[str, Gain]:
    differences = []
    for before, after in zip(base, trained, strict=True):
        differences.append({name: after[name] - before[name] for name in before if name in after})
    seen = columns([*base, *trained])
    gains = {}
    for name, values in columns(differences).items():
        gains[name] = Gain(fmean(values), paired_interval(values, largest_difference(name, seen[name])))
    return gains


def _pass_rates(group: Group) -> Metrics:
    """Return pass@k for each power of two up to the number of samples, and for that number."""
    verdicts = [is_right(each.score) for each in group.trajectories if each.score.correct is not None]
    if len(verdicts) < 2:
        return {}
    sizes = sorted({2**power for power in range(len(verdicts).bit_length())} | {len(verdicts)})
    return {f"pass@{k}": pass_at_k(len(verdicts), sum(verdicts), k) for k in sizes}
