"""Writes a self-contained HTML page about one run or several: curves, figures, sample answers and settings.

The page is made to be passed on, so it holds no secret, local path or text of an error.
"""

import json
import os
import time
from base64 import b64encode
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any

from fastgrpo.config import yaml_files
from fastgrpo.core import UserError
from fastgrpo.core.public import FAILED, INTERRUPTED, public, without_paths
from fastgrpo.core.secrets import redacted, withheld
from fastgrpo.core.textfiles import write_text
from fastgrpo.evaluation.curves import Chart, Records, has_skill, make_charts, validation_charts, warm_start_charts
from fastgrpo.evaluation.examples import choose_examples
from fastgrpo.evaluation.lines import AlertLine, StepLine, ValidationLine, read_lines
from fastgrpo.evaluation.results import EvalResult, render
from fastgrpo.runs import RunFolder
from fastgrpo.runs.folder import has_weights
from fastgrpo.runs.lock import LEASE_SECONDS

_LEGEND_SETTINGS = 5
_MIN_PATIENCE = 180  # seconds without a new page, after which an open one says that its run may have stopped
_SCRIPT = files(__package__).joinpath("templates/live.js").read_text(encoding="utf-8")
_SCRIPT_DIGEST = b64encode(sha256(_SCRIPT.encode()).digest()).decode()  # by which the page allows this script alone


class _Run:
    """What the page shows of one folder."""

    def __init__(self, folder: RunFolder, name: str, is_running: bool) -> None:
        is_evaluation = folder.eval_settings.is_file() and not folder.config.is_file()
        self.name = f"evaluation {name}" if is_evaluation else name
        self.is_running = is_running
        file = folder.eval_settings if is_evaluation else folder.config
        self.settings, code_changes = read_settings(file) if file.is_file() else ({}, [])
        self.result = EvalResult.load(folder.evaluation) if folder.evaluation.is_file() else None
        self.suite = EvalResult.load(folder.suite) if folder.suite.is_file() else None
        self.warm = list(read_lines(folder.warm_metrics, StepLine))
        self.metrics = list(read_lines(folder.metrics, StepLine))
        self.validation = list(read_lines(folder.validation, ValidationLine))
        is_training = self.metrics or folder.is_run
        self.progress = self._progress(folder) if is_training else ""
        facts = self._training_facts() if is_training else [self.settings.get("weights")]
        self.facts = public([fact for fact in (self.settings.get("model.name"), *facts) if fact])
        self.alerts = [_alert_line(each) for each in read_lines(folder.alerts, AlertLine) if each["level"] != "info"]
        self.alerts += code_changes
        self.examples = choose_examples(folder)

    @property
    def duration(self) -> str:
        seconds = _seconds(self.warm + self.metrics)
        return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.1f} min"

    @property
    def best_validation(self) -> str:
        bests = [record for record in self.validation if record.get("best") and record.get("score") is not None]
        if not bests:
            return ""
        score = format(bests[-1]["score"], ".1%" if has_skill(bests) else ".3f")
        return f"{score} at step {bests[-1]['step']}"

    @property
    def patience(self) -> float:
        """How many seconds may pass between two pages. A validation can take as long as several steps."""
        return max(_MIN_PATIENCE, 10 * max((record.get("seconds") or 0 for record in self.metrics), default=0))

    def _progress(self, folder: RunFolder) -> str:
        done = self.metrics[-1]["step"] if self.metrics else 0
        planned = self.settings.get("train.steps")
        if planned is None or has_weights(folder.path) or self.result:
            return f"{done} steps"
        # Under a time limit, train.steps is only a ceiling.
        steps = f"{done} steps" if "train.minutes" in self.settings else f"{done} of {planned} steps"
        return steps if self.is_running else f"unfinished: {steps}"

    def _training_facts(self) -> list[str | None]:
        """Return the phrases that describe a run under the title. Those that do not apply are empty."""
        settings = self.settings
        return [
            settings.get("task.label") or settings.get("task.name") or Path(settings.get("task.data", "")).name,
            f"a warm start of {len(self.warm)} steps" if self.warm else "",
            settings.get("train.algorithm"),
            self.progress,
            f"{self.duration} of training",
            f"best validation {self.best_validation}" if self.best_validation else "",
        ]


def _seconds(metrics: Records) -> float:
    return sum(record.get("seconds") or 0 for record in metrics)


def _alert_line(alert: Mapping[str, Any]) -> str:
    quotes_error = alert.get("kind") == "stopped" and alert["text"] != INTERRUPTED
    return f"Step {alert['step']}: {FAILED if quotes_error else public(alert['text'])}"


