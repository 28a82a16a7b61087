"""The harness's figures for base and trained, side by side."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np
from tabulate import tabulate

from fastgrpo.evaluation.statistics import Interval, paired_interval

Output = Mapping[str, Any]  # what the harness's `simple_evaluate` returns


@dataclass(frozen=True)
class Figure:
    value: float
    stderr: float | None  # the harness's own

    def __str__(self) -> str:
        return f"{self.value:.4f}" if self.stderr is None else f"{self.value:.4f} ± {self.stderr:.4f}"


@dataclass(frozen=True)
class Gain:
    value: float
    ci95: Interval | None  # paired by problem, where the metric is a mean over them

    def __str__(self) -> str:
        return f"{self.value:+.4f}" + (" [{:+.4f}, {:+.4f}]".format(*self.ci95) if self.ci95 else "")


@dataclass(frozen=True)
class Metric:
    base: Figure
    trained: Figure | None
    gain: Gain | None
    higher_is_better: bool | None


@dataclass(frozen=True)
class Benchmark:
    """One of the harness's tasks or groups."""

    n: int
    total: int  # the problems that it has, of which --size may have taken only `n`
    shots: int | None
    version: str | None
    metrics: dict[str, Metric]  # by the harness's "METRIC,FILTER"


@dataclass(frozen=True)
class BenchmarkResult:
    harness: str  # its version
    tasks: dict[str, Benchmark]
    notes: list[str]
    commands: list[str]  # which give the same figures

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def __str__(self) -> str:
        rows = []
        for name, task in self.tasks.items():
            size = task.n if task.n == task.total else f"{task.n} of {task.total}"
            for key, metric in task.metrics.items():
                label = key.removesuffix(",none") + (" (lower is better)" if metric.higher_is_better is False else "")
                figures = [figure for figure in (metric.base, metric.trained, metric.gain) if figure]
                rows.append([name, size, task.shots, label, *map(str, figures)])
        headers = ["task", "problems", "n-shot", "metric", "base", "trained", "gain"][: max(map(len, rows), default=0)]
        table = tabulate(rows, headers, disable_numparse=True)
        legend = f"By lm-evaluation-harness {self.harness}, with its standard errors."
        if "gain" in headers:
            legend += " Brackets hold a gain's paired 95% interval."
        commands = [f"  {command}" for command in self.commands]
        return "\n".join([table, "", legend, *self.notes, "To reproduce:", *commands])


def compare(base: Output, trained: Output | None) -> dict[str, Benchmark]:
    """Return each task and group for which the harness gave figures."""
    benchmarks = {}
    for name, figures in base["results"].items():
        keys = [key for key in figures if "," in key and "_stderr," not in key and _is_number(figures[key])]
        sizes = [base["n-samples"][task] for task in _tasks_of(base, name)]
        version = base["versions"].get(name)
        if keys:
            benchmarks[name] = Benchmark(
                n=sum(min(size["effective"], size["original"]) for size in sizes),
                total=sum(size["original"] for size in sizes),
                shots=base["n-shot"].get(name),
                version=None if version in (None, "N/A") else str(version),
                metrics={key: _metric(base, trained, name, key) for key in keys},
            )
    return benchmarks


def _metric(base: Output, trained: Output | None, name: str, key: str) -> Metric:
    higher_is_better = base["higher_is_better"].get(name, {}).get(key.rpartition(",")[0])
    before = _figure(base, name, key)
    if not (trained and _is_number(trained["results"][name].get(key))):
        return Metric(before, None, None, higher_is_better)
    after = _figure(trained, name, key)
    interval = _interval(_scores(base, name, key), _scores(trained, name, key))
    return Metric(before, after, Gain(after.value - before.value, interval), higher_is_better)


def _figure(output: Output, name: str, key: str) -> Figure:
    figures = output["results"][name]
    stderr = figures.get("_stderr,".join(key.rsplit(",", 1)))
    return Figure(float(figures[key]), float(stderr) if _is_number(stderr) else None)


def _scores(output: Output, name: str, key: str) -> dict[tuple[str, int], float]:
    """Return each problem's score, or none if the figure is not their mean, as a perplexity or BLEU is not."""
    metric, _, used_filter = key.rpartition(",")
    scores = {}
    for task in _tasks_of(output, name):
        for sample in output["samples"][task]:
            if sample["filter"] == used_filter and _is_number(sample.get(metric)):
                scores[task, sample["doc_id"]] = float(sample[metric])
    is_mean = scores and math.isclose(fmean(scores.values()), output["results"][name][key], abs_tol=1e-9)
    return scores if is_mean else {}


def _interval(before: Mapping[Any, float], after: Mapping[Any, float]) -> Interval | None:
    if not before or before.keys() != after.keys():
        return None
    scores = [*before.values(), *after.values()]
    bound = max(1.0, max(scores) - min(scores))
    return paired_interval([after[problem] - before[problem] for problem in before], bound)


def _tasks_of(output: Output, name: str) -> list[str]:
    """Return the tasks in a group, or the task itself."""
    if name in output["n-samples"]:
        return [name]
    return [task for member in output["group_subtasks"].get(name, ()) for task in _tasks_of(output, member)]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) and math.isfinite(value)
