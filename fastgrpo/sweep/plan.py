"""Makes a sweep's trials, refuses all that can be refused without a model, and decides where they are compared."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fastgrpo import backends
from fastgrpo.config import Config, algorithms
from fastgrpo.config.settings import parse_settings, without_secrets
from fastgrpo.core import UserError, console, ranks, secrets
from fastgrpo.runs import RunFolder, changes
from fastgrpo.sweep.grid import Grid
from fastgrpo.sweep.ledger import Ledger
from fastgrpo.training.setup import check_run

Planner = Callable[[Mapping[str, Any], Path | None], Config]
"""Returns the config that `fastgrpo train` would take with these settings: in that folder, or else in a new one."""

_LAST_CUT = 0.6  # the share of the steps after which a single setting is left
_REFUSED = {
    "train.minutes": "the clock would give each trial other steps. Give --steps",
    "eval.target": "trials are compared at the same steps. Add it to the winner's command",
    "eval.suite": "it loads the model again. Run `fastgrpo eval --adapter DIR --suite` afterwards",
    "hub.repo": "every trial would push. Add it to the winner's command",
    "tracking.run_name": "each trial is a run of its own name",
    "rollout.servers": "its one model is loaded in this process",
    "train.shard": "its one model is loaded in this process",
}


@dataclass(frozen=True)
class Trial:
    """One setting with one seed: an ordinary run."""

    folder: RunFolder
    assignments: dict[str, str]  # all its `--set`s
    config: Config  # as the sweep found it
    current_config: Callable[[], Config]  # with what its run has decided since, such as a length or a difficulty

    @property
    def name(self) -> str:
        return self.folder.path.name


@dataclass(frozen=True)
class Setting:
    values: dict[str, str]  # of the swept keys, without secrets
    trials: list[Trial]

    @property
    def label(self) -> str:
        return _label(self.values)


@dataclass(frozen=True)
class Sweep:
    output: Path
    options: list[str]  # those of `fastgrpo train` that all trials share, but for `--set`
    settings: list[Setting]
    steps: int
    cuts: list[int]  # the steps at which the worse half is dropped
    ledger: Ledger
    is_restart: bool

    @property
    def trials(self) -> list[Trial]:
        return [trial for setting in self.settings for trial in setting.trials]

    def command(self, trial: Trial) -> str:
        """Return the command that trains the trial again from its start, in a folder beside the sweep's."""
        words = [console.program(), "train", *secrets.withheld(self.options)]
        for key, text in without_secrets(trial.assignments).items():
            words += ["--set", f"{key}={text}"]
        return console.command_line([*words, "--output", f"{self.output.resolve()}-winner"])

    def schedule(self) -> list[tuple[int, int]]:
        """Return each stretch's last step, and how many settings train until then."""
        counts = [math.ceil(len(self.settings) / 2**done) for done in range(len(self.cuts) + 1)]
        stretches: dict[int, int] = {}
        for step, count in zip([*self.cuts, self.steps], counts, strict=True):
            stretches.setdefault(step, count)
        return list(stretches.items())


def plan_sweep(planner: Planner, options: list[str], grid: Grid, output: Path | None, restart: bool) -> Sweep:
    """Return the sweep that the command asks for. Nothing is written, and no weights are loaded."""
    if ranks.count() > 1:
        raise UserError("A sweep runs in one process. Start it without torchrun.")
    fixed = dict(grid.fixed)
    new = [_plan(planner, fixed, values, None) for values in grid.combinations()]
    _check_configs(grid, new)
    seeds = [_plan(planner, fixed, grid.combinations()[0] | {"train.seed": seed}, None) for seed in grid.seeds]
    if len({config.train.seed for config in seeds}) < len(seeds):
        raise UserError("A seed is given twice.")
    output = output or Path("outputs", f"{new[0].task.title}-sweep")

    names = [_folder_name(number, values) for number, values in enumerate(grid.combinations(), 1)]
    suffixes = {f"-seed{config.train.seed}": {"train.seed": str(config.train.seed)} for config in seeds} or {"": {}}
    ledger = Ledger.open(output, _identity(options, grid), [name + end for name in names for end in suffixes], restart)

    checked = _check_runs(grid, new)
    steps = checked[0].train.steps
    if any(config.train.steps != steps for config in checked):
        raise UserError("train.epochs gives these settings different numbers of steps. Give --steps.")
    intervals = {config.updated("train", steps=steps).validation_interval for config in new}
    if len(intervals) > 1:  # the default follows the size of a batch
        fixed["eval.every"] = str(max(intervals))

    settings = []
    for name, values in zip(names, grid.combinations(), strict=True):
        trials = []
        for suffix, seed in suffixes.items():
            folder = RunFolder(output / f"{name}{suffix}")
            config = _plan(planner, fixed, values | seed, None if restart else folder.path)
            if not restart:
                changes.check_unchanged(folder, config)
            current = partial(_plan, planner, fixed, values | seed, folder.path)
            trials.append(Trial(folder, fixed | values | seed, config, current))
        settings.append(Setting(without_secrets(values), trials))
    return Sweep(output, options, settings, steps, cut_steps(len(settings), steps, max(intervals)), ledger, restart)


