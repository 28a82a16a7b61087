"""An evaluation as text."""

from typing import TYPE_CHECKING

from tabulate import tabulate

if TYPE_CHECKING:
    from fastgrpo.evaluation.results import EvalResult, TaskResult

_BUILT_IN_REWARDS = ("reward/accuracy", "reward/format")


def format_result(result: "EvalResult") -> str:
    blocks = [_task_block(name, task) for name, task in result.tasks.items()]
    if result.categories:
        policies = list(next(iter(result.categories.values())))
        rows = [
            [category, *(f"{means[policy]['accuracy']:.1%}" for policy in policies)]
            for category, means in result.categories.items()
        ]
        blocks.append(_table(["mean accuracy", *policies], rows))
    return "\n\n".join(blocks)


def _task_block(name: str, task: "TaskResult") -> str:
    policies = {"base": task.base, "trained": task.trained} if task.trained else {"base": task.base}
    rows = []
    for metric in task.ci95["base"]:
        row = [metric.replace("_", " ")]
        for policy, means in policies.items():
            low, high = task.ci95[policy][metric]
            row.append(f"{means[metric]:.1%} [{100 * low:.1f}, {100 * high:.1f}]")
        if gain := task.gain.get(metric):
            row.append(f"{100 * gain.value:+.1f} [{100 * gain.ci95[0]:+.1f}, {100 * gain.ci95[1]:+.1f}]")
        rows.append(row)
    for metric in task.base:
        if metric.startswith("reward") and metric not in _BUILT_IN_REWARDS:
            values = [f"{means[metric]:.3f}" if metric in means else "" for means in policies.values()]
            rows.append([metric, *values, *[""] * bool(task.gain)])
    table = _table(["", *policies, *["gain in points"] * bool(task.gain)], rows)
    return "\n".join([f"{name}: {task.n} problems, 95% intervals in brackets", table, *_notes(task)])


def _notes(task: "TaskResult") -> list[str]:
    notes = []
    if task.commonest_answer_rate is not None:
        notes.append(f"Always guessing the commonest answer scores {task.commonest_answer_rate:.1%}.")
    if task.training_overlap is not None:
        notes.append(f"The run trained on {task.training_overlap or 'none'} of these problems.")
    if task.too_long:
        notes.append(f"{task.too_long} more did not fit in model.max_seq_length and were left out.")
    if task.scorer_errors:
        notes.append(f"{task.scorer_errors} answers made the scorer fail, and count as wrong.")
    return notes


def _table(headers: list[str], rows: list[list[str]]) -> str:
    return tabulate(rows, headers, disable_numparse=True, colalign=["left", *["right"] * (len(headers) - 1)])
