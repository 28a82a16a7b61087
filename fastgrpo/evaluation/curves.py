"""Training curves as inline SVG, quick enough to redraw at every step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from statistics import fmean
from typing import Any

from fastgrpo.evaluation.results import render

Records = Sequence[Mapping[str, Any]]
Point = tuple[float, float]
Series = tuple[list[Point], list[Point]]  # a run's curve, and its held-out dots

_MAIN = {
    "reward": ("Reward", "mean of the rollouts"),
    "accuracy": ("Accuracy", "strict: right, and in the run's layout"),
    "signal": ("Signal", "groups whose rewards differ"),
    "length": ("Length", "tokens per completion"),
    "entropy": ("Entropy", "nats per token"),
    "kl": ("KL", "from the starting policy, per token"),
}
_MAX_CHARTS = 24
_MAX_POINTS = 300
_FEW_POINTS = 20  # up to this many are drawn as they are; more get a moving mean


@dataclass(frozen=True)
class Line:
    """One run's part of a chart. Points are percentages of the plot, from its top left corner."""

    raw: list[Point]
    smooth: list[Point]
    held_out: list[tuple[Point, str]]
    latest: str

    @property
    def dots(self) -> list[Point]:
        """The points to mark: all of a short line, or else its end."""
        return self.smooth if len(self.smooth) <= _FEW_POINTS else self.smooth[-1:]


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def draw_curves(metrics: Records, validation: Records = ()) -> str:
    """Return an HTML fragment with the curves of these lines of metrics.jsonl and validation.jsonl."""
    return render("curves.html", charts=make_charts([(metrics, validation)]))


def make_charts(runs: Sequence[tuple[Records, Records]]) -> list[Chart]:
    """Return a chart for each metric, with a line for each run's metrics. A run that is alone has its validations."""
    records = list(chain.from_iterable(metrics for metrics, _ in runs))
    titles = {key: _titles(key) for key in dict.fromkeys(chain(_MAIN, *records))}
    charted = [(key, title) for key, title in titles.items() if title][:_MAX_CHARTS]
    last_step = max((step for step, _ in _points(records, "step")), default=0)
    charts = []
    for key, title in charted:
        series = [(_points(metrics, key), _held_out(held, key) if len(runs) == 1 else []) for metrics, held in runs]
        charts.append(_chart(*title, series, is_rate=_split(key)[1] in ("accuracy", "signal"), width=last_step))
    return charts


def validation_charts(runs: Sequence[tuple[Records, Records]], warm_seconds: Sequence[float]) -> list[Chart]:
    """Return charts of the runs' validation scores, by step and by the time that they had trained for."""
    by_step = [_points(validation, "score") for _, validation in runs]
    if not any(by_step):
        return []
    by_time = []
    for (metrics, _), scores, before in zip(runs, by_step, warm_seconds, strict=True):
        durations = _points(metrics, "seconds")
        totals = accumulate(seconds for _, seconds in durations)
        elapsed = {step: total for (step, _), total in zip(durations, totals, strict=True)}
        by_time.append([((before + elapsed.get(step, 0)) / 60, score) for step, score in scores])
    is_rate = all(has_skill(validation) for _, validation in runs if validation)
    note = "skill" if is_rate else "skill or reward"
    charts = []
    for unit, curves in (("step", by_step), ("minutes of training", by_time)):
        series: list[Series] = [(points, []) for points in curves]
        charts.append(_chart("Validation", f"{note}, by {unit}", series, is_rate=is_rate, smoothed=False))
    return charts


def has_skill(validation: Records) -> bool:
    """Return whether the validation's score is a share of right answers, and not a reward."""
    return all("accuracy" in metrics for metrics in validation[-1].get("tasks", {}).values())


def warm_start_charts(runs: Sequence[Records]) -> list[Chart]:
    series: list[Series] = [(_points(metrics, "loss"), []) for metrics in runs]
    return [_chart("Warm start", "loss, by its own steps", series)] if any(runs) else []


