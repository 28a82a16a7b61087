"""TRL's two ways from several rewards to one advantage: `multi_objective_aggregation`."""

import math
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import torch

from fastgrpo import objectives
from fastgrpo.core import UserError
from fastgrpo.core.records import Group, trajectories_of
from fastgrpo.training.batches import with_advantages

_AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")


def check(args: Any) -> None:
    chosen = args.multi_objective_aggregation
    if chosen not in _AGGREGATIONS:
        raise UserError(f"multi_objective_aggregation should be {' or '.join(_AGGREGATIONS)}, not {chosen!r:.80}.")


def with_script_advantages(groups: Sequence[Group], trainer: Any) -> list[Group]:
    if trainer.args.multi_objective_aggregation == "sum_then_normalize":
        return with_advantages(groups, trainer.args.scale_rewards)
    return _normalized_then_summed(groups, trainer.reward_weights.tolist())


def _normalized_then_summed(groups: Sequence[Group], weights: Sequence[float]) -> list[Group]:
    """Normalise each reward within its group, and then their weighted sum over the batch. `scale_rewards` is unused."""
    scores = [each.score for each in trajectories_of(groups)]
    names = dict.fromkeys(name for score in scores for name in score.rewards)
    total = torch.zeros(len(scores), dtype=torch.float64)
    for name, weight in zip(names, chain(weights, repeat(1.0)), strict=False):  # an environment's own come last
        values = [score.rewards.get(name) for score in scores]
        rewards = total.new_tensor([math.nan if value is None else value for value in values])
        total += weight * objectives.group_advantages(rewards.view(len(groups), -1)).flatten()
    total[torch.tensor([score.reward is None for score in scores])] = math.nan
    advantages = objectives.group_advantages(total[None]).view(len(groups), -1).tolist()
    return [group.with_values("advantage", values) for group, values in zip(groups, advantages, strict=True)]
