"""What a script's settings change between steps: the entropy bonus's coefficient, and the KL's reference.

As in TRL, the coefficient and the entropy that it follows are the trainer's attributes.
"""

import json
from pathlib import Path
from typing import Any

import torch

from fastgrpo.core.records import Metrics

_ENTROPY = "entropy_control.json"
_REFERENCE = "reference.pt"


def entropy_coef(trainer: Any) -> float | None:
    """Return the bonus's weight in the next step, or None without a bonus. The adaptive one rests above its target."""
    if not trainer.args.use_adaptive_entropy:
        return trainer.entropy_coef if trainer.args.entropy_coef or trainer.entropy_coef else None
    return trainer.entropy_coef if trainer._last_world_entropy <= trainer.args.entropy_target else 0.0


def after_step(trainer: Any, metrics: Metrics) -> None:
    args = trainer.args
    if args.use_adaptive_entropy:
        share = metrics.get("bonus_share")
        entropy = trainer._last_world_entropy = metrics["bonus_entropy"] / share if share else 0.0
        if entropy <= args.entropy_target:
            trainer.entropy_coef = min(trainer.entropy_coef + args.entropy_coef_delta, args.entropy_coef_max)
        else:
            trainer.entropy_coef = max(trainer.entropy_coef - args.entropy_coef_delta, args.entropy_coef_min)
    if args.sync_ref_model and trainer.state.global_step % args.ref_model_sync_steps == 0:
        trainer.backend.move_reference(args.ref_model_mixup_alpha)


def save(trainer: Any, checkpoint: Path) -> None:
    if trainer.args.use_adaptive_entropy:
        state = {"coefficient": trainer.entropy_coef, "entropy": trainer._last_world_entropy}
        (checkpoint / _ENTROPY).write_text(json.dumps(state) + "\n")
    if trainer.args.sync_ref_model:
        with (checkpoint / _REFERENCE).open("wb") as file:  # given a path, torch hides why a write failed
            torch.save(trainer.backend.reference_weights, file)


def restore(trainer: Any, checkpoint: Path) -> None:
    """Take back what `save` wrote. A setting that is new since the checkpoint starts afresh."""
    if trainer.args.use_adaptive_entropy and (checkpoint / _ENTROPY).exists():
        state = json.loads((checkpoint / _ENTROPY).read_text())
        trainer.entropy_coef, trainer._last_world_entropy = state["coefficient"], state["entropy"]
    if trainer.args.sync_ref_model and (checkpoint / _REFERENCE).exists():
        trainer.backend.reference_weights = torch.load(checkpoint / _REFERENCE, weights_only=True)
