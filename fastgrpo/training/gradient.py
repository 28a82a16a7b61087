"""From a batch to a gradient: a learner gives log-probs a micro-batch at a time, and a loss scores them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import compress
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastgrpo import objectives
from fastgrpo.config.algorithms import Algorithm
from fastgrpo.core.records import Row
from fastgrpo.rollouts.metrics import Metrics
from fastgrpo.training.batches import Batch


class Learner(Protocol):
    device: torch.device

    def logprobs(self, rows: Sequence[Row], temperature: float) -> Iterator[tuple[list[int], Tensor]]:
        """Yield micro-batches: which rows, and their targets' log-probs on [rows, targets]."""

    def reference_policy(self) -> AbstractContextManager[None]:
        """Put the weights back as they were when GRPO started, for as long as the context lasts."""


@dataclass(frozen=True)
class LossInputs:
    """What a loss knows of some rows. Each row's targets come first in its line, in order, and padding follows."""

    mask: Tensor
    """[rows, targets]: false on the padding."""
    advantages: Tensor
    """[rows, targets]"""
    weights: Tensor
    """[rows, 1]. They are set on the whole batch, so the losses of its micro-batches add up to its own."""
    sampled_logprobs: Tensor
    """[rows, targets]"""
    old_logprobs: Tensor | None
    """[rows, targets]. None in an on-policy update, where they are the current ones."""
    reference_logprobs: Tensor | None
    """[rows, targets]. None unless there is a KL penalty, or the KL is being measured."""

    def select(self, rows: list[int], width: int) -> "LossInputs":
        return LossInputs(*(None if part is None else part[rows, :width] for part in vars(self).values()))  # type: ignore[arg-type]


Loss = Callable[[Tensor, LossInputs], tuple[Tensor, dict[str, Tensor]]]
"""From log-probs on [rows, targets] to the loss, and to per-token values whose means are logged."""


@dataclass(frozen=True)
class PolicyLoss:
    """The negative of `objectives.objective`."""

    algorithm: Algorithm
    corrects_sampler: bool

    def __call__(self, logprobs: Tensor, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
        old = logprobs if inputs.old_logprobs is None else inputs.old_logprobs
        sampled = inputs.sampled_logprobs if self.corrects_sampler else None
        terms, clipped = objectives.token_objectives(
            logprobs, old, inputs.mask, inputs.advantages, self.algorithm, inputs.reference_logprobs, sampled
        )
        return -(terms * inputs.weights).sum(), {"clip_fraction": clipped}


def cross_entropy(logprobs: Tensor, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """The supervised loss: the targets' weighted negative log-probs."""
    return -(logprobs * inputs.mask * inputs.weights).sum(), {}


def accumulate_gradient(
    learner: Learner,
    batch: Batch,
    loss: Loss,
    backward: Callable[[Tensor], None],
    *,
    temperature: float,
    with_kl: bool,
    clips_to_sampler: bool = True,
) -> Metrics:
    """Add the gradient of this rank's rows to the learner's. The metrics add up over ranks too.

    A batch that was sampled ahead takes the sampler's log-probs for the old ones. Without `clips_to_sampler` it
    takes those of its own first update, like any other, and the sampler correction makes up for its age.
    """
    if not batch.rows:
        return {"loss": 0.0}
    if with_kl and batch.reference_logprobs is None:
        with learner.reference_policy():
            batch.reference_logprobs = fixed_logprobs(learner, batch.rows, temperature)
    inputs = _loss_inputs(batch, learner.device, clips_to_sampler)
    current = torch.zeros_like(inputs.sampled_logprobs)
    sums: dict[str, Tensor] = {}  # kept on the device: reading a number would wait for the GPU
    for rows, logprobs in learner.logprobs(batch.rows, temperature):
        value, per_token = loss(logprobs, inputs.select(rows, logprobs.shape[1]))
        backward(value)
        current[rows, : logprobs.shape[1]] = logprobs.detach().to(current.dtype)
        for name, part in {"loss": value, **per_token}.items():
            sums[name] = sums.get(name, 0) + part.detach().sum()

    if batch.reference_logprobs is not None:
        sums["kl"] = objectives.kl_estimate(current, batch.reference_logprobs, inputs.mask).sum()
    if inputs.old_logprobs is None and batch.groups:
        # The first update's log-probs are the old ones, which so need no pass of their own.
        batch.old_logprobs = current
        if not batch.is_off_policy:
            sums["sampler_gap"] = (current - inputs.sampled_logprobs).abs().sum()
    return {"loss": float(sums.pop("loss"))} | {name: float(total) / batch.tokens for name, total in sums.items()}


def _loss_inputs(batch: Batch, device: torch.device, clips_to_sampler: bool) -> LossInputs:
    def at_targets(values: Callable[[Row], Sequence[float]]) -> Tensor:
        lines = [torch.tensor(list(compress(values(row), row.mask))) for row in batch.rows]
        return pad_sequence(lines, batch_first=True).to(device)

    sampled = at_targets(lambda row: row.sampled_logprobs)
    return LossInputs(
        mask=at_targets(lambda row: row.mask),
        advantages=at_targets(lambda row: row.advantages),
        weights=torch.tensor([[row.weight] for row in batch.rows], device=device),
        sampled_logprobs=sampled,
        old_logprobs=sampled if batch.is_off_policy and clips_to_sampler else batch.old_logprobs,
        reference_logprobs=batch.reference_logprobs,
    )


def fixed_logprobs(learner: Learner, rows: Sequence[Row], temperature: float) -> Tensor:
    """[rows, targets] under the weights as they are, without a gradient."""
    table = torch.zeros(len(rows), max(len(row.targets) for row in rows), device=learner.device)
    with torch.no_grad():
        for indices, logprobs in learner.logprobs(rows, temperature):
            table[indices, : logprobs.shape[1]] = logprobs.to(table.dtype)
    return table
