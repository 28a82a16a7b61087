"""The result of an evaluation, and the tables, notes and HTML that show it."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import Field, TypeAdapter, ValidationError
from tabulate import tabulate

from fastgrpo.core import UserError
from fastgrpo.core.records import Metrics
from fastgrpo.core.textfiles import read_text, write_text
from fastgrpo.evaluation.statistics import Interval

SKILL = "lenient_accuracy"

# Metrics with no row in the table: they repeat another row, or are only for reference.
_UNSHOWN = ("gym_score", "pass@1", "reward/accuracy", "reward/format")
_SKILL_NOTE = "skill (lenient accuracy) counts a right answer in any layout."
_STRICT_NOTE = "strict accuracy also needs the run's layout and token limit, so its gain includes format."
_MISHAPS = ("ended/", "tool_failures/", "void")  # these get a row only if they happened
_UNKNOWN_OVERLAP = "There is no record of all that the model trained on, so it may have seen these problems."
_INHERITED_GAIN = "The run started from an earlier adapter. base is without it, so the gain includes that adapter's."
_CLASSES = 20  # rows in a terminal
_CONFUSIONS = 8
_TEMPLATES = Environment(
    loader=PackageLoader("fastgrpo.evaluation"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Cell:
    value: str = ""
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.value} {self.interval}".strip()


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[Cell]] = field(default_factory=list)

    def add_row(self, *cells: Cell | str) -> None:
        self.rows.append([Cell(cell) if isinstance(cell, str) else cell for cell in cells])

    def __str__(self) -> str:
        rows = [list(map(str, row)) for row in self.rows]
        sides = ["left"] + ["right"] * (len(self.headers) - 1)
        return tabulate(rows, self.headers, disable_numparse=True, colalign=sides)


@dataclass(frozen=True)
class Gain:
    """Trained minus base, or minus warm, on the same problems."""

    value: float
    ci95: Interval


@dataclass(frozen=True)
class ClassResult:
    n: int
    skill: dict[str, float]  # by policy


@dataclass(frozen=True)
class Confusion:
    label: str  # the right one
    said: str
    count: int  # completions
    is_label: bool  # whether what was said is one


@dataclass(frozen=True)
class TaskResult:
    n: int  # problems evaluated
    base: Metrics
    trained: Metrics | None  # None for a bare model
    gain: dict[str, Gain]
    ci95: dict[str, dict[str, Interval]]  # Wilson intervals of the rates: by policy, then by metric
    commonest_answer_rate: float | None  # the accuracy of always guessing the commonest answer
    training_overlap: int | None  # problems that the run, or one that it started from, trained on; None if unknown
    too_long: int  # problems left out because their prompts do not fit
    scorer_errors: int
    category: str | None
    warm: Metrics | None = None  # the model at the end of the warm start, if the run had one
    gain_over_warm: dict[str, Gain] = field(default_factory=dict)  # what the steps after the warm start added
    starts_from_adapter: bool = False
    held_out_by_seed: bool = False  # an environment made the problems, so only their seeds are known to be new
    out_of_room: int = 0  # completions that were still going when their room to finish ran out
    # For labelled data. The last two are of the trained model, or of a bare one.
    classes: dict[str, ClassResult] = field(default_factory=dict)
    confusions: list[Confusion] = field(default_factory=list)  # the commonest first
    without_label: float | None = None  # the share of completions that name none of the labels

    def __post_init__(self) -> None:
        if not (self.base and self.policies.keys() <= self.ci95.keys()):
            raise ValueError("a policy's figures are missing")

    @property
    def policies(self) -> dict[str, Metrics]:
        policies = {"base": self.base, "warm": self.warm, "trained": self.trained}
        return {name: means for name, means in policies.items() if means is not None}

    @property
    def gains(self) -> dict[str, dict[str, Gain]]:
        gains = {"gain": self.gain, "gain over warm": self.gain_over_warm}
        return {name: by_metric for name, by_metric in gains.items() if by_metric}

    @property
    def columns(self) -> list[str]:
        return [*self.policies, *self.gains]

    @property
    def headline(self) -> str:
        """The metric that measures skill, and leads every table."""
        return headline(self.base)

    @property
    def shown_metrics(self) -> list[str]:
        """The metrics that get a row in the table: the headline, the other rates, and the rest."""
        metrics: dict[str, float] = {}
        for means in self.policies.values():
            metrics |= {metric: mean for metric, mean in means.items() if mean or not metric.startswith(_MISHAPS)}
        for repeat, original in (("accuracy", SKILL), ("reward", "accuracy")):  # a row that repeats another is hidden
            if all(means.get(repeat) == means.get(original) for means in self.policies.values()):
                metrics.pop(repeat, None)
        shown = [metric for metric in metrics if metric not in _UNSHOWN]
        return sorted(shown, key=lambda metric: (metric != self.headline, not is_rate(metric)))

    def label(self, metric: str) -> str:
        return label(metric, self.base)

    def cells(self, metric: str) -> list[Cell]:
        """Return a cell for each of `columns`. It is empty where the metric was not measured."""
        cells = []
        for policy, means in self.policies.items():
            if metric in means and metric in self.ci95[policy]:  # a rate
                low, high = self.ci95[policy][metric]
                cells.append(Cell(f"{means[metric]:.1%}", f"[{100 * low:.1f}, {100 * high:.1f}]"))
            else:
                cells.append(Cell(f"{means[metric]:.3f}" if metric in means else ""))
        for gains in self.gains.values():
            gain = gains.get(metric)
            cells.append(gain_cell(metric, gain.value, gain.ci95) if gain else Cell())
        return cells

    def table(self) -> Table:
        rows = [[Cell(self.label(metric)), *self.cells(metric)] for metric in self.shown_metrics]
        return Table(["", *self.columns], rows)

    def class_tables(self, most: int | None = None) -> dict[str, Table]:
        """Return the `most` weakest classes and the commonest confusions, each under its title."""
        if not self.classes:
            return {}
        *_, last = self.policies
        weakest = sorted(self.classes, key=lambda name: self.classes[name].skill[last])[:most]
        classes = Table(["class", "n", *self.policies])
        for name in weakest:
            own = self.classes[name]
            classes.add_row(name, str(own.n), *(f"{own.skill[policy]:.0%}" for policy in self.policies))
        are_all = len(weakest) == len(self.classes)
        title = "Skill by class" if are_all else f"The {most} weakest of {len(self.classes)} classes (--json has all)"
        tables = {title: classes}

        mistakes = Table(["right label", "said", "times"])
        for each in self.confusions[:_CONFUSIONS]:
            mistakes.add_row(each.label, each.said if each.is_label else f'no label: "{each.said}"', str(each.count))
        if self.confusions:
            tables[f"The {last} model's commonest mistakes; {self.without_label:.1%} of answers are no label"] = (
                mistakes
            )
        return tables

    def notes(self) -> list[str]:
        lines = []
        if self.headline == SKILL:
            lines += [_SKILL_NOTE, _STRICT_NOTE] if "accuracy" in self.shown_metrics else [_SKILL_NOTE]
        if self.starts_from_adapter:
            lines.append(_INHERITED_GAIN)
        if self.warm is not None:
            lines.append("warm is the model after the warm start. The steps that followed added the gain over warm.")
        if self.commonest_answer_rate is not None:
            lines.append(f"Always guessing the commonest answer scores {self.commonest_answer_rate:.1%}.")
        if self.training_overlap is not None:
            what = "seeds. A small game can make the same puzzle from others" if self.held_out_by_seed else "problems"
            if self.training_overlap and not self.held_out_by_seed:
                what += ", or on the same with words added or dropped at either end"
            lines.append(f"The run trained on {self.training_overlap or 'none'} of these {what}.")
        elif self.trained is not None:
            lines.append(_UNKNOWN_OVERLAP)
        return lines + self.failure_notes()

    def failure_notes(self) -> list[str]:
        counts = {
            "Problems left out because they do not fit in model.max_seq_length": self.too_long,
            "Answers that made the scorer fail, and count as wrong": self.scorer_errors,
            "Completions that were still going when their room to finish ran out": self.out_of_room,
        }
        return [f"{what}: {count}." for what, count in counts.items() if count]


@dataclass(frozen=True)
class EvalResult:
    tasks: Annotated[dict[str, TaskResult], Field(min_length=1)]
    categories: dict[str, dict[str, Metrics]] = field(default_factory=dict)  # a suite's means: by category and policy
    skipped: list[str] = field(default_factory=list)  # a suite's tasks whose prompts are too long for the model
    step: int | None = None  # the step whose weights "trained" is; 0 is the weights that GRPO began with
    last_step: int | None = None  # the last step that the run took

    @classmethod
    def load(cls, path: Path) -> "EvalResult":
        try:
            return TypeAdapter(cls).validate_json(read_text(path))
        except ValidationError:
            raise UserError(f"{path} is damaged, or is not one of fastgrpo's evaluations.") from None

    def to_json(self) -> str:
        content = asdict(self)
        for task in content["tasks"].values():
            for optional in ("warm", "gain_over_warm", "starts_from_adapter", "held_out_by_seed", "out_of_room"):
                if not task[optional]:
                    del task[optional]
            if not task["classes"]:
                del task["classes"], task["confusions"], task["without_label"]
        return json.dumps({key: value for key, value in content.items() if value is not None})

    def save(self, path: Path) -> None:
        write_text(path, self.to_json() + "\n")

    def __str__(self) -> str:
        if self.categories:
            blocks = [str(self.suite_table()), str(self.category_table()), "\n".join(self.suite_notes())]
        else:
            blocks = []
            for name, task in self.tasks.items():
                heading = f"{name}: {task.n} problems, 95% intervals in brackets"
                blocks.append("\n".join([heading, str(task.table()), *task.notes()]))
                blocks += [f"{title}\n{table}" for title, table in task.class_tables(_CLASSES).items()]
        return ("\n\n".join(blocks) + f"\n{self.step_note()}").rstrip()

    def _repr_html_(self) -> str:
        return render("result.html", result=self)

    def step_note(self) -> str:
        """Say which step's weights "trained" is, or nothing where that is unknown."""
        if self.step is None:
            return ""
        if self.last_step is None or self.step >= self.last_step:
            return f"trained is step {self.step}."
        start = ": the weights that GRPO began with" if self.step == 0 else ""
        return f"trained is step {self.step} of {self.last_step}, the best validated one{start}."

    def suite_table(self) -> Table:
        """Return a row for each task: its skill with intervals, and its other rates without."""
        first = next(iter(self.tasks.values()))
        passes = [metric for metric in first.base if metric.startswith("pass@")]
        others = [*passes[-1:], "format", "truncated"]
        if any("accuracy" in task.shown_metrics for task in self.tasks.values()):
            others.insert(0, "accuracy")
        headers = ["strict" if metric == "accuracy" else metric for metric in others]
        table = Table(["skill", "n", *first.columns, *headers, "guess"])
        for name, task in self.tasks.items():
            arrows = [_arrows(task, metric) for metric in others]
            guess = "" if task.commonest_answer_rate is None else f"{task.commonest_answer_rate:.0%}"
            table.add_row(name, str(task.n), *task.cells(task.headline), *arrows, guess)
        return table

    def category_table(self) -> Table:
        first = next(iter(self.tasks.values()))
        table = Table(["mean skill", *first.columns])
        for category, policies in self.categories.items():
            rates = [means[headline(means)] for means in policies.values()]
            gains = [f"{100 * (rates[-1] - before):+.1f}" for before in rates[:-1]]
            table.add_row(category, *(f"{rate:.1%}" for rate in rates), *gains)
        return table

    def forgetting(self) -> str:
        """Name the tasks on which skill fell beyond its interval."""
        losses = []
        for name, task in self.tasks.items():
            gain = task.gain.get(task.headline)
            if gain and gain.ci95[1] < 0:
                losses.append(f"{name} (skill {gain_cell(task.headline, gain.value, gain.ci95)})")
        if not losses:
            return "No task got worse by more than its interval, though a smaller loss would not show."
        return f"Forgotten: {', '.join(losses)}. One task in forty can fall that far by chance."

    def suite_notes(self) -> list[str]:
        tasks = self.tasks.values()
        is_trained = any(task.gain for task in tasks)
        pairs = f"Arrows read {' -> '.join(next(iter(tasks)).policies)}. " if is_trained else ""
        lines = [f"95% intervals are in brackets. {pairs}guess: always giving the commonest answer.", _SKILL_NOTE]
        if any("accuracy" in task.shown_metrics for task in tasks):
            lines.append(_STRICT_NOTE)
        if is_trained:
            lines.append(self.forgetting())
        if any(task.starts_from_adapter for task in tasks):
            lines.append(_INHERITED_GAIN)
        if is_trained and any(task.training_overlap is None for task in tasks):
            lines.append(_UNKNOWN_OVERLAP)
        elif all(task.training_overlap == 0 for task in tasks):
            lines.append("The run trained on none of these problems.")
        for name, task in self.tasks.items():
            if task.training_overlap:
                lines.append(f"{name}: The run trained on {task.training_overlap} of these problems.")
            lines += [f"{name}: {line}" for line in task.failure_notes()]
        if self.skipped:
            lines.append(f"Left out, as too long for the model: {', '.join(self.skipped)}.")
        return lines