def cut_steps(settings: int, steps: int, interval: int) -> list[int]:
    """Return a step for each halving. They are evenly spread, and each is one that a run validates anyway."""
    halvings = math.ceil(math.log2(settings))
    wanted = [_LAST_CUT * steps * number / halvings for number in range(1, halvings + 1)]
    return [min(steps, interval * max(1, round(step / interval))) for step in wanted]


def _plan(planner: Planner, fixed: Mapping[str, str], own: Mapping[str, str], folder: Path | None) -> Config:
    try:
        return planner(parse_settings(f"{key}={text}" for key, text in {**fixed, **own}.items()), folder)
    except UserError as error:
        raise UserError(f"With {_label(own)}: {error}") from None


def _check_configs(grid: Grid, configs: Sequence[Config]) -> None:
    first = configs[0]
    for key, reason in _REFUSED.items():
        section, name = key.split(".")
        if getattr(getattr(first, section), name):
            raise UserError(f"A sweep cannot take {key}, because {reason}.")
    if not first.validation_interval:
        raise UserError("A sweep chooses by validation: eval.size, eval.every and train.steps must be above 0.")
    if "rollout.temperature" in grid.swept and first.eval.samples > 1 and first.eval.temperature is None:
        raise UserError("rollout.temperature would also be validation's, with eval.samples. Set eval.temperature.")
    for key in grid.swept:
        has_no_new_adapter = first.model.adapter or first.model.full_finetuning
        has_no_warm_start = not any(config.warm_start.steps for config in configs)
        if key.startswith("lora.") and has_no_new_adapter:
            raise UserError(f"{key} has no effect with model.adapter or model.full_finetuning.")
        if key.startswith("warm_start.") and has_no_warm_start:
            raise UserError(f"{key} has no effect without warm_start.steps.")
    labels = [_label(values) for values in grid.combinations()]
    for label, config in zip(labels, configs, strict=True):
        twin = labels[configs.index(config)]
        if configs.count(config) > 1 and (twin != label or labels.count(label) > 1):
            raise UserError(f"{twin} and {label} are the same setting.")
        backends.check_requirements(config, training=True)


def _check_runs(grid: Grid, configs: Sequence[Config]) -> list[Config]:
    """Try the data, the prompts and the adapter of each setting that could fail in a way of its own.

    Return those settings' configs, with `train.epochs` as steps.
    """
    checked: dict[str, Config] = {}
    for values, config in zip(grid.combinations(), configs, strict=True):
        parts = config.model_dump(include={"prompt", "rollout", "warm_start", "teacher"})
        kind = repr([parts, algorithms.resolve(config.train).updates_per_batch])
        try:
            if kind not in checked:
                checked[kind] = check_run(config)
            if grid.swept.keys() & {"lora.targets", "lora.freeze_layers"}:
                backends.check_new_adapter(config)
        except UserError as error:
            raise UserError(f"With {_label(values)}: {error}") from None
    return list(checked.values())


def _identity(options: Sequence[str], grid: Grid) -> dict[str, Any]:
    """Return what a command must repeat to go on with the sweep."""
    fixed = {key: text for key, text in grid.fixed.items() if key.startswith("eval.") or not changes.is_free(key)}
    swept = [without_secrets(values) for values in grid.combinations()]
    given = secrets.withheld([option for option in options if option != "--trust-remote-code"])
    return {"options": given, "fixed": without_secrets(fixed), "lists": swept, "seeds": grid.seeds}


def _label(values: Mapping[str, str]) -> str:
    return " ".join(f"{key}={text}" for key, text in values.items())


def _folder_name(number: int, values: Mapping[str, str]) -> str:
    words = "-".join(f"{key.rpartition('.')[2]}={text}" for key, text in without_secrets(values).items())
    return re.sub(r"[^\w.=+-]+", "_", f"{number}-{words}", flags=re.ASCII)[:80].rstrip("._")
