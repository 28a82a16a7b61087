"""What a sweep ends with: a table, a plot, a page that compares its trials, and the winner's command."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tabulate import tabulate

from fastgrpo.core import console, secrets
from fastgrpo.core.disk import staged
from fastgrpo.evaluation.report import write_report
from fastgrpo.evaluation.results import EvalResult
from fastgrpo.runs import RunFolder
from fastgrpo.runs.folder import is_report
from fastgrpo.sweep.ledger import PLOT
from fastgrpo.sweep.plan import Setting, Sweep, Trial
from fastgrpo.sweep.standings import curve, validations

_PLOT_MARK = "fastgrpo sweep"
_LONGEST_LABEL = 70


@dataclass(frozen=True)
class Standing:
    values: dict[str, str]
    outcome: str  # winner, dropped or diverged
    step: int | None  # of its last validation
    score: float | None  # there, as a mean over the seeds
    reward: float | None
    trials: list[str]


@dataclass(frozen=True)
class SweepResult:
    output: Path
    standings: list[Standing]  # the winner's first
    is_share: bool  # whether a score is a share of right answers
    winner: Path
    evaluations: dict[str, EvalResult]  # of the winner's trials, by name
    command: str

    def __str__(self) -> str:
        rows = []
        for each in self.standings:
            score = "" if each.score is None else format(each.score, ".1%" if self.is_share else ".3f")
            reward = "" if each.reward is None else f"{each.reward:.3f}"
            rows.append([*each.values.values(), each.step, score, reward, each.outcome])
        headers = [*self.standings[0].values, "step", "validation", "reward", ""]
        parts = [tabulate(rows, headers, disable_numparse=True)]
        seeds = len(self.standings[0].trials)
        if seeds > 1:
            parts[0] += f"\nEach figure is a mean over {seeds} seeds."
        parts += [f"Held out, {name}:\n{evaluation}" for name, evaluation in self.evaluations.items()]
        parts.append(f"The winner is in {self.winner}\nSee {self.output / PLOT} and {RunFolder(self.output).report}")
        parts.append(f"To train it again:\n{self.command}")
        variables = dict.fromkeys(secrets.PLACEHOLDER.findall(self.command))
        if variables:
            parts.append(f"It reads its secrets from the environment's {' and '.join(variables)}.")
        return console.printable("\n\n".join(parts))

    def to_json(self) -> str:
        content = {
            "settings": list(map(asdict, self.standings)),
            "winner": str(self.winner),
            "evaluations": {name: json.loads(each.to_json()) for name, each in self.evaluations.items()},
            "command": self.command,
            "plot": str(self.output / PLOT),
            "report": str(RunFolder(self.output).report),
        }
        return json.dumps(content)


def summarise(sweep: Sweep, ranking: Sequence[Setting], kept: Trial) -> SweepResult:
    """Write the plot and the page, and return the result. The winner comes first in `ranking`."""
    is_share = all("accuracy" in metrics for metrics in validations(kept)[0]["tasks"].values())
    folder = RunFolder(sweep.output)
    plot = sweep.output / PLOT
    is_ours = {
        folder.report: is_report(folder.report),
        plot: plot.is_file() and _PLOT_MARK.encode() in plot.read_bytes(),
    }
    folder.keep([path for path, ours in is_ours.items() if path.exists() and not ours])
    _write_plot(ranking, is_share, plot)
    write_report([trial.folder for trial in sweep.trials if trial.folder.is_run], folder.report)

    standings = []
    for setting in ranking:
        names = [trial.name for trial in setting.trials]
        outcome = "winner" if setting is ranking[0] else "dropped"
        if set(names) & set(sweep.ledger.diverged):
            outcome = "diverged"
        step, (score, reward) = max(curve(setting.trials).items(), default=(None, (None, None)))
        standings.append(Standing(setting.values, outcome, step, score, reward, names))
    evaluations = {trial.name: EvalResult.load(trial.folder.evaluation) for trial in ranking[0].trials}
    return SweepResult(sweep.output, standings, is_share, kept.folder.path, evaluations, sweep.command(kept))


def describe_plan(sweep: Sweep, as_json: bool) -> str:
    """Return what `--dry-run` prints."""
    schedule = sweep.schedule()
    starts = [0, *(step for step, _ in schedule)]
    seeds = len(sweep.settings[0].trials)
    total = seeds * sum((step - start) * count for (step, count), start in zip(schedule, starts, strict=False))
    if as_json:
        settings = [{"values": each.values, "trials": [trial.name for trial in each.trials]} for each in sweep.settings]
        stretches = [{"until_step": step, "settings": count} for step, count in schedule]
        return json.dumps({"output": str(sweep.output), "settings": settings, "schedule": stretches, "steps": total})
    rows = [[*each.values.values(), ", ".join(trial.name for trial in each.trials)] for each in sweep.settings]
    parts = [
        tabulate(rows, [*sweep.settings[0].values, "trials"], disable_numparse=True),
        tabulate(schedule, ["until step", "settings"]),
        f"That is {total} steps, of the {sweep.steps * len(sweep.trials)} that whole runs would take.\n"
        f"The sweep would be in {sweep.output}.",
    ]
    return console.printable("\n\n".join(parts))


def _write_plot(ranking: Sequence[Setting], is_share: bool, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(9, 5 + 0.25 * len(ranking)), layout="constrained")
    axes = figure.subplots()
    for place, setting in enumerate(ranking):
        means = curve(setting.trials)
        label = " ".join(console.printable(setting.label).split())[:_LONGEST_LABEL].replace("$", r"\$")
        style = {"linewidth": 1.3, "linestyle": ("-", "--", ":")[place // 10 % 3]} if place else {"linewidth": 3}
        scores = [score for score, _ in means.values()]
        axes.plot(list(means), scores, marker="o", markersize=4, label=label if place else f"{label} (winner)", **style)
    seeds = len(ranking[0].trials)
    title = "Validation" if seeds == 1 else f"Validation, as a mean over {seeds} seeds"
    axes.set(title=title, xlabel="step", ylabel="right answers" if is_share else "score")
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", frameon=False)
    with staged(path) as new:
        figure.savefig(new, format="png", dpi=120, metadata={"Software": _PLOT_MARK})
