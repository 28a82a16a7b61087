"""The lab's runs as JSON, as a plot and as a table."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastgrpo.commands.lab.experiment import Run
from fastgrpo.commands.lab.settings import LabSettings
from fastgrpo.core import RunError
from fastgrpo.core.textfiles import write_text
from fastgrpo.evaluation.results import Table
from fastgrpo.rollouts import means

_SHOWN = {
    "exact_reward": "exact reward",
    "exact_kl": "exact KL",
    "zero_variance_groups": "zero-variance groups",
    "clip_fraction": "clip fraction",
}
_PARTS = ("ratio", "clip", "average", "epsilon", "epsilon_high", "scale_rewards")
_DASHES = ("-", "--", ":", "-.")


def save(settings: LabSettings, runs: Sequence[Run], folder: Path) -> None:
    algorithms = {}
    for name, algorithm in settings.algorithms().items():
        algorithms[name] = {part: getattr(algorithm, part) for part in _PARTS}
    shown = settings.model_dump(exclude={"algorithm", "epsilon"})
    content = {"settings": shown, "algorithms": algorithms, "runs": [asdict(run) for run in runs]}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "lab.json", json.dumps(content, indent=1) + "\n")
        _write_plot(settings, runs, folder / "lab.png")
    except OSError as error:
        raise RunError(f"Cannot write the results to {folder}: {error.strerror}.") from error


def _write_plot(settings: LabSettings, runs: Sequence[Run], path: Path) -> None:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    figure.suptitle(f"Mean and range over seeds ({len(settings.seeds)})")
    rounds = np.arange(1, settings.rounds + 1)
    for axes, (key, title) in zip(figure.subplots(2, 2).flat, _SHOWN.items(), strict=True):
        for number, ((name, beta), seeds) in enumerate(_by_setting(runs).items()):
            values = np.array([list(map(attrgetter(key), run.rounds)) for run in seeds])
            # A colour per algorithm and a dash per beta; with one algorithm, the betas get the colours.
            colour = f"C{number // len(settings.betas) if len(settings.algorithms()) > 1 else number}"
            dash = _DASHES[settings.betas.index(beta) % len(_DASHES)]
            axes.plot(rounds, values.mean(0), dash, color=colour, marker=".", label=f"{name}, beta {beta:g}")
            axes.fill_between(rounds, values.min(0), values.max(0), color=colour, alpha=0.15, linewidth=0)
        axes.set(title=title, xlabel="round")
        if not key.startswith("exact"):  # a share
            axes.set_ylim(-0.02, 1.02)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=120)


def table(runs: Sequence[Run]) -> str:
    """Show the last round, as a mean over seeds."""
    shown = Table(["algorithm", "beta", *_SHOWN.values()])
    for (name, beta), seeds in _by_setting(runs).items():
        last = means(asdict(run.rounds[-1]) for run in seeds)
        shown.add_row(name, f"{beta:g}", *(f"{last[key]:.3f}" for key in _SHOWN))
    return str(shown)


def _by_setting(runs: Sequence[Run]) -> dict[tuple[str, float], list[Run]]:
    return {key: list(seeds) for key, seeds in groupby(runs, lambda run: (run.algorithm, run.beta))}
