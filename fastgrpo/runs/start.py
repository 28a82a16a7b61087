"""Finds the point from which a command goes on with the run in a folder. Nothing is written."""

import logging
from dataclasses import dataclass
from pathlib import Path

from fastgrpo.config import Config
from fastgrpo.core.errors import UserError
from fastgrpo.runs.changes import OR_START_ANEW, check_digests, has_begun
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
    is_trained: bool = False
    """The final weights are there already."""
    is_finished: bool = False
    """The final weights and, if one is wanted, their evaluation are there already."""
    has_ended: bool = False
    """No step is left to take, though the weights to keep are still to be chosen."""
    is_restart: bool = False
    """The folder's run is to be set aside."""
    warm: Checkpoint | None = None
    """The warm start's newest checkpoint."""

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def find_start(folder: RunFolder, config: Config, digests: Digests, *, restart: bool = False) -> Start:
    if restart and folder.was_started:
        _check_restart(folder, config)
        return Start(is_restart=True)
    if not has_begun(folder):
        return Start()
    check_digests(folder, config, digests)
    planned = folder.stored()["train"].get("steps", 0)
    if config.train.steps < planned:
        _check_shortening(folder, planned, config.train.steps)

    has_final_weights = has_weights(folder.path)
    has_ended = has_final_weights and config.train.steps == planned
    if has_ended and not _keeps_other_weights(folder, config):
        is_finished = _is_evaluated(folder, config) or not config.eval.size
        warm = None if is_finished else _warm_checkpoint(folder, config, is_over=True)
        return Start(folder.path, is_trained=True, is_finished=is_finished, warm=warm)

    checkpoint = newest_whole(Checkpoints(folder).newest_first())
    if checkpoint:
        warm = _warm_checkpoint(folder, config, is_over=True)
        return Start(checkpoint.path, checkpoint, has_ended=has_ended, warm=warm)
    if planned and has_final_weights:
        raise UserError(
            f"The finished run in {folder.path} has no checkpoint left to extend. To train its weights "
            "further, name it as model.adapter (model.name for a whole model) and choose another --output."
        )
    return Start(warm=_warm_checkpoint(folder, config, is_over=has_final_weights))


def base_revision(folder: RunFolder, config: Config, start: Start) -> str | None:
    """Return the Hub commit that the run must stay on: its own, or its starting adapter's."""
    if start.weights or start.warm:
        return folder.provenance().get("model_revision")
    adapter = Weights(Path(config.model.adapter)) if config.model.adapter else None
    return adapter.base_revision if adapter and adapter.is_trained_on(config.model.name) else None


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
        raise UserError(
            f"{' '.join(damaged)} There is no whole checkpoint to fall back to. To start again, {OR_START_ANEW}"
        )
    return None


def run_files(folder: RunFolder) -> list[Path]:
    """Return all that the run wrote, with its config last, so that the folder is a run until all else has moved."""
    paths = folder.own_files()
    for checkpoint in Checkpoints(folder).newest_first() + Checkpoints(folder, "warm").newest_first():
        paths += [folder.path / Path(name).parts[0] for name in checkpoint.checksums()]
    if (folder.path / "tracker_id").exists():
        paths += [folder.path / name for name in ("tracker_id", "tensorboard", "wandb")]
    paths += [*folder.checkpoints.glob(".best-*"), folder.evals, folder.config]
    return [path for path in dict.fromkeys(paths) if path.exists()]


def _check_restart(folder: RunFolder, config: Config) -> None:
    moving = {path.resolve() for path in (folder.path, *run_files(folder))}
    for name in (config.model.adapter, config.model.name, config.teacher.model):
        if name and Path(name).resolve() in moving:
            raise UserError(f"--restart would move {name}, which the new run starts from. Choose another --output.")


def _check_shortening(folder: RunFolder, planned: int, wanted: int) -> None:
    """Refuse fewer steps than were planned, unless they end an unfinished run at its last checkpoint."""
    saved = None if has_weights(folder.path) else newest_whole(Checkpoints(folder).newest_first())
    if not (saved and saved.step == wanted):
        ending = f", or --steps {saved.step} to end it at its last checkpoint" if saved else ""
        raise UserError(
            f"{folder.path} holds a longer run:\n  train.steps: {planned} there, {wanted} now\n"
            f"Give --steps {planned} or more{ending}, {OR_START_ANEW}"
        )


def _keeps_other_weights(folder: RunFolder, config: Config) -> bool:
    return bool(config.train.steps) and folder.load_config().eval.keep != config.eval.keep


def _is_evaluated(folder: RunFolder, config: Config) -> bool:
    """Return whether the folder has a final evaluation with this config's settings."""
    if not folder.evaluation.exists():
        return False
    stored = folder.load_config().eval
    return all(getattr(stored, key) == getattr(config.eval, key) for key in _FINAL_EVAL_KEYS)


def _warm_checkpoint(folder: RunFolder, config: Config, is_over: bool) -> Checkpoint | None:
    """Return the warm start's newest checkpoint. Once the warm start `is_over`, only its last one will do."""
    warm = newest_whole(Checkpoints(folder, "warm").newest_first())
    steps = config.warm_start.steps
    if is_over and (warm.step if warm else 0) != steps:
        raise UserError(
            f"{folder.checkpoints / f'warm-{steps}'} is gone. The run needs it as the KL's reference and for its "
            f"evaluation. Restore it, {OR_START_ANEW}"
        )
    return warm
