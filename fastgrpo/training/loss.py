"""The losses. Each sees one micro-batch, and sums over its tokens with weights that were set on the whole batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastgrpo import objectives
from fastgrpo.config.algorithms import Algorithm
from fastgrpo.training.batches import Batch


@dataclass
class LossInputs:
    """Tensors on [rows, targets]. A row's targets come first, in order, and padding follows."""

    mask: Tensor  # false on the padding
    advantages: Tensor
    weights: Tensor  # [rows, 1]; with these, the losses of the micro-batches add up to the batch's
    sampled_logprobs: Tensor
    old_logprobs: Tensor | None  # None in an on-policy update, where they are the current ones
    reference_logprobs: Tensor | None  # None unless the KL is penalised or measured

    @classmethod
    def of(cls, batch: Batch, device: torch.device) -> "LossInputs":
        def at_targets(field: str) -> Tensor:
            lines = [torch.tensor(list(compress(getattr(row, field), row.mask))) for row in batch.rows]
            return pad_sequence(lines, batch_first=True).to(device)

        return cls(
            mask=at_targets("mask"),
            advantages=at_targets("advantages"),
            weights=torch.tensor([[row.weight] for row in batch.rows], device=device),
            sampled_logprobs=at_targets("sampled_logprobs"),
            old_logprobs=None if batch.old_logprobs is None else batch.old_logprobs.to(device),
            reference_logprobs=None if batch.reference_logprobs is None else batch.reference_logprobs.to(device),
        )

    def select(self, rows: Sequence[int], width: int) -> "LossInputs":
        """Return the inputs of one micro-batch."""
        parts = {name: tensor[rows, :width] for name, tensor in vars(self).items() if tensor is not None}
        return replace(self, **parts)


LossOutput = tuple[Tensor, dict[str, Tensor]]
"""The loss, and per-token values whose means are logged. Those must be 0 on the padding."""

Loss = Callable[[Tensor, LossInputs, Algorithm], LossOutput]
"""Takes the current log-probs on [rows, targets], which are 0 on the padding."""


def policy_loss(logprobs: Tensor, inputs: LossInputs, algorithm: Algorithm) -> LossOutput:
    """Compute the loss of GRPO and all its variants: the negative of `objectives.objective`."""
    old = logprobs if inputs.old_logprobs is None else inputs.old_logprobs
    sampled = inputs.sampled_logprobs if algorithm.sampler_correction else None
    terms, clipped = objectives.token_objectives(
        logprobs, old, inputs.mask, inputs.advantages, algorithm, inputs.reference_logprobs, sampled
    )
    return -(terms * inputs.weights).sum(), {"clip_fraction": clipped}


def cross_entropy(logprobs: Tensor, inputs: LossInputs, algorithm: Algorithm) -> LossOutput:
    """Compute the supervised loss of a warm start."""
    return -(logprobs * inputs.mask * inputs.weights).sum(), {}