def headline(metrics: Collection[str]) -> str:
    """Return the one among `metrics` that best measures skill."""
    ranked = [SKILL, "accuracy"]
    if "reward/format" in metrics:  # the summed reward then includes format, so the user's own reward is better
        ranked += [metric for metric in metrics if metric.startswith("reward/") and metric not in _UNSHOWN]
    return next((metric for metric in ranked if metric in metrics), "reward")


def is_rate(metric: str) -> bool:
    return metric in ("accuracy", SKILL, "format", "truncated") or metric.startswith(("pass@", "ended/", "void"))


def label(metric: str, beside: Collection[str] = ()) -> str:
    """Return a metric's name in a table. `beside` are the others that were measured."""
    if metric == SKILL:
        return "skill"
    if metric == "accuracy" and SKILL in beside:
        return "strict accuracy"
    return metric.replace("_", " ") if is_rate(metric) else metric


def _arrows(task: TaskResult, metric: str) -> str:
    return " -> ".join(f"{means[metric]:.0%}" for means in task.policies.values())


def gain_cell(metric: str, value: float, interval: Interval) -> Cell:
    """Show a signed gain with its interval, in percentage points for a rate."""
    scale, digits = (100, 1) if is_rate(metric) else (1, 3)
    gain, low, high = (f"{scale * number:+z.{digits}f}" for number in (value, *interval))
    return Cell(gain, f"[{low}, {high}]")


def render(template: str, **values: Any) -> str:
    """Fill a template. Every value is escaped, so a model's text stays text."""
    page = _TEMPLATES.get_template(template, globals={"label": label, "is_rate": is_rate}).render(values)
    return page.encode("utf-8", "replace").decode()  # JSON can hold half a surrogate pair, and UTF-8 cannot
