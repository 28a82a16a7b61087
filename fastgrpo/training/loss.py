"""The losses. Each sees one micro-batch, and sums over its tokens with weights that were set on the whole batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastgrpo import objectives
from fastgrpo.backends.predictions import Predictions
from fastgrpo.config.algorithms import Algorithm
from fastgrpo.training.batches import Batch
from fastgrpo.training.survey import Survey

_PER_ROW = ("weights", "expert_weights")


@dataclass
class LossInputs:
    """Tensors on [rows, targets]. A row's targets come first, in order, and padding follows."""

    mask: Tensor  # false on the padding
    advantages: Tensor
    weights: Tensor  # [rows, 1]; with these, the losses of the micro-batches add up to the batch's
    sampled_logprobs: Tensor
    old_logprobs: Tensor | None  # None in an on-policy update, where they are the current ones
    reference_logprobs: Tensor | None  # None unless the KL is penalised or measured

    # Each of the rest is None unless the algorithm needs it.
    kept: Tensor | None = None  # which tokens' entropy is high enough to train on
    entropies: Tensor | None = None  # the current ones; with a gradient if there is a bonus
    bonus_weights: Tensor | None = None  # with these, the entropies add up to their mean
    router_probabilities: Tensor | None = None  # [rows, experts]: the current ones, summed over each row's tokens
    expert_weights: Tensor | None = None  # [rows, experts]; with these, those add up to the load-balancing loss

    @classmethod
    def of(cls, batch: Batch, survey: Survey, device: torch.device) -> "LossInputs":
        def at_targets(field: str, dtype: torch.dtype | None = None) -> Tensor:
            lines = [torch.tensor(list(compress(getattr(row, field), row.mask)), dtype=dtype) for row in batch.rows]
            return pad_sequence(lines, batch_first=True).to(device)

        return cls(
            mask=at_targets("mask", torch.bool),
            advantages=at_targets("advantages"),
            weights=torch.tensor([[row.weight] for row in batch.rows], device=device),
            sampled_logprobs=at_targets("sampled_logprobs"),
            old_logprobs=None if batch.old_logprobs is None else batch.old_logprobs.to(device),
            reference_logprobs=None if batch.reference_logprobs is None else batch.reference_logprobs.to(device),
            **{name: tensor.to(device) for name, tensor in vars(survey).items() if tensor is not None},
        )

    def select(self, rows: Sequence[int], found: Predictions) -> "LossInputs":
        """Return the inputs of one micro-batch, with what the model has found for it."""
        width = found.logprobs.shape[1]
        parts = {}
        for name, tensor in vars(self).items():
            if tensor is not None:
                parts[name] = tensor[rows, :] if name in _PER_ROW else tensor[rows, :width]
        if found.entropies is not None:
            parts["entropies"] = found.entropies
        if found.routing is not None:
            parts["router_probabilities"] = found.routing[:, 0]
        return replace(self, **parts)


LossOutput = tuple[Tensor, dict[str, Tensor]]
"""The loss, and per-token values whose means are logged. Those must be 0 on the padding. Scalars are added up."""

Loss = Callable[[Tensor, LossInputs, Algorithm], LossOutput]
"""Takes the current log-probs on [rows, targets], which are 0 on the padding."""


def policy_loss(logprobs: Tensor, inputs: LossInputs, algorithm: Algorithm) -> LossOutput:
    """Compute the loss of GRPO and all its variants: the negative of `objectives.objective`, and any further terms."""
    old = logprobs if inputs.old_logprobs is None else inputs.old_logprobs
    sampled = inputs.sampled_logprobs if algorithm.sampler_correction else None
    kept = inputs.kept
    if algorithm.max_drift is not None:
        origin = inputs.sampled_logprobs if algorithm.drifts_from_sampler else old
        is_near = ~objectives.has_drifted(logprobs, origin, inputs.mask, inputs.advantages, algorithm.max_drift)
        kept = is_near if kept is None else kept & is_near
    terms, clipped = objectives.token_objectives(
        logprobs, old, inputs.mask, inputs.advantages, algorithm, inputs.reference_logprobs, sampled, kept
    )
    loss = -(terms * inputs.weights).sum()
    metrics = {"clip_fraction": clipped}

    if inputs.entropies is not None:
        metrics["entropy"] = inputs.entropies
        if algorithm.entropy_coef is not None and inputs.bonus_weights is not None:
            metrics["policy_loss"] = loss
            loss = loss - algorithm.entropy_coef * (inputs.entropies * inputs.bonus_weights).sum()
    if inputs.router_probabilities is not None and inputs.expert_weights is not None:
        metrics["router_loss"] = (inputs.router_probabilities * inputs.expert_weights).sum()
        loss = loss + algorithm.router_coef * metrics["router_loss"]
    return loss, metrics


def cross_entropy(logprobs: Tensor, inputs: LossInputs, algorithm: Algorithm) -> LossOutput:
    """Compute the supervised loss of a warm start."""
    return -(logprobs * inputs.mask * inputs.weights).sum(), {}
