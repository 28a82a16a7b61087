"""Measures whether a reloaded export still acts like the trained model."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastgrpo.core import RunError

log = logging.getLogger(__name__)

PROBE = "What's 1207 + 35 - 8?\n\nFirst add, then subtract: it's 1234.\n<answer>1234</answer>"

# Several times what rounding costs; a tensor in the wrong place costs far more. Quantising has no bound.
_TOLERANCE = {"f32": 0.001, "f16": 0.02, "bf16": 0.1}


@dataclass(frozen=True)
class Reference:
    """The logits of the trained model and of its base on the probe's ids."""

    ids: Sequence[int]
    trained: Tensor
    base: Tensor | None

    @property
    def effect(self) -> float | None:
        return None if self.base is None else self.distance(self.base)

    def distance(self, logits: Tensor) -> float:
        return float((logits - self.trained).norm() / self.trained.norm())

    def check(self, reloaded: Any, precision: str) -> float:
        """Return the reloaded model's distance from the trained one, or raise if `precision` does not explain it."""
        logits = probe_logits(reloaded, self.ids)
        error = self.distance(logits)
        if not math.isfinite(error):
            raise RunError(
                "The export gives logits that are not numbers, so it was not kept. "
                "Either the weights are broken, or they need the range of --precision bf16."
            )
        # Rounding can send a token to another expert, which moves that token's logits far.
        has_experts = any(".experts" in name for name, _ in reloaded.named_modules())
        by_token = (logits - self.trained).norm(dim=-1) / self.trained.norm(dim=-1)
        if (by_token.median() if has_experts else error) > _TOLERANCE.get(precision, math.inf):
            raise RunError(
                f"The export's logits are {error:.1%} off the trained model's, so it was not kept. "
                "Try another --precision or --format."
            )
        effect = self.effect
        if self.base is None or not effect or error < effect / 2:
            return error
        remedy = "Take a finer --precision, or --format gguf-lora, which rounds nothing."
        change = self.trained - self.base
        share_kept = ((logits - self.base) * change).sum() / change.square().sum()
        if precision in _TOLERANCE and share_kept < 0.5:
            raise RunError(f"Rounding to {precision} erases the training, so nothing was kept. {remedy}")
        log.warning(f"Rounding to {precision} moves the logits by {error:.2%}, and training by {effect:.2%}. {remedy}")
        return error


def probe_logits(model: Any, ids: Sequence[int]) -> Tensor:
    """Return centred logits on [tokens, vocabulary], computed in float32 with one layer widened at a time."""
    stored: dict[torch.nn.Module, list[tuple[torch.nn.Parameter, Tensor]]] = {}

    def widen(module: torch.nn.Module, _: Any) -> None:
        # A layer is widened whole, since it may use a part's weights without calling that part.
        holds_layers = any(isinstance(part, torch.nn.ModuleList) for part in module.modules())
        stored[module] = [(parameter, parameter.data) for parameter in module.parameters(recurse=not holds_layers)]
        for parameter, data in stored[module]:
            parameter.data = data.float()

    def restore(module: torch.nn.Module, *_: Any) -> None:
        for parameter, data in stored.pop(module):
            parameter.data = data

    with ExitStack() as hooks, torch.no_grad():
        for module in model.eval().modules():
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore))
        logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -len(ids) :]
    return logits - logits.mean(-1, keepdim=True)
