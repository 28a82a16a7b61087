"""`fastgrpo compare`: whether some runs did better than others, beyond the luck of the problems and of the seeds."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from pathlib import Path
from statistics import fmean, stdev
from typing import Literal

from fastgrpo.core import UserError
from fastgrpo.core.records import Metrics
from fastgrpo.evaluation.lines import ProblemLine, read_lines
from fastgrpo.evaluation.records import from_record
from fastgrpo.evaluation.report import find_runs, read_settings
from fastgrpo.evaluation.results import SKILL, Table, gain_cell, headline, is_rate, label
from fastgrpo.evaluation.statistics import Interval, paired_interval, welch_interval
from fastgrpo.evaluation.summary import complete_skill, largest_difference, problem_metrics
from fastgrpo.runs import RunFolder

Verdict = Literal["better", "worse", "cannot tell"]
Problems = dict[tuple[str, str | None], Metrics]  # the final policy's means on one task, by question and answer

_SEED = "train.seed"
_IGNORED_SETTINGS = (_SEED, "weights", "tracking.", "hub.")


@dataclass(frozen=True)
class _Run:
    path: str
    settings: dict[str, str]
    tasks: dict[str, Problems]


@dataclass(frozen=True)
class Difference:
    """A minus B, on the problems that every run was evaluated on."""

    task: str
    metric: str
    n: int
    a: list[float]  # each run's mean
    b: list[float]
    difference: float
    ci95: Interval  # paired over the problems, for these very runs
    seeds_ci95: Interval | None  # Welch's, over the runs; None unless each side has two seeds
    verdict: Verdict
    reason: str


@dataclass(frozen=True)
class Comparison:
    a: list[str]
    b: list[str]
    differences: list[Difference]
    settings: dict[str, dict[str, list[str]]]  # those that are not the same in all runs, with each side's values
    notes: list[str]

    def __str__(self) -> str:
        figures = Table(["", "", "problems", "A", "B", "A - B, over problems", "over seeds"])
        verdicts = []
        for each in self.differences:
            own = {other.metric: (other.a, other.b) for other in self.differences if other.task == each.task}
            if each.metric == "accuracy" and own.get(SKILL) == own["accuracy"]:
                continue  # the row would repeat that of skill
            name = label(each.metric, own)
            means = [_format_mean(each.metric, side) for side in (each.a, each.b)]
            difference = gain_cell(each.metric, each.difference, each.ci95)
            seeds = gain_cell(each.metric, 0, each.seeds_ci95).interval if each.seeds_ci95 else ""
            figures.add_row(each.task, name, str(each.n), *means, difference, seeds)
            verdicts.append(textwrap.fill(f"{each.task}, {name}: {each.reason}", 110))
        settings = Table(["setting", "A", "B"])
        for key, values in self.settings.items():
            settings.add_row(key, ", ".join(values["a"]), ", ".join(values["b"]))
        blocks = [
            f"A: {', '.join(self.a)}\nB: {', '.join(self.b)}",
            f"{figures}\nBrackets hold 95% intervals, and sd is the standard deviation between runs.",
            str(settings) if self.settings else "No setting differs, but for the seed.",
            "\n".join(self.notes + verdicts),
        ]
        return "\n\n".join(blocks)


def compare(a: Sequence[Path], b: Sequence[Path]) -> Comparison:
    """Compare the runs in or below the folders `a` with those of `b`, task by task."""
    runs_a, runs_b = _read_side(a), _read_side(b)
    paths_a = [run.path for run in runs_a]
    paths_b = [run.path for run in runs_b]
    on_both = set(paths_a) & set(paths_b)
    if on_both:
        raise UserError(f"{min(on_both)} is on both sides.")
    settings = _differing_settings(runs_a, runs_b)
    notes = []
    for side in ("a", "b"):
        mixed = [key for key, values in settings.items() if len(values[side]) > 1]
        if mixed:
            notes.append(f"The runs of {side.upper()} differ in {', '.join(mixed)}, and not only in their seed.")

    differences = []
    has_seeds = _has_distinct_seeds(runs_a) and _has_distinct_seeds(runs_b)
    runs = runs_a + runs_b
    has_one_task = all(len(run.tasks) == 1 for run in runs)  # it is then the same one under any label
    for task in runs[0].tasks:
        problems = [next(iter(run.tasks.values())) if has_one_task else run.tasks.get(task, {}) for run in runs]
        in_all = set(problems[0]).intersection(*problems)
        shared = [list(map(itemgetter(key), problems)) for key in problems[0] if key in in_all]  # [problems, runs]
        if not shared:
            continue
        most = max(map(len, problems))
        if len(shared) < most:
            notes.append(f"{task}: only the {len(shared)} problems that all runs share are compared, of up to {most}.")
        metrics = _compared_metrics(list(chain(*shared)))
        for metric in metrics:
            values = [list(map(itemgetter(metric), rows)) for rows in shared if _all_have(metric, rows)]
            if values:
                differences.append(_difference(task, metric, values, len(runs_a), has_seeds))
        if not is_rate(metrics[0]) and any("reward" in key for key in settings):
            notes.append(f"{task}: the runs have different rewards, so these figures may not measure the same thing.")
    if not differences:
        raise UserError(
            "The runs share no evaluated problem. Evaluate each on one task with `fastgrpo eval`, "
            "and compare the folders that it names."
        )
    return Comparison(paths_a, paths_b, differences, settings, notes)


def _has_distinct_seeds(runs: Sequence[_Run]) -> bool:
    return len(runs) > 1 and len({run.settings.get(_SEED) for run in runs}) == len(runs)


def _all_have(metric: str, rows: Sequence[Metrics]) -> bool:
    return all(metric in row for row in rows)


def _compared_metrics(rows: Sequence[Metrics]) -> list[str]:
    """Return skill, then strict accuracy, and format unless it is the same throughout."""
    complete_skill(rows)
    first = headline([metric for metric in rows[0] if _all_have(metric, rows)])
    metrics = [SKILL, "accuracy"] if first == SKILL else [first]
    if len({row["format"] for row in rows}) > 1:
        metrics.append("format")
    return metrics


def _difference(task: str, metric: str, values: list[list[float]], count_a: int, has_seeds: bool) -> Difference:
    """Compare the first `count_a` runs with the rest. `values` is [problems, runs]."""
    gaps = [fmean(runs[:count_a]) - fmean(runs[count_a:]) for runs in values]
    over_problems = paired_interval(gaps, largest_difference(metric, list(chain(*values))))
    means = [fmean(run) for run in zip(*values, strict=True)]
    a, b = means[:count_a], means[count_a:]
    over_seeds = welch_interval(a, b) if has_seeds else None
    verdict, reason = _verdict(over_problems, over_seeds)
    return Difference(task, metric, len(gaps), a, b, fmean(gaps), over_problems, over_seeds, verdict, reason)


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
    folders = chain.from_iterable(find_runs(path.expanduser()) for path in paths)
    unique = dict.fromkeys(folder.path.resolve() for folder in folders)
    return [_read_run(RunFolder(path)) for path in unique]


def _read_run(folder: RunFolder) -> _Run:
    if not (folder.evaluation.is_file() and folder.eval_problems.is_file()):
        raise UserError(
            f"{folder.path} has no finished evaluation. Finish the run, or give the folder that `fastgrpo eval` names."
        )
    files = [folder.config, folder.eval_settings]
    if folder.path.parent.name == "evals":  # an evaluation in a run's folder also has that run's settings
        files.insert(0, RunFolder(folder.path.parent.parent).config)
    settings: dict[str, str] = {}
    for file in filter(Path.is_file, files):
        settings |= read_settings(file)[0]
    policy = "trained" if folder.config.is_file() or "weights" in settings else "base"
    records = list(read_lines(folder.eval_problems, ProblemLine))
    counts = Counter(record["policy"] for record in records)
    if not counts["base"] or counts["base"] != counts[policy]:
        raise UserError(f"{folder.eval_problems} is damaged: some of its problems are missing.")
    tasks: dict[str, Problems] = {}
    for group in (from_record(record) for record in records if record["policy"] == policy):
        problem = group.problem
        tasks.setdefault(problem.task, {})[problem.question, problem.answer] = problem_metrics([group])[0]
    return _Run(str(folder.path), settings, tasks)


def _differing_settings(a: list[_Run], b: list[_Run]) -> dict[str, dict[str, list[str]]]:
    runs = a + b
    # A script's arguments are not a config's keys, so between the two only the keys that all runs have count.
    mixes_scripts_and_configs = len({"train.steps" in run.settings for run in runs}) > 1
    differing = {}
    for key in dict.fromkeys(chain.from_iterable(run.settings for run in runs)):
        is_comparable = not mixes_scripts_and_configs or all(key in run.settings for run in runs)
        if is_comparable and not key.startswith(_IGNORED_SETTINGS) and len(_values_of(key, runs)) > 1:
            differing[key] = {"a": _values_of(key, a), "b": _values_of(key, b)}
    return differing


def _values_of(key: str, runs: Sequence[_Run]) -> list[str]:
    return list(dict.fromkeys(run.settings.get(key, "unset") for run in runs))


def _format_mean(metric: str, means: Sequence[float]) -> str:
    mean = f"{fmean(means):.1%}" if is_rate(metric) else f"{fmean(means):.3f}"
    scale = 100 if is_rate(metric) else 1
    return f"{mean}, sd {scale * stdev(means):.3g}" if len(means) > 1 else mean
