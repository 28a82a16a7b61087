"""`fastgrpo compare`: whether some runs did better than others, beyond the luck of the problems and of the seeds."""

import json
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal

from fastgrpo.config import yaml_files
from fastgrpo.core.errors import UserError
from fastgrpo.evaluation.lines import ProblemLine, read_lines
from fastgrpo.evaluation.records import from_record
from fastgrpo.evaluation.report import find_runs, settings_of
from fastgrpo.evaluation.results import SKILL, Cell, Table, gain_cell, headline, is_rate, label
from fastgrpo.evaluation.statistics import Interval, paired_interval, welch_interval
from fastgrpo.evaluation.summary import complete_skill, problem_metrics
from fastgrpo.rollouts.metrics import Metrics
from fastgrpo.runs.folder import RunFolder

Verdict = Literal["better", "worse", "cannot tell"]

_SEED = "train.seed"
_BESIDE_THE_POINT = (_SEED, "weights", "tracking.", "hub.")


@dataclass(frozen=True)
class _Run:
    path: Path
    settings: dict[str, str]
    problems: dict[str, dict[tuple[str, str | None], Metrics]]
    """By task, and by question and answer: the final policy's means."""


@dataclass(frozen=True)
class Difference:
    """A minus B, on the problems that every run was evaluated on."""

    task: str
    metric: str
    n: int
    a: list[float]
    """Each run's mean."""
    b: list[float]
    difference: float
    ci95: Interval
    """Paired over the problems, for these very runs."""
    seeds_ci95: Interval | None
    """Welch's, over the runs. None unless each side has two seeds."""
    verdict: Verdict
    reason: str


@dataclass(frozen=True)
class Comparison:
    a: list[str]
    b: list[str]
    differences: list[Difference]
    settings: dict[str, dict[str, list[str]]]
    """Those that are not the same in all runs, with each side's values."""
    notes: list[str]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def __str__(self) -> str:
        rows, verdicts = [], []
        for each in self.differences:
            own = {other.metric: (other.a, other.b) for other in self.differences if other.task == each.task}
            if each.metric == "accuracy" and own.get(SKILL) == own["accuracy"]:
                continue
            name = label(each.metric, own)
            means = [_spread(each.metric, side) for side in (each.a, each.b)]
            seeds = gain_cell(each.metric, 0, each.seeds_ci95).interval if each.seeds_ci95 else ""
            difference = gain_cell(each.metric, each.difference, each.ci95)
            rows.append([*map(Cell, [each.task, name, str(each.n), *means]), difference, Cell(seeds)])
            verdicts.append(textwrap.fill(f"{each.task}, {name}: {each.reason}", 110))
        figures = Table(["", "", "problems", "A", "B", "A - B, over problems", "over seeds"], rows)
        legend = "Brackets hold 95% intervals, and sd is the standard deviation between runs."
        differing = [
            [Cell(key), *(Cell(", ".join(own)) for own in sides.values())] for key, sides in self.settings.items()
        ]
        settings = (
            str(Table(["setting", "A", "B"], differing)) if differing else "No setting differs, but for the seed."
        )
        sides = f"A: {', '.join(self.a)}\nB: {', '.join(self.b)}"
        return "\n\n".join([sides, f"{figures}\n{legend}", settings, "\n".join([*self.notes, *verdicts])])


def compare(a: Sequence[Path], b: Sequence[Path]) -> Comparison:
    sides = [_read_side(paths) for paths in (a, b)]
    if both := {run.path for run in sides[0]} & {run.path for run in sides[1]}:
        raise UserError(f"{min(both)} is on both sides.")
    runs = [*sides[0], *sides[1]]
    settings = _differing_settings(*sides)
    notes = [
        f"The runs of {name} differ in {', '.join(keys)}, and not only in their seed."
        for name, keys in _mixed(settings)
    ]
    # A single task is the same one under any label, if it has the same problems.
    names = [next(iter(run.problems)) if all(len(each.problems) == 1 for each in runs) else None for run in runs]
    differences = []
    for task in runs[0].problems:
        own = [run.problems.get(name or task, {}) for run, name in zip(runs, names, strict=True)]
        if not (shared := [key for key in own[0] if all(key in each for each in own)]):
            continue
        if len(shared) < (most := max(map(len, own))):
            notes.append(f"{task}: only the {len(shared)} problems that all runs share are compared, of up to {most}.")
        tables = [[each[key] for key in shared] for each in own]
        metrics = _compared_metrics([row for table in tables for row in table])
        for metric in metrics:
            if rows := [at for at in range(len(shared)) if all(metric in table[at] for table in tables)]:
                values = [[table[at][metric] for at in rows] for table in tables]
                differences.append(_difference(task, metric, values, sides))
        if not is_rate(metrics[0]) and any("reward" in key for key in settings):
            notes.append(f"{task}: the runs have different rewards, so these figures may not measure the same thing.")
    if not differences:
        raise UserError(
            "The runs share no evaluated problem. Evaluate each on one task with `fastgrpo eval`, "
            "and compare the folders that it names."
        )
    a_paths, b_paths = ([str(run.path) for run in side] for side in sides)
    return Comparison(a_paths, b_paths, differences, settings, notes)


