"""The statistics that TRL takes over each of its micro-batches, which `Row.micro_batch` names.

Our own micro-batches follow the memory and the shared prompts, and must not change the result. So the statistics are
taken ahead, over all ranks, and become weights with which the loss is again a plain sum.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fastgrpo.backends.base import Backend
from fastgrpo.backends.predictions import Wanted
from fastgrpo.config.algorithms import Algorithm
from fastgrpo.core import ranks
from fastgrpo.core.records import Row


@dataclass
class Survey:
    """Fields of `LossInputs`, for this rank's rows. Each is None unless the algorithm needs it."""

    entropies: Tensor | None = None
    kept: Tensor | None = None
    bonus_weights: Tensor | None = None
    expert_weights: Tensor | None = None


@dataclass
class Ahead:
    """What a pass before the update has found, on the CPU."""

    entropies: Tensor  # [rows, targets]
    loads: dict[int, Tensor]  # for each row, how many of its tokens each expert gets


@torch.no_grad()
def look_ahead(backend: Backend, rows: Sequence[Row], algorithm: Algorithm, temperature: float) -> Ahead:
    """Run the model on the rows, if the algorithm masks tokens by their entropy or balances experts."""
    wanted = Wanted(temperature, entropies=algorithm.top_entropy_share < 1, routing=bool(algorithm.router_coef))
    width = max((len(row.targets) for row in rows), default=0)
    ahead = Ahead(torch.zeros(len(rows), width), {})
    if wanted.entropies or wanted.routing:
        for indices, found in backend.predict(rows, wanted):
            if found.entropies is not None:
                ahead.entropies[indices, : found.entropies.shape[1]] = found.entropies.float().cpu()
            if found.routing is not None:
                ahead.loads.update(zip(indices, found.routing[:, 1].cpu(), strict=True))
    return ahead


def survey(rows: Sequence[Row], ahead: Ahead, algorithm: Algorithm) -> Survey:
    """Return the weights of this rank's rows. Every rank must call this, even one without rows."""
    found = Survey()
    lengths = torch.tensor([len(row.targets) for row in rows])
    counted = torch.arange(ahead.entropies.shape[1]) < lengths[:, None]
    if algorithm.top_entropy_share < 1:
        found.entropies = ahead.entropies
        found.kept = counted = _of_high_entropy(rows, ahead.entropies, counted, algorithm.top_entropy_share)
    if algorithm.entropy_coef is not None:
        found.bonus_weights = _mean_weights(rows, counted)
    if algorithm.router_coef:
        found.expert_weights = _expert_weights(rows, ahead.loads)
    return found


def _of_high_entropy(rows: Sequence[Row], entropies: Tensor, mask: Tensor, share: float) -> Tensor:
    """Mark this share of each micro-batch's tokens. Here alone, TRL pools the micro-batches of its processes."""
    numbers = [row.micro_batch[0] for row in rows]
    thresholds = {}
    for number, parts in _collect(numbers, [line[own] for line, own in zip(entropies, mask, strict=True)]).items():
        pool = torch.cat(parts)
        thresholds[number] = float(pool.quantile(1 - share)) if len(pool) else 0.0
    return mask & (entropies >= torch.tensor([thresholds[number] for number in numbers])[:, None])


def _mean_weights(rows: Sequence[Row], counted: Tensor) -> Tensor:
    """Return the weights with which a sum over the tokens is the mean of the micro-batches' means."""
    counts = _collect([row.micro_batch for row in rows], counted.sum(1).tolist())
    divisors = [max(sum(counts[row.micro_batch]), 1) * len(counts) for row in rows]
    return counted / torch.tensor(divisors)[:, None]


def _expert_weights(rows: Sequence[Row], loads: dict[int, Tensor]) -> Tensor:
    """Return on [rows, experts] what each row's summed router probabilities count for in the load-balancing loss.

    A micro-batch's loss is the number of experts times the sum, over them, of the share of the tokens that an expert
    gets times its mean probability. The shares have no gradient, so once they are known the loss is linear.
    """
    own = [(len(row.inputs), loads[index].tolist()) for index, row in enumerate(rows)]
    micro_batches = _collect([row.micro_batch for row in rows], own)
    weights = {}
    for micro_batch, parts in micro_batches.items():
        lengths, chosen = zip(*parts, strict=True)
        total = torch.tensor(chosen).sum(0)
        weights[micro_batch] = total * len(total) / (sum(lengths) ** 2 * len(micro_batches))
    return torch.stack([weights[row.micro_batch] for row in rows]) if rows else torch.zeros(0, 0)


def _collect(keys: Sequence[Hashable], values: Sequence[Any]) -> dict[Hashable, list[Any]]:
    """Return all ranks' values under their keys."""
    collected = defaultdict(list)
    for key, value in chain(*ranks.gather(list(zip(keys, values, strict=True)))):
        collected[key].append(value)
    return collected