def _titles(key: str) -> tuple[str, str] | None:
    """Return the title and note of a metric's chart, or None if it gets no chart."""
    if key in _MAIN:
        return _MAIN[key]
    task, own = _split(key)
    if own in ("accuracy", "level"):
        return task or "Level", "accuracy" if own == "accuracy" else "place in the curriculum"
    if key.startswith("reward/") and key not in ("reward/accuracy", "reward/format"):
        return key.removeprefix("reward/"), "reward, before its weight"
    return None


def _split(key: str) -> tuple[str | None, str]:
    """Split a mix's task/NAME/METRIC into the task and the metric. Any other key has no task."""
    kind, *rest = key.split("/", 2)
    return (rest[0], rest[1]) if kind == "task" and len(rest) == 2 else (None, key)


def _chart(
    title: str, note: str, series: Sequence[Series], *, is_rate: bool = False, width: float = 0, smoothed: bool = True
) -> Chart:
    """Lay out the runs' points. The x axis reaches at least `width`."""
    is_alone = len(series) == 1
    curves = [_thin(points) for points, _ in series]
    longest = max(map(len, curves))
    reach = longest // _FEW_POINTS if smoothed and longest > _FEW_POINTS else 0
    means = [_moving_mean(points, min(reach, len(points) // 5)) for points in curves]
    if not is_alone:
        curves = means  # several runs' raw values would hide each other
    shown = list(chain(*curves, *(dots for _, dots in series)))
    if not shown:
        return Chart(title, note, [], [], [])
    width = max(width, *(x for x, _ in shown), *(points[-1][0] for points, _ in series if points)) or 1
    values = [value for _, value in shown]
    ticks = _ticks(0, 1) if is_rate and is_alone else _ticks(min(0, *values), max(0.04 * is_rate, *values))

    def place(point: Point) -> Point:
        height = (point[1] - ticks[0]) / (ticks[-1] - ticks[0])
        return round(100 * point[0] / width, 2), round(100 - 100 * height, 2)

    def text(value: float) -> str:
        if is_rate:
            return f"{value:.0%}"
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    lines = []
    for points, smooth, (_, dots) in zip(curves, means, series, strict=True):
        marks = [(place(dot), f"Validation at step {dot[0]:.0f}: {text(dot[1])}") for dot in dots]
        latest = text(smooth[-1][1]) if smooth else ""
        lines.append(Line(list(map(place, points)), list(map(place, smooth)), marks, latest))
    xs = [x for x in _ticks(0, width) if x <= width and (x == int(x) or width != int(width))]
    x_ticks = [(place((x, 0))[0], f"{x:,.7g}") for x in xs]
    y_ticks = [(place((0, tick))[1], f"{100 * tick:.3g}%" if is_rate else text(tick)) for tick in ticks]
    return Chart(title, note, lines, x_ticks, y_ticks)


def _points(records: Records, key: str) -> list[Point]:
    values = [(record.get("step", number), record.get(key)) for number, record in enumerate(records, 1)]
    return [(step, value) for step, value in values if isinstance(value, int | float) and math.isfinite(value)]


def _held_out(validation: Records, key: str) -> list[Point]:
    task, own = _split(key)
    means = []
    for record in validation:
        tasks = [metrics for name, metrics in record.get("tasks", {}).items() if task in (None, name)]
        values = [value for _, value in _points(tasks, own)]
        if values:
            means.append((record["step"], fmean(values)))
    return means


def _thin(points: list[Point]) -> list[Point]:
    stride = math.ceil(len(points) / _MAX_POINTS) or 1
    chunks = (zip(*points[at : at + stride], strict=True) for at in range(0, len(points), stride))
    return [(fmean(steps), fmean(values)) for steps, values in chunks]


def _moving_mean(points: list[Point], reach: int) -> list[Point]:
    values = [value for _, value in points]
    return [(step, fmean(values[max(0, at - reach) : at + reach + 1])) for at, (step, _) in enumerate(points)]


def _ticks(low: float, high: float) -> list[float]:
    """Return round numbers that span the range in about four equal steps."""
    if high - low < 1e-12:
        high = low + 1
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 2.5, 5, 10) if 4.001 * unit * factor >= high - low)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
