"""Resumes a run: `find_start` finds the point to go on from, and `begin` rewinds the folder to it."""

import json
import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastgrpo.config import Config
from fastgrpo.core import UserError
from fastgrpo.core.textfiles import read_records
from fastgrpo.runs.changes import check_digests, has_begun, refusal
from fastgrpo.runs.checkpoints import Checkpoint, Checkpoints
from fastgrpo.runs.digests import Digests
from fastgrpo.runs.folder import RunFolder, has_weights
from fastgrpo.runs.weights import Weights

log = logging.getLogger(__name__)

_FINAL_EVAL_KEYS = ("size", "samples", "temperature", "top_p")


@dataclass(frozen=True)
class Start:
    weights: Path | None = None
    checkpoint: Checkpoint | None = None
    warm: Checkpoint | None = None  # the warm start's newest checkpoint
    has_ended: bool = False  # no step is left to take, though the weights to keep are still to be chosen
    is_trained: bool = False  # the final weights are there already
    is_finished: bool = False  # so is their evaluation, if one is wanted
    is_restart: bool = False  # the folder's run is to be set aside

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def find_start(folder: RunFolder, config: Config, digests: Digests, *, restart: bool = False) -> Start:
    """Return the point from which the command goes on with the run in `folder`. Nothing is written."""
    if restart and folder.was_started:
        _check_restart(folder, config)
        return Start(is_restart=True)
    if not has_begun(folder):
        return Start()
    check_digests(folder, config, digests)
    planned = folder.stored()["train"].get("steps", 0)
    wanted = config.train.steps
    has_result = has_weights(folder.path)

    has_ended = has_result and _has_ended(folder, config)
    if has_ended:
        before = folder.load_config().eval
        has_no_choice = not wanted or is_at_target(folder, config)  # of weights to keep
        if before.keep == config.eval.keep or has_no_choice:
            is_same_eval = all(getattr(before, key) == getattr(config.eval, key) for key in _FINAL_EVAL_KEYS)
            is_finished = (is_same_eval and folder.evaluation.exists()) or not config.eval.size
            warm = None if is_finished else _warm_checkpoint(folder, config, is_over=True)
            return Start(folder.path, warm=warm, is_trained=True, is_finished=is_finished)

    if folder.stored()["train"].get("minutes"):  # its train.steps was only a ceiling
        planned = folder.last_step or 0
    # Fewer steps than were planned can only end an unfinished run at its last checkpoint.
    is_shortened = wanted < planned
    checkpoint = None if is_shortened and has_result else newest_whole(Checkpoints(folder).newest_first())
    if is_shortened and not (checkpoint and checkpoint.step == wanted):
        problem = f"{folder.path} holds a longer run:\n  train.steps: {planned} there, {wanted} now"
        ending = f", or --steps {checkpoint.step} to end it at its last checkpoint" if checkpoint else ""
        raise refusal(f"{problem}\nGive --steps {planned} or more{ending}")
    if checkpoint:
        return Start(checkpoint.path, checkpoint, _warm_checkpoint(folder, config, is_over=True), has_ended=has_ended)
    if folder.last_step and has_result:
        raise UserError(
            f"The finished run in {folder.path} has no checkpoint left to extend. To train its weights "
            "further, name it as model.adapter (model.name for a whole model) and choose another --output."
        )
    return Start(warm=_warm_checkpoint(folder, config, is_over=has_result))


def is_at_target(folder: RunFolder, config: Config) -> bool:
    """Return whether the run's last step has been validated, and reaches `eval.target`."""
    records = read_records(folder.validation) if config.eval.target else []
    if not records or records[-1]["step"] != (folder.last_step or 0):
        return False
    return config.eval.is_reached(records[-1]["score"])


def _has_ended(folder: RunFolder, config: Config) -> bool:
    """Return whether a run that has its final weights would take no further step under `config`."""
    before = folder.load_config()
    wanted = config.train.steps
    done = folder.last_step or 0
    if is_at_target(folder, config):
        return wanted >= done
    if is_at_target(folder, before) and done < wanted:  # the target has been raised or removed
        return False
    if before.train.minutes and wanted == done:
        return True
    has_more_time = (config.train.minutes or math.inf) > (before.train.minutes or math.inf)
    return wanted == before.train.steps and not has_more_time


