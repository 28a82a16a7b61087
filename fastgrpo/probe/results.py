"""What a probe found, and how it is shown."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from fastgrpo.config.settings import as_assignments
from fastgrpo.core import console
from fastgrpo.core.records import Group, Trajectory
from fastgrpo.evaluation.results import Table
from fastgrpo.rollouts import training_metrics

ENOUGH = 0.2  # the share of groups with both right and wrong answers at which GRPO does well alone
SOLVED = 0.9
_SHOWN = 3  # completions of a task
_WIDTH = 110
_LEGEND = (
    "skill: right in any layout, within the token limit. strict, and the rest: right as training reads it.\n"
    "signal: groups whose rewards differ. mixed: groups with both right and wrong answers."
)

Settings = dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class Sample:
    question: str
    answer: str | None
    completion: str
    verdict: str


@dataclass(frozen=True)
class Measurement:
    """The model on one task at one difficulty. The rates are None where they do not apply, or no prompt fits."""

    task: str
    level: int | None  # None for the task as it is configured
    params: dict[str, Any]
    n: int
    accuracy: float | None = None
    lenient_accuracy: float | None = None
    pass_at_k: float | None = None
    signal: float | None = None  # the share of groups whose rewards differ
    mixed: float | None = None  # the share with right and wrong answers; the rest of the signal teaches other rewards
    truncated: float | None = None
    format: float | None = None
    distinct: float | None = None  # the share of completions that repeat no other in their group
    samples: list[Sample] = field(default_factory=list)

    @classmethod
    def of(cls, task: str, level: int | None, params: dict[str, Any], groups: Sequence[Group]) -> Self:
        metrics = training_metrics(groups)
        rates = {name: metrics.get(name) for name in ("accuracy", "lenient_accuracy", "signal", "truncated", "format")}
        if groups:
            rates["distinct"] = fmean(map(_distinct_share, groups))
        if "accuracy" in metrics:
            rates["pass_at_k"] = fmean(True in _verdicts(group) for group in groups)
            rates["mixed"] = fmean(len(_verdicts(group)) > 1 for group in groups)
        return cls(task, level, params, len(groups), **rates, samples=_choose_samples(groups) if level is None else [])

    @property
    def skill(self) -> float | None:
        return self.accuracy if self.lenient_accuracy is None else self.lenient_accuracy

    @property
    def useful(self) -> float:
        """The share of groups that teach the task."""
        return (self.signal if self.mixed is None else self.mixed) or 0.0

    @property
    def is_solved(self) -> bool:
        return (self.accuracy or 0.0) >= SOLVED

    @property
    def lacks_signal(self) -> bool:
        return self.useful < ENOUGH and not self.is_solved


@dataclass(frozen=True)
class Trial:
    """The tasks' own problems, sampled under some settings."""

    name: str
    settings: Settings  # all that differ from the user's
    tasks: list[Measurement]
    is_taken: bool = False  # whether the command has these settings

    def mean(self, rate: str) -> float:
        return fmean(getattr(task, rate) or 0.0 for task in self.tasks)

    @property
    def lacks_signal(self) -> bool:
        return any(task.lacks_signal for task in self.tasks)


@dataclass(frozen=True)
class Recommendation:
    task: str
    reason: str
    settings: Settings

    def __str__(self) -> str:
        reason = textwrap.fill(f"{self.task}: {self.reason}", _WIDTH)
        flags = console.command_line(word for each in as_assignments(self.settings) for word in ("--set", each))
        return f"{reason}\n    {flags}".rstrip()


@dataclass(frozen=True)
class ProbeResult:
    k: int  # samples for each problem
    levels: list[Measurement]
    trials: list[Trial]
    recommendations: list[Recommendation]
    command: str

    def __str__(self) -> str:
        own = [each for each in self.levels if each.level is None]
        blocks = [_show_samples(each, "as set") for each in own]
        taken = [trial for trial in self.trials if trial.is_taken]
        if taken:
            blocks += [_show_samples(each, f"with {taken[-1].name}") for each in taken[-1].tasks]
        blocks += [f"{self._table()}\n{_LEGEND}", *map(str, self.recommendations), f"To train:\n{self.command}"]
        return console.printable("\n\n".join(blocks))

    def _table(self) -> Table:
        rate_names = ["skill", "strict", f"pass@{self.k}", "signal", "mixed", "truncated", "format"]
        table = Table(["task", "tried", "problems", *rate_names])
        rows = [("as set" if each.level is None else f"level {each.level}", each) for each in self.levels]
        rows += [(trial.name, each) for trial in self.trials for each in trial.tasks]
        for name, each in rows:
            rates = each.skill, each.accuracy, each.pass_at_k, each.signal, each.mixed, each.truncated, each.format
            table.add_row(each.task, name, str(each.n), *("" if rate is None else f"{rate:.0%}" for rate in rates))
        return table


def _verdicts(group: Group) -> set[bool | None]:
    return {trajectory.score.correct for trajectory in group.trajectories}


def _distinct_share(group: Group) -> float:
    return len({each.text for each in group.trajectories}) / len(group.trajectories)


def _choose_samples(groups: Sequence[Group]) -> list[Sample]:
    """Return the first completion of a few groups, with as many different verdicts as they have."""
    samples = []
    for group in groups:
        first = group.trajectories[0]
        samples.append(Sample(group.problem.question, group.problem.answer, first.text, _verdict(first)))
    verdicts = [sample.verdict for sample in samples]
    order = sorted(range(len(samples)), key=lambda at: verdicts[:at].count(verdicts[at]))
    return [samples[at] for at in order[:_SHOWN]]


def _verdict(trajectory: Trajectory) -> str:
    score = trajectory.score
    if score.correct is None:
        verdict = "no reward" if score.reward is None else f"reward {score.reward:.2f}"
    elif score.correct:
        verdict = "right"
    else:
        verdict = "right, but not where it is read" if score.lenient else "wrong"
    return f"{verdict}, cut off" if trajectory.truncated else verdict


def _show_samples(measurement: Measurement, when: str) -> str:
    lines = [f"{measurement.task}, {when}:"]
    for sample in measurement.samples:
        lines.append(f"  asked  {_shortened(sample.question, 1)}")
        if sample.answer is not None:
            lines.append(f"  wanted {_shortened(sample.answer, 1)}")
        lines += [f"  got    {_shortened(sample.completion, 3)}  ({sample.verdict})", ""]
    return "\n".join(lines).rstrip()


def _shortened(text: str, lines: int) -> str:
    """Return the text without line breaks, so that it cannot pass for our own, and without a long middle."""
    text = text.strip().replace("\n", "\\n")
    half = lines * (_WIDTH - 14) // 2
    return text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}"
