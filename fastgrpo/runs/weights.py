"""Finds trained weights, in a run or elsewhere, and says what is known of their origin."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from math import hypot
from pathlib import Path
from typing import Any, Self

from fastgrpo.config import Config
from fastgrpo.core import UserError
from fastgrpo.core.disk import PARTIAL
from fastgrpo.core.textfiles import read_records, read_text
from fastgrpo.runs.digests import base_digest, files_digest
from fastgrpo.runs.folder import MARKERS, PUBLISHED, SET_ASIDE, STEP, RunFolder, has_weights
from fastgrpo.runs.sweeps import winner_of

log = logging.getLogger(__name__)

_HIDDEN = (PARTIAL, ".best-", SET_ASIDE, PUBLISHED)


@dataclass(frozen=True)
class Weights:
    """A folder that holds an adapter or a whole model, and what is known of where it came from."""

    path: Path

    @classmethod
    def find(cls, path: Path) -> Self:
        """Return `path` if it holds an adapter or a model, or else a sweep's winner, or the newest run's weights."""
        if not path.is_dir():
            raise UserError(f"There is no adapter folder {path}.")
        if has_weights(path):
            return cls(path)
        winner = winner_of(path)
        if winner:
            log.info("Using the sweep's winner, %s.", winner)
            return cls.find(winner)
        run = _newest_run(path)
        found = [cls(folder) for folder in _folders_with(MARKERS, run.path if run else path)]
        if run:
            # An export is not a run's own, and the best of step 0 is not trained.
            found = [each for each in found if each.run and not (each.path == run.best and each.step == 0)]
            if not found and run.path != path:
                raise UserError(f"The newest run, {run.path}, has saved no weights. Finish it, or name another run.")
        if not found:
            raise UserError(f"There is no adapter in {path} or below it. Has a run finished there?")
        newest = max(found, key=cls._recency)
        if newest.path.parent.name != "checkpoints":
            log.info("Using the newest run, %s.", newest.path)
        elif run and _has_collapsed(run, newest.step or 0):
            log.warning("The newest run has not finished, and its latest weights are not its best. Using %s.", run.best)
            return cls(run.best)
        else:
            log.warning("The newest run has not finished. Using its latest weights, %s.", newest.path)
        return newest

    def _recency(self) -> tuple[int, int, int]:
        """Return a sort key. Nearer folders rank higher, so that a finished run is chosen over its own checkpoints."""
        # A copied folder has lost its times, but not its steps.
        is_checkpoint = self.path.parent.name == "checkpoints" and self.path.name.startswith("checkpoint-")
        step = self.step if is_checkpoint else None
        return -len(self.path.parts), step or 0, _last_written(self.path, MARKERS)

    @property
    def step(self) -> int | None:
        """The step of GRPO that gave these weights, where that is known."""
        with suppress(OSError, ValueError):
            if self.path.name.startswith("checkpoint-"):
                return int(self.path.name.removeprefix("checkpoint-"))
            return int((self.path / STEP).read_text())
        return None

    @property
    def last_step(self) -> int | None:
        """The run's last step, if the run chose these weights among its steps."""
        run = self.run
        return run.last_step if run and self.path.resolve() in (run.path.resolve(), run.best.resolve()) else None

    @property
    def is_adapter(self) -> bool:
        return (self.path / MARKERS[0]).is_file()

    @property
    def run(self) -> RunFolder | None:
        """The run that wrote these weights, as its result or as a checkpoint."""
        if RunFolder(self.path).is_run:
            return RunFolder(self.path)
        parent = RunFolder(self.path.resolve().parent)
        grandparent = RunFolder(parent.path.parent)
        if parent.path.name == "checkpoints" and grandparent.is_run:
            return grandparent
        # A TRL script keeps its checkpoints, and often its final model, right below its folder.
        return parent if parent.is_run and "arguments" in parent.provenance() else None

    @property
    def base_revision(self) -> str | None:
        """The Hub commit of the base model that the run trained on."""
        return self.run.provenance().get("model_revision") if self.run else None

    def is_trained_on(self, model: str) -> bool:
        return self.run is not None and self.run.load_config().model.name == model

    def check_base(self, model: str) -> None:
        """Refuse the local model that the run trained on, if it now holds other weights."""
        recorded = self.run.digests() if self.run else None
        if not (recorded and recorded.base) or base_digest(model) in (recorded.base, None):
            return
        if self.is_trained_on(model):
            raise UserError(
                f"The config, tokenizer or weights in {model} have changed since {self.path} was trained on them. "
                "Restore them, or name a copy of the old ones as the base model."
            )
        log.warning("%s was trained on other weights than those in %s.", self.path, model)

    def digest(self) -> str:
        return files_digest([*self.path.glob("*.safetensors"), *self.path.glob("adapter_model.bin")])

    def base(self, option: str) -> str:
        """Return the model that training started from. If that is unknown, advise the user to give `option`."""
        if self.run:
            return self.run.load_config().model.name
        if not self.is_adapter:
            raise UserError(
                f"{self.path} is a whole model with no record of its base. "
                f"Evaluate it with --model, or name its base with {option}."
            )
        with suppress(json.JSONDecodeError, KeyError, TypeError):
            name = json.loads(read_text(self.path / MARKERS[0]))["base_model_name_or_path"]
            if name:
                return str(name)
        raise UserError(f"{self.path / MARKERS[0]} does not name a base model. Give it with {option}.")


def check_starting_adapter(config: Config) -> None:
    if config.model.adapter:
        adapter = Weights(Path(config.model.adapter))
        if not adapter.is_adapter:
            raise UserError(f"model.adapter: there is no adapter_config.json in {config.model.adapter}.")
        adapter.check_base(config.model.name)


def _has_collapsed(run: RunFolder, step: int) -> bool:
    """Return whether the run keeps its best, and its last validation up to `step` is two standard errors worse."""
    records = read_records(run.validation)
    last: dict[str, Any] = next((record for record in reversed(records) if record["step"] <= step), {})
    if "best_score" not in last or not has_weights(run.best):
        return False
    # The best may have come after that, and only scores of one method can be compared.
    best_score = [record["best_score"] for record in records if record.get("method") == last["method"]][-1]
    best_error = next((record["error"] for record in reversed(records) if record["best"] and "error" in record), 0.0)
    is_worse = best_score - last["score"] > 2 * hypot(best_error, last["error"])
    return is_worse and run.load_config().eval.keep != "last"


def _newest_run(path: Path) -> RunFolder | None:
    """Return the run at `path`, or else the one below it that trained last."""
    if RunFolder(path).was_started:
        return RunFolder(path)
    runs = [RunFolder(folder) for folder in _folders_with(["config.yaml"], path)]
    runs = [run for run in runs if run.is_run and (has_weights(run.path) or run.has_steps)]
    signs = ("metrics.jsonl", "warm_start.jsonl", *MARKERS)
    return max(runs, key=lambda run: _last_written(run.path, signs), default=None)


def _folders_with(names: Iterable[str], root: Path) -> Iterator[Path]:
    """Yield the folders, down to three levels below `root`, that hold one of the files and are not hidden."""
    for name, depth in product(names, range(4)):
        for file in root.glob("*/" * depth + name):
            if not any(part.startswith(_HIDDEN) for part in file.relative_to(root).parts):
                yield file.parent


def _last_written(folder: Path, names: Iterable[str]) -> int:
    return max((folder / name).stat().st_mtime_ns for name in names if (folder / name).is_file())