def newest_whole(newest_first: list[Checkpoint]) -> Checkpoint | None:
    """Return the first checkpoint that is not damaged. It is an error if there are only damaged ones."""
    damaged: list[str] = []
    for checkpoint in newest_first:
        damage = checkpoint.damage()
        if damage is None:
            for reason in damaged:
                log.warning("%s Falling back to %s.", reason, checkpoint.path.name)
            return checkpoint
        damaged.append(f"{checkpoint.path} is damaged: {damage}.")
    if damaged:
        raise refusal(f"{' '.join(damaged)} There is no whole checkpoint to fall back to. Restore one")
    return None


def _warm_checkpoint(folder: RunFolder, config: Config, is_over: bool) -> Checkpoint | None:
    """Return the warm start's newest checkpoint. Once the warm start `is_over`, only its last one will do."""
    warm = newest_whole(Checkpoints(folder, "warm").newest_first())
    steps = config.warm_start.steps
    if is_over and (warm.step if warm else 0) != steps:
        last = folder.checkpoints / f"warm-{steps}"
        raise refusal(f"{last} is gone. The run needs it as the KL's reference and for its evaluation. Restore it")
    return warm


def _check_restart(folder: RunFolder, config: Config) -> None:
    moving = {path.resolve() for path in (folder.path, *_run_files(folder))}
    for name in (config.model.adapter, config.model.name, config.teacher.model):
        if name and Path(name).resolve() in moving:
            raise UserError(f"--restart would move {name}, which the new run starts from. Choose another --output.")


def _run_files(folder: RunFolder) -> list[Path]:
    """Return all that the run wrote, with its config last, so that the folder is a run until all else has moved."""
    paths = folder.own_files()
    for checkpoint in Checkpoints(folder).newest_first() + Checkpoints(folder, "warm").newest_first():
        paths += [folder.path / Path(name).parts[0] for name in checkpoint.checksums()]
    if (folder.path / "tracker_id").exists():
        paths += [folder.path / name for name in ("tracker_id", "tensorboard", "wandb")]
    paths += [*folder.checkpoints.glob(".best-*"), folder.evals, folder.config]
    return [path for path in dict.fromkeys(paths) if path.exists()]


def base_revision(folder: RunFolder, config: Config, start: Start) -> str | None:
    """Return the Hub commit that the run must stay on: its own, or its starting adapter's."""
    if start.weights or start.warm:
        return folder.provenance().get("model_revision")
    adapter = Weights(Path(config.model.adapter)) if config.model.adapter else None
    return adapter.base_revision if adapter and adapter.is_trained_on(config.model.name) else None


def begin(folder: RunFolder, config: Config, start: Start, revision: str | None, digests: Digests) -> None:
    """Make the folder ready to go on from `start`, and record what the run goes on with."""
    if start.is_restart:
        log.info("The earlier run is now in %s.", folder.set_aside(_run_files(folder)))
    is_resumed = has_begun(folder)
    recipe = folder.provenance().get("recipe") if is_resumed else config.origin.recipe
    provenance: dict[str, Any] = {"recipe": recipe, "model_revision": revision}
    if start.weights or start.warm:
        step = (folder.last_step or 0) if start.is_trained else start.step
        provenance["reward_changes"] = _reward_changes(folder, digests, step)
    if start.checkpoint:
        log.info("Resuming from step %d%s.", start.step, "" if config.train.minutes else f" of {config.train.steps}")
        best_step = Weights(folder.best).step or 0
        if start.step == config.train.steps and best_step > start.step:  # or the rewind would drop them for good
            log.warning("The weights of step %d validated best. They are set aside, under checkpoints/best.", best_step)
            folder.archive([file for file in folder.best.rglob("*") if file.is_file()])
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
            f"The code of {', '.join(names)} has changed. Steps 1 to {step} used the old code, and the rest of the run "
            "uses the new. To train on the new code alone, add --restart."
        )
        changes.append({"after_step": step, "functions": names})
    return changes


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
    with path.open("rb") as lines, suppress(ValueError):  # a torn line is not JSON
        for line in lines:
            line_step = json.loads(line)["step"]
            if line_step > step or not line.endswith(b"\n"):
                break
            size += len(line)
            last_step = line_step
    os.truncate(path, size)
    return last_step
