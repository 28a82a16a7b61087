"""An evaluation as tables of text, which the terminal and the report share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tabulate import tabulate

if TYPE_CHECKING:
    from fastgrpo.evaluation.results import EvalResult, TaskResult

# They repeat rows that are already there, or are for reference.
_UNSHOWN = ("gym_score", "reward/accuracy", "reward/format")


@dataclass(frozen=True)
class Cell:
    value: str = ""
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.value} {self.interval}".strip()


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[Cell]]

    def __str__(self) -> str:
        rows = [[str(cell) for cell in row] for row in self.rows]
        sides = ["left", *["right"] * (len(self.headers) - 1)]
        return tabulate(rows, self.headers, disable_numparse=True, colalign=sides)


def is_rate(metric: str) -> bool:
    return metric in ("accuracy", "lenient_accuracy", "format", "truncated") or metric.startswith("pass@")


def format_result(result: "EvalResult") -> str:
    if result.categories:
        tables = [str(suite_table(result)), str(category_table(result))]
        return "\n\n".join([*tables, "\n".join(suite_notes(result))])
    return "\n\n".join(
        "\n".join([f"{name}: {task.n} problems, 95% intervals in brackets", str(task_table(task)), *notes(task)])
        for name, task in result.tasks.items()
    )


def shown_metrics(task: "TaskResult") -> list[str]:
    metrics = dict.fromkeys(metric for means in task.policies.values() for metric in means)
    return sorted((metric for metric in metrics if metric not in _UNSHOWN), key=lambda m: not is_rate(m))


def label(metric: str) -> str:
    return metric.replace("_", " ") if is_rate(metric) else metric


def task_table(task: "TaskResult") -> Table:
    rows = [[Cell(label(metric)), *metric_cells(task, metric)] for metric in shown_metrics(task)]
    return Table(["", *task.policies, *["gain"] * bool(task.gain)], rows)


def metric_cells(task: "TaskResult", metric: str) -> list[Cell]:
    """Base; and for a trained model, trained and the gain."""
    return [_mean(task, policy, metric) for policy in task.policies] + [_gain(task, metric)] * bool(task.gain)


def suite_table(result: "EvalResult") -> Table:
    """A line for each task."""
    first = next(iter(result.tasks.values()))
    passes = [metric for metric in first.base if metric.startswith("pass@")]
    others = ["lenient_accuracy", *passes[-1:], "format", "truncated"]
    rows = [
        [
            Cell(name),
            Cell(str(task.n)),
            *metric_cells(task, "accuracy"),
            *(Cell(" -> ".join(f"{means[m]:.0%}" for means in task.policies.values())) for m in others),
            Cell("" if task.commonest_answer_rate is None else f"{task.commonest_answer_rate:.0%}"),
        ]
        for name, task in result.tasks.items()
    ]
    figures = [*first.policies, "gain"] if first.gain else ["accuracy"]
    return Table(["", "n", *figures, "lenient", *others[1:], "guess"], rows)


def category_table(result: "EvalResult") -> Table:
    rows = []
    for category, policies in result.categories.items():
        rates = [means["accuracy"] for means in policies.values()]
        gain = [f"{100 * (rates[1] - rates[0]):+.1f}"] if len(rates) == 2 else []
        rows.append([*map(Cell, [category, *(f"{rate:.1%}" for rate in rates), *gain])])
    return Table(["mean accuracy", "base", "trained", "gain"][: len(rows[0])], rows)


def notes(task: "TaskResult") -> list[str]:
    lines = []
    if task.commonest_answer_rate is not None:
        lines.append(f"Always guessing the commonest answer scores {task.commonest_answer_rate:.1%}.")
    if task.training_overlap is not None:
        lines.append(f"The run trained on {task.training_overlap or 'none'} of these problems.")
    elif task.trained is not None:
        lines.append("There is no record of what the model trained on, so it may have seen these problems.")
    return lines + _losses(task)


def suite_notes(result: "EvalResult") -> list[str]:
    tasks = result.tasks.values()
    is_trained = any(task.gain for task in tasks)
    lines = [
        "95% intervals of accuracy are in brackets. "
        + "Pairs read base -> trained. " * is_trained
        + "guess: always giving the commonest answer."
    ]
    if is_trained and all(task.training_overlap is None for task in tasks):
        lines.append("There is no record of what the model trained on, so it may have seen these problems.")
    elif all(task.training_overlap == 0 for task in tasks):
        lines.append("The run trained on none of these problems.")
    for name, task in result.tasks.items():
        if task.training_overlap:
            lines.append(f"{name}: The run trained on {task.training_overlap} of these problems.")
        lines += [f"{name}: {line}" for line in _losses(task)]
    if result.skipped:
        lines.append(f"Left out, as too long for the model: {', '.join(result.skipped)}.")
    return lines


def _losses(task: "TaskResult") -> list[str]:
    counts = {
        "Problems left out because they do not fit in model.max_seq_length": task.too_long,
        "Answers that made the scorer fail, and count as wrong": task.scorer_errors,
    }
    return [f"{what}: {count}." for what, count in counts.items() if count]


def _mean(task: "TaskResult", policy: str, metric: str) -> Cell:
    if (value := task.policies[policy].get(metric)) is None:
        return Cell()
    if not is_rate(metric):
        return Cell(f"{value:.3f}")
    low, high = task.ci95[policy][metric]
    return Cell(f"{value:.1%}", f"[{100 * low:.1f}, {100 * high:.1f}]")


def _gain(task: "TaskResult", metric: str) -> Cell:
    """A rate's gain is in points."""
    if (gain := task.gain.get(metric)) is None:
        return Cell()
    scale, digits = (100, 1) if is_rate(metric) else (1, 3)
    value, low, high = (f"{scale * number:+z.{digits}f}" for number in (gain.value, *gain.ci95))
    return Cell(value, f"[{low}, {high}]")
