"""From per-problem outcomes to the figures that are printed and saved."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean

from fastgrpo.evaluation.harness import Exam, Outcome
from fastgrpo.evaluation.statistics import Interval, paired_interval, pass_at_k, wilson_interval
from fastgrpo.evaluation.table import format_result
from fastgrpo.textfiles import write_text

Metrics = dict[str, float]

_RATES = ("accuracy", "lenient_accuracy", "format", "truncated", "pass@")


@dataclass(frozen=True)
class Gain:
    """Trained minus base, on the same problems."""

    value: float
    ci95: Interval


@dataclass(frozen=True)
class TaskResult:
    n: int
    """Problems evaluated."""
    base: Metrics
    trained: Metrics | None
    """None for a bare model."""
    gain: dict[str, Gain]
    ci95: dict[str, dict[str, Interval]]
    """Wilson intervals: by "base" or "trained", then by metric."""
    commonest_answer_rate: float | None
    """The accuracy of always guessing the commonest answer."""
    training_overlap: int | None
    """How many of the problems the run trained on. None where that is unknown."""
    too_long: int
    """Problems left out because their prompts do not fit."""
    scorer_errors: int
    category: str | None


@dataclass(frozen=True)
class EvalResult:
    tasks: dict[str, TaskResult]
    categories: dict[str, dict[str, Metrics]] = field(default_factory=dict)
    """Means over a suite's tasks: by category, then by "base" or "trained"."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def save(self, path: Path) -> None:
        write_text(path, self.to_json() + "\n")

    def __str__(self) -> str:
        return format_result(self)


def summarise(
    exams: Sequence[Exam],
    base: Mapping[str, list[Outcome]],
    trained: Mapping[str, list[Outcome]] | None,
    training_questions: set[str] | None,
) -> EvalResult:
    tasks = {
        exam.name: _task_result(
            exam, base[exam.name], trained[exam.name] if trained else None, training_questions
        )
        for exam in exams
    }
    categories: dict[str, dict[str, Metrics]] = {}
    for category in dict.fromkeys(exam.category for exam in exams if exam.category):
        members = [task for task in tasks.values() if task.category == category]
        categories[category] = {"base": _means([task.base for task in members])}
        if trained:
            categories[category]["trained"] = _means([task.trained or {} for task in members])
    return EvalResult(tasks, categories)


def mean_metrics(outcomes: Sequence[Outcome]) -> Metrics:
    return _means([_problem_metrics(outcome) for outcome in outcomes])


def _task_result(
    exam: Exam, base: list[Outcome], trained: list[Outcome] | None, training_questions: set[str] | None
) -> TaskResult:
    policies = {"base": base, "trained": trained} if trained else {"base": base}
    rows = {
        policy: [_problem_metrics(outcome) for outcome in outcomes] for policy, outcomes in policies.items()
    }
    means = {policy: _means(rows[policy]) for policy in rows}
    rates = [name for name in means["base"] if name.startswith(_RATES)]
    gain = {}
    for name in rates if trained else ():
        differences = [
            after[name] - before[name] for before, after in zip(rows["base"], rows["trained"], strict=True)
        ]
        gain[name] = Gain(fmean(differences), paired_interval(differences))
    answers = Counter(outcome.answer for outcome in base if outcome.answer is not None)
    return TaskResult(
        n=len(base),
        base=means["base"],
        trained=means.get("trained"),
        gain=gain,
        ci95={
            policy: {name: wilson_interval(means[policy][name], len(base)) for name in rates}
            for policy in means
        },
        commonest_answer_rate=max(answers.values()) / len(base) if answers else None,
        training_overlap=None
        if training_questions is None
        else sum(o.question in training_questions for o in base),
        too_long=len(exam.problems) - len(base),
        scorer_errors=sum(
            s.error is not None for outcomes in policies.values() for o in outcomes for s in o.samples
        ),
        category=exam.category,
    )


def _problem_metrics(outcome: Outcome) -> Metrics:
    samples = outcome.samples
    metrics = _means(
        [
            {
                "accuracy": sample.correct,
                "lenient_accuracy": sample.lenient,
                "format": sample.format == 1,
                "truncated": sample.truncated,
                # The library gives 0 to a missing answer; text that was unsafe to hand it counts the same.
                "gym_score": None if sample.correct is None else sample.gym_score or 0.0,
                "reward": sample.reward,
                **{f"reward/{name}": value for name, value in sample.rewards.items()},
            }
            for sample in samples
        ]
    )
    if len(samples) > 1 and "accuracy" in metrics:
        right = sum(bool(sample.correct) for sample in samples)
        sizes = sorted({2**power for power in range(len(samples).bit_length())} | {len(samples)})
        metrics |= {f"pass@{k}": pass_at_k(len(samples), right, k) for k in sizes}
    return metrics


def _means(rows: Sequence[Mapping[str, float | None]]) -> Metrics:
    """Each key's mean over the rows that have a value for it."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if value is not None:
                columns.setdefault(name, []).append(value)
    return {name: fmean(values) for name, values in columns.items()}
