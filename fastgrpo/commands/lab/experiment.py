"""A policy of two independent binary choices, rewarded with their mean. Each choice stands for a token."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import product
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastgrpo import objectives
from fastgrpo.commands.lab.settings import LabSettings
from fastgrpo.config.algorithms import Algorithm
from fastgrpo.core import RunError

_CHOICES = 2


@dataclass(frozen=True)
class Round:
    round: int
    sampled_reward: float  # of the round's samples, which are drawn before its updates
    exact_reward: float  # the expected reward after the round's updates
    exact_kl: float  # from the starting policy, after the round's updates
    zero_variance_groups: float
    clip_fraction: float  # the mean over the round's updates
    first_ratio_error: float  # the largest distance of a ratio from 1 at the first, on-policy update
    old_logprob_drift: float  # how far the old log-probs are, after the updates, from those that sampled


@dataclass(frozen=True)
class Run:
    algorithm: str
    beta: float
    seed: int
    rounds: list[Round]


def run_all(settings: LabSettings) -> list[Run]:
    runs = []
    for (name, algorithm), beta, seed in product(settings.algorithms().items(), settings.betas, settings.seeds):
        runs.append(Run(name, beta, seed, list(_train(settings, algorithm, beta, seed))))
    return runs


def exact_kl(logits: Tensor) -> Tensor:
    """Return KL(policy || start), where the start makes each choice by a fair coin."""
    logprobs = logsigmoid(torch.stack([logits, -logits]))
    return (logprobs.exp() * (logprobs + math.log(2))).sum()


def _train(settings: LabSettings, algorithm: Algorithm, beta: float, seed: int) -> Iterator[Round]:
    """Sample a batch and update the policy on it, round after round."""
    logits = torch.zeros(_CHOICES, dtype=torch.float64, requires_grad=True)
    generator = torch.Generator().manual_seed(seed)
    shape = (settings.groups * settings.group_size, _CHOICES)
    parts = {part: getattr(algorithm, part) for part in ("epsilon", "epsilon_high", "ratio", "clip", "average")}
    for number in range(1, settings.rounds + 1):
        chance = logits.detach().sigmoid()
        choices = torch.rand(shape, generator=generator, dtype=torch.float64) < chance
        rewards = choices.double().mean(1).reshape(settings.groups, settings.group_size)
        advantages = objectives.group_advantages(rewards, algorithm.scale_rewards).flatten()
        mask = torch.ones_like(choices)
        old = _logprobs(logits.detach(), choices)
        ratio_errors, clip_fractions = [], []
        for _ in range(settings.updates):
            current = _logprobs(logits, choices)
            objective = objectives.objective(current, old, mask, advantages, **parts)
            (gradient,) = torch.autograd.grad(objective - beta * exact_kl(logits), logits)
            with torch.no_grad():
                clipped = objectives.token_objectives(current, old, mask, advantages[:, None], algorithm)[1]
                clip_fractions.append(clipped.double().mean().item())
                ratio_errors.append((current - old).expm1().abs().max().item())
                logits += settings.learning_rate * gradient
        drift = old - torch.where(choices, chance, 1 - chance).log()
        result = Round(
            round=number,
            sampled_reward=rewards.mean().item(),
            exact_reward=logits.sigmoid().mean().item(),
            exact_kl=exact_kl(logits).item(),
            zero_variance_groups=(rewards.amax(1) == rewards.amin(1)).double().mean().item(),
            clip_fraction=fmean(clip_fractions),
            first_ratio_error=ratio_errors[0],
            old_logprob_drift=round(drift.abs().max().item(), 9),  # the two ways to a log-prob round differently
        )
        if not all(map(math.isfinite, astuple(result))):
            raise RunError(f"The policy diverged in round {number}. Lower --learning-rate or --betas.")
        yield result


def _logprobs(logits: Tensor, choices: Tensor) -> Tensor:
    return logsigmoid(torch.where(choices, logits, -logits))