def write_report(folders: Sequence[RunFolder], path: Path, running: Collection[RunFolder] = ()) -> None:
    """Write the page. That of a `running` run, in its own folder, reloads itself whenever the run rewrites it."""
    runs = [_Run(folder, name, folder in running) for folder, name in zip(folders, _names(folders), strict=True)]
    settings, differences = {}, {}
    for key in dict.fromkeys(chain.from_iterable(run.settings for run in runs)):
        values = [run.settings.get(key, "") for run in runs]
        settings[key] = _public_values(values)
        if len(set(values)) > 1:
            differences[key] = settings[key]
    tasks = chain.from_iterable(run.result.tasks.values() for run in runs if run.result)
    has_warm = any(task.warm for task in tasks)
    page = render(
        "report.html",
        runs=runs,
        columns=["base", "warm", "trained", "gain", "gain over warm"] if has_warm else ["base", "trained", "gain"],
        shared=[fact for fact in runs[0].facts if all(fact in run.facts for run in runs)],
        charts=_charts(runs),
        settings=settings,
        differences=differences,
        legend=_telling_settings(differences),
        written=datetime.now(UTC),
        is_live=len(runs) == 1 and runs[0].is_running and path.resolve() == folders[0].report.resolve(),
        script=_SCRIPT,
        script_digest=_SCRIPT_DIGEST,
    )
    write_text(path, page)


def _charts(runs: Sequence[_Run]) -> list[Chart]:
    histories = [(run.metrics, run.validation) for run in runs]
    charts = make_charts(histories) if any(chain(*histories)) else []
    charts += warm_start_charts([run.warm for run in runs])
    if len(runs) == 1:
        return charts
    charts = [chart for chart in charts if chart.lines]
    return validation_charts(histories, [_seconds(run.warm) for run in runs]) + charts


def _telling_settings(differences: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Return the few settings for the legend. Where there are many, each must tell more of the runs apart."""
    chosen = {key: values for key, values in differences.items() if not key.startswith(("provenance.", "digests."))}
    if len(chosen) <= _LEGEND_SETTINGS:
        return chosen
    telling: dict[str, list[str]] = {}
    for key, values in chosen.items():
        kinds = len(set(zip(*telling.values(), strict=True))) or 1
        if len(telling) < _LEGEND_SETTINGS and len(set(zip(*telling.values(), values, strict=True))) > kinds:
            telling[key] = values
    return telling


def _public_values(values: Sequence[str]) -> list[str]:
    """Return each run's value of a setting without its path. Two files of one name keep their folders."""
    short = public(values)
    if len(set(short)) == len(set(values)):
        return short
    return [without_paths(value, parts=2) for value in redacted(values)]


def is_running(run: RunFolder) -> bool:
    """Return whether a process, on any machine, keeps renewing its lock on the folder."""
    with suppress(OSError):
        return time.time() - (run.path / ".lock").stat().st_mtime < LEASE_SECONDS
    return False


def find_runs(path: Path) -> list[RunFolder]:
    """Return the run or the evaluation at `path`, or else those directly below it."""
    if not path.is_dir():
        raise UserError(f"There is no folder {path}.")
    for paths in ([path], sorted(path.glob("*/"))):
        folders = map(RunFolder, paths)
        found = [run for run in folders if run.is_run or run.metrics.is_file() or run.evaluation.is_file()]
        if found:
            return found
    raise UserError(f"There is no run in {path}. Give a folder that `fastgrpo train` wrote.")


def _names(runs: Sequence[RunFolder]) -> list[str]:
    """Return each run's folder name, with its parents' where that is needed to tell the runs apart."""
    paths = [run.path.resolve() for run in runs]
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name for path in paths]
    common = Path(os.path.commonpath([each.parent for each in paths]))
    if common in Path.home().parents:
        return [without_paths(str(path), parts=2) for path in paths]
    return [str(path.relative_to(common)) for path in paths]


def read_settings(file: Path) -> tuple[dict[str, str], list[str]]:
    """Return a stored config as dotted keys and text, and a sentence for each change of its rewards' code."""
    stored = yaml_files.read_mapping(file)
    code_changes = []
    try:
        for change in stored.get("provenance", {}).get("reward_changes", []):
            functions = ", ".join(change["functions"])
            code_changes.append(f"After step {change['after_step']}, the code of {functions} changed.")
        return _flat_settings(stored), code_changes
    except (LookupError, TypeError, AttributeError):
        raise UserError(f"{file} is damaged, or fastgrpo did not write it.") from None


def _flat_settings(stored: dict[str, Any]) -> dict[str, str]:
    provenance = stored.get("provenance", {})
    if provenance.get("arguments"):  # a TRL script's run shows the script's own arguments
        seed = stored["train"]["seed"]
        stored = {"model": {"name": stored["model"]["name"]}, "lora": stored["lora"], **provenance["arguments"]}
        stored["provenance"] = {"versions": provenance["versions"]}
        stored |= {"seed": None, "train": {"seed": seed}}  # under the key that other runs have it
    sections = {name: section for name, section in stored.items() if name != "provenance"}
    settings = _flatten(stored | withheld(sections))
    settings.pop("provenance.folder", None)
    return settings


def _flatten(section: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Return the settings as dotted keys and text, without those that are unset."""
    flat: dict[str, str] = {}
    for key, value in section.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif value not in (None, []):
            flat[f"{prefix}{key}"] = value if isinstance(value, str) else json.dumps(value, default=str)
    return flat