def _compared_metrics(rows: Sequence[Metrics]) -> list[str]:
    """Skill, then strict accuracy, and format unless it is the same throughout."""
    complete_skill(rows)
    first = headline([metric for metric in rows[0] if all(metric in row for row in rows)])
    metrics = [SKILL, "accuracy"] if first == SKILL else [first]
    if len({row["format"] for row in rows}) > 1:
        metrics.append("format")
    return metrics


def _difference(task: str, metric: str, values: list[list[float]], sides: Sequence[Sequence[_Run]]) -> Difference:
    """`values` is [runs, problems], with A's runs first."""
    a, b = values[: len(sides[0])], values[len(sides[0]) :]
    gaps = [fmean(own) - fmean(other) for own, other in zip(zip(*a, strict=True), zip(*b, strict=True), strict=True)]
    everything = [value for run in values for value in run]
    over_problems = paired_interval(gaps, 1.0 if is_rate(metric) else max(everything) - min(everything))
    means = [*map(fmean, a)], [*map(fmean, b)]
    has_seeds = all(1 < len(side) == len({run.settings.get(_SEED) for run in side}) for side in sides)
    over_seeds = welch_interval(*means) if has_seeds else None
    verdict, reason = _verdict(over_problems, over_seeds)
    return Difference(task, metric, len(gaps), *means, fmean(gaps), over_problems, over_seeds, verdict, reason)


def _verdict(over_problems: Interval, over_seeds: Interval | None) -> tuple[Verdict, str]:
    if over_problems[0] <= 0 <= over_problems[1]:
        return "cannot tell", "The data cannot tell: the difference is within the luck of the problems."
    side: Verdict = "better" if over_problems[0] > 0 else "worse"
    if over_seeds is None:
        return "cannot tell", (
            f"A's weights are {side} than B's, but the data cannot tell the change from the luck of a seed. "
            f"Give each side three runs with different {_SEED}."
        )
    if over_seeds[0] <= 0 <= over_seeds[1]:
        return "cannot tell", f"The data cannot tell: A is {side} here, but runs differ as much by their seed."
    return side, f"A is {side} than B, beyond the luck of the problems and of the seeds."


def _read_side(paths: Sequence[Path]) -> list[_Run]:
    folders = {folder.path.resolve(): folder for path in paths for folder in find_runs(path.expanduser())}
    return [_read(RunFolder(path)) for path in folders]


def _read(folder: RunFolder) -> _Run:
    if not (folder.evaluation.is_file() and folder.eval_problems.is_file()):
        raise UserError(
            f"{folder.path} has no finished evaluation. Finish the run, or give the folder that `fastgrpo eval` names."
        )
    # An evaluation in a run's evals/ also has that run's settings.
    files = [RunFolder(folder.path.parent.parent).config] if folder.path.parent.name == "evals" else []
    settings: dict[str, str] = {}
    for file in filter(Path.is_file, [*files, folder.config, folder.eval_settings]):
        settings |= _read_settings(file)
    policy = "trained" if folder.config.is_file() or "weights" in settings else "base"
    records = list(read_lines(folder.eval_problems, ProblemLine))
    counts = Counter(record["policy"] for record in records)
    if not counts["base"] == counts[policy] > 0:
        raise UserError(f"{folder.eval_problems} is damaged: some of its problems are missing.")
    problems: dict[str, dict[tuple[str, str | None], Metrics]] = {}
    for group in (from_record(record) for record in records if record["policy"] == policy):
        problem = group.problem
        problems.setdefault(problem.task, {})[problem.question, problem.answer] = problem_metrics([group])[0]
    return _Run(folder.path, settings, problems)


def _read_settings(file: Path) -> dict[str, str]:
    try:
        return settings_of(yaml_files.read_mapping(file))
    except (LookupError, TypeError, AttributeError):
        raise UserError(f"{file} is damaged, or fastgrpo did not write it.") from None


def _differing_settings(a: Sequence[_Run], b: Sequence[_Run]) -> dict[str, dict[str, list[str]]]:
    keys = [key for run in (*a, *b) for key in run.settings if not key.startswith(_BESIDE_THE_POINT)]
    if len({"train.steps" in run.settings for run in (*a, *b)}) > 1:  # a config's keys are not a script's arguments
        keys = [key for key in keys if all(key in run.settings for run in (*a, *b))]
    sides = {"a": a, "b": b}
    values = {
        key: {name: list(dict.fromkeys(run.settings.get(key, "unset") for run in side)) for name, side in sides.items()}
        for key in keys
    }
    return {key: own for key, own in values.items() if len({*own["a"], *own["b"]}) > 1}


def _mixed(settings: Mapping[str, Mapping[str, list[str]]]) -> list[tuple[str, list[str]]]:
    found = ((name.upper(), [key for key, own in settings.items() if len(own[name]) > 1]) for name in "ab")
    return [(name, keys) for name, keys in found if keys]


def _spread(metric: str, means: Sequence[float]) -> str:
    mean, scale = (f"{fmean(means):.1%}", 100) if is_rate(metric) else (f"{fmean(means):.3f}", 1)
    return f"{mean}, sd {scale * stdev(means):.3g}" if len(means) > 1 else mean
