"""Resumes a run: changes.py compares the settings, start.py finds the step, and `begin` rewinds the folder to it."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from fastgrpo.config import Config
from fastgrpo.runs.changes import check_unchanged, has_begun, settled
from fastgrpo.runs.checkpoints import Checkpoint, Checkpoints
from fastgrpo.runs.digests import Digests
from fastgrpo.runs.folder import RunFolder
from fastgrpo.runs.start import Start, base_revision, find_start, newest_whole, run_files
from fastgrpo.runs.weights import Weights

__all__ = [
    "Start",
    "base_revision",
    "begin",
    "check_unchanged",
    "cut_log",
    "find_start",
    "has_begun",
    "newest_whole",
    "settled",
]

log = logging.getLogger(__name__)


def begin(folder: RunFolder, config: Config, start: Start, revision: str | None, digests: Digests) -> None:
    """Make the folder ready to go on from `start`, and record what the run goes on with."""
    if start.is_restart:
        log.info("The earlier run is now in %s.", folder.set_aside(run_files(folder)))
    is_resumed = has_begun(folder)
    recipe = folder.provenance().get("recipe") if is_resumed else config.origin.recipe
    provenance: dict[str, Any] = {"recipe": recipe, "model_revision": revision}
    if start.weights or start.warm:
        step = config.train.steps if start.is_trained else start.step
        provenance["reward_changes"] = _reward_changes(folder, digests, step)
    if start.checkpoint:
        log.info("Resuming from step %d of %d.", start.step, config.train.steps)
        if start.step == config.train.steps:
            _set_later_best_aside(folder, start.step)
    elif is_resumed and not (start.is_trained or start.warm):
        log.info("The run stopped before its first checkpoint, so it starts again.")

    if start.is_trained:
        folder.withdraw_evaluation()
    elif folder.was_started:
        _rewind(folder, start)
    if folder.warm_metrics.exists():
        cut_log(folder.warm_metrics, start.warm.step if start.warm else 0)
    if config.warm_start.steps and not start.warm:
        folder.examples.unlink(missing_ok=True)
    folder.start(config, provenance, digests)


def _reward_changes(folder: RunFolder, digests: Digests, step: int) -> list[dict[str, Any]]:
    """Return the run's record of edits to its functions. A new edit takes effect after `step`, with a warning."""
    earlier = folder.provenance().get("reward_changes", [])
    changes = [change | {"after_step": min(step, change["after_step"])} for change in earlier]
    recorded = folder.digests()
    names = recorded.changed_rewards(digests) if recorded else []
    if names:
        log.warning(
            "The code of %s has changed. Steps 1 to %d used the old code, and the rest of the run uses the new. "
            "To train on the new code alone, add --restart.",
            ", ".join(names),
            step,
        )
        changes.append({"after_step": step, "functions": names})
    return changes


def _set_later_best_aside(folder: RunFolder, last_step: int) -> None:
    """Save the best weights from the rewind: a run that is ended at `last_step` will not train them again."""
    best_step = Weights(folder.best).step or 0
    if best_step > last_step:
        log.warning("The weights of step %d validated best. They are set aside, under checkpoints/best.", best_step)
        folder.withdraw_best()


def _rewind(folder: RunFolder, start: Start) -> None:
    """Drop whatever came after `start`. It is safe to be killed in here, and to run it again."""
    newest = start.checkpoint or start.warm
    folder.withdraw_result([each.checksums() for each in (newest, Checkpoint(0, folder.best)) if each])
    folder.remove_leftovers()
    last = start.step or -1  # a new start keeps nothing of step 0 either
    Checkpoints(folder).rewind(last)
    last_steps = {path: cut_log(path, last) for path in folder.logs if path.exists()}
    logged = last_steps.get(folder.metrics, 0)
    if logged < start.step:
        log.warning("The logs of steps %d to %d did not reach the disk; the weights did.", logged + 1, start.step)


def cut_log(path: Path, step: int) -> int:
    """End the log at `step` or at a torn line, and return its last step. This needs no free space."""
    size = last_step = 0
    with path.open("rb") as lines:
        for line in lines:
            try:
                line_step = json.loads(line)["step"]
            except ValueError:
                break
            if line_step > step or not line.endswith(b"\n"):
                break
            size += len(line)
            last_step = line_step
    os.truncate(path, size)
    return last_step
