"""Advantages and policy objectives: small, pure and differentiable. The trainer calls these same functions."""

import math

import torch
from torch import Tensor

from fastgrpo.config.algorithms import Algorithm, Average, BySign, Clip, Ratio
from fastgrpo.config.schema import RewardScaling

__all__ = ["group_advantages", "objective"]

# These are TRL's.
_STD_FLOOR = 1e-4
_GAMMA_RATE_FLOOR = 1e-4
_LEAST_LOG_RATIO, _MOST_LOG_RATIO = math.log(1e-8), 20.0


def group_advantages(rewards: Tensor, scale: RewardScaling = "group") -> Tensor:
    """Return each reward's distance from its group's mean, on [groups, size].

    `scale` divides by the sample standard deviation of the group, of all rewards, or by nothing.
    A NaN stands for a missing reward: it is left out of its group and gets advantage 0.
    """
    if rewards.ndim != 2:
        raise ValueError(f"rewards should be [groups, size], but has shape {list(rewards.shape)}")
    if scale not in ("group", "batch", "none"):
        raise ValueError(f"scale should be 'group', 'batch' or 'none', not {scale!r}")
    centred = _centre(rewards)
    if scale == "none":
        return centred
    pool = rewards if scale == "group" else rewards.reshape(1, -1)
    degrees = ((~pool.isnan()).sum(1, keepdim=True) - 1).clamp(min=1).to(centred.dtype)
    deviation = torch.linalg.vector_norm(_centre(pool), dim=1, keepdim=True) / degrees.sqrt()
    return centred / (deviation + _STD_FLOOR)


def _centre(rewards: Tensor) -> Tensor:
    present = ~rewards.isnan()
    # Measuring from the maximum first makes equal rewards give exactly 0, which rounding in a mean would not.
    highest = rewards.detach().nan_to_num(float("-inf")).amax(1, keepdim=True)
    shifted = torch.where(present, rewards - highest, 0.0)
    mean = shifted.sum(1, keepdim=True) / present.sum(1, keepdim=True).clamp(min=1)
    return torch.where(present, shifted - mean, 0.0)


def objective(
    current: Tensor,
    old: Tensor,
    mask: Tensor,
    advantages: Tensor,
    epsilon: float = 0.2,
    *,
    epsilon_high: float | None = None,
    ratio: Ratio = "sequence",
    clip: Clip = "objective",
    average: Average = "sequence",
    beta: float = 0.0,
    reference: Tensor | None = None,
    max_tokens: int | None = None,
    sampled: Tensor | None = None,
) -> Tensor:
    """Return the clipped policy objective, to be maximised. By default it is GSPO's.

    `current`, `old` and `reference` are log-probs on [rows, tokens], `mask` marks the real tokens,
    and `advantages` is [rows]. No gradient flows into `old` or `reference`.

    ratio: one importance ratio per token, or each row's geometric mean.
    clip: "objective" is PPO's, between 1 - epsilon and 1 + epsilon_high; "weight" is CISPO's, which caps
        the ratio at epsilon_high and keeps every token's gradient. "sigmoid" is SAPO's soft gate on the ratio, and
        "gamma" is VESPO's weight for a whole row.
    average: over each row's tokens and then rows, over all tokens, or over rows x `max_tokens`.
    beta: the weight of the KL penalty against `reference`.
    sampled: the sampler's log-probs, where they may differ from `old`. Each token's term, less the KL penalty,
        is then weighted by exp(old - sampled), up to 3.
    """
    if current.ndim != 2 or not current.shape == old.shape == mask.shape or advantages.shape != mask.shape[:1]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (current, old, mask, advantages))
        raise ValueError(f"expected three tensors of [rows, tokens] and advantages of [rows], not {shapes}")
    if not 0 <= epsilon < float("inf"):
        raise ValueError(f"epsilon should be a number from 0 up, not {epsilon}")
    if beta and reference is None:
        raise ValueError("beta needs the reference log-probs")
    algorithm = Algorithm(ratio, clip, average, beta, epsilon, epsilon_high)
    mask = mask.bool()
    terms, _ = token_objectives(current, old, mask, advantages[:, None], algorithm, reference, sampled)
    return terms.sum(1) @ row_weights(mask.sum(1).to(terms.dtype), average, max_tokens or mask.shape[1])


def token_objectives(
    current: Tensor,
    old: Tensor,
    mask: Tensor,
    advantages: Tensor,
    algorithm: Algorithm,
    reference: Tensor | None = None,
    sampled: Tensor | None = None,
    kept: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each token's term of `objective`, and whether it was clipped, both on [rows, tokens].

    A token that is not `kept` has only its KL penalty.
    """
    weights = None if kept is None else kept.to(current.dtype)
    if algorithm.clip == "gamma":  # its weight includes the sampler's
        gamma = gamma_weights(current, old, mask, advantages, algorithm, sampled)
        terms, clipped = gamma * advantages * torch.where(mask, current, 0.0), torch.zeros_like(mask)
    else:
        terms, clipped = _surrogate(current, old, mask, advantages, algorithm)
        if sampled is not None:
            weights = sampler_weights(old, sampled, mask, algorithm) * (1 if weights is None else weights)
    if weights is not None:
        if algorithm.ratio == "sequence" and algorithm.clip in ("objective", "sigmoid"):
            weights = _row_means(weights * mask, mask)  # GSPO's tokens share one ratio, and so one weight
        terms = terms * weights
    if algorithm.beta and reference is not None:
        terms = terms - algorithm.beta * kl_penalty(current, old, reference, mask, algorithm)
    return terms, clipped


def sampler_weights(old: Tensor, sampled: Tensor, mask: Tensor, algorithm: Algorithm) -> Tensor:
    """Return importance weights: how much likelier the trainer finds each token than the sampler did, bounded."""
    correction = algorithm.correction
    log_ratio = torch.where(mask, old - sampled, 0.0).detach()
    if correction.level == "sequence":
        log_ratio = log_ratio.sum(1, keepdim=True)
    ratio = log_ratio.exp()
    weights = ratio.clamp(correction.low, correction.high)
    if correction.action == "mask":
        weights = ratio * (weights == ratio)
    return weights


@torch.no_grad()
def gamma_weights(
    current: Tensor, old: Tensor, mask: Tensor, advantages: Tensor, algorithm: Algorithm, sampled: Tensor | None
) -> Tensor:
    """Return VESPO's weights on [rows, 1]: w ** power * exp(rate * (1 - w)), where w is the whole row's ratio."""
    log_ratio = torch.where(mask, current - old, 0.0).clamp(-_MOST_LOG_RATIO, _MOST_LOG_RATIO).sum(1, keepdim=True)
    if sampled is not None:  # on the padding, its weights are 1
        corrections = sampler_weights(old, sampled, mask, algorithm).log().clamp(_LEAST_LOG_RATIO, _MOST_LOG_RATIO)
        log_ratio += corrections.sum(1, keepdim=True)
    log_ratio = log_ratio.clamp(_LEAST_LOG_RATIO, _MOST_LOG_RATIO)
    advantage = advantages.sum(1, keepdim=True).to(log_ratio.dtype)
    power = _by_sign(algorithm.gamma_power, advantage)
    rate = _by_sign(algorithm.gamma_rate, advantage).clamp(min=_GAMMA_RATE_FLOOR)
    return (power * log_ratio - rate * log_ratio.expm1()).exp().nan_to_num(0.0, posinf=0.0)


def has_drifted(current: Tensor, origin: Tensor, mask: Tensor, advantages: Tensor, limit: float) -> Tensor:
    """Mark the tokens with a negative advantage in rows whose mean log-prob is more than `limit` below `origin`."""
    drift = _row_means(torch.where(mask, origin - current, 0.0), mask)
    return (advantages < 0) & (drift > limit)


def _by_sign(values: BySign, advantages: Tensor) -> Tensor:
    return torch.full_like(advantages, values.positive).masked_fill(advantages < 0, values.negative)


def kl_penalty(current: Tensor, old: Tensor, reference: Tensor, mask: Tensor, algorithm: Algorithm) -> Tensor:
    kl = kl_estimate(current, reference, mask)
    if not algorithm.weights_kl_by_ratio:
        return kl
    log_ratio = (current - old.detach()) * mask
    if algorithm.ratio == "sequence":
        log_ratio = _row_means(log_ratio, mask)
    return kl * log_ratio.exp()


def _surrogate(
    current: Tensor, old: Tensor, mask: Tensor, advantages: Tensor, algorithm: Algorithm
) -> tuple[Tensor, Tensor]:
    epsilon, epsilon_high = algorithm.epsilon, algorithm.epsilon_high
    log_ratio = torch.where(mask, current - old.detach(), 0.0)
    if algorithm.ratio == "sequence":
        # GSPO-token: the row's ratio in value, and each token's own in gradient. The two gradients sum to the same
        # while a row has one advantage, and only this one keeps advantages apart when each token has its own.
        log_ratio = _row_means(log_ratio, mask).detach() + (log_ratio - log_ratio.detach())
    elif algorithm.ratio != "token":
        raise ValueError(f"ratio should be 'token' or 'sequence', not {algorithm.ratio!r}")
    ratio = log_ratio.exp()
    if algorithm.clip == "weight":
        if epsilon_high is None:
            raise ValueError("clip='weight' needs epsilon_high, the ratio's cap; 5 is usual")
        clipped = ratio > epsilon_high
        terms = ratio.clamp(max=epsilon_high).detach() * advantages * torch.where(mask, current, 0.0)
    elif algorithm.clip == "objective":
        low, high = 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)
        bounded = ratio.clamp(low, high)
        if algorithm.max_ratio is not None:
            ratio = ratio.clamp(max=algorithm.max_ratio)
        clipped = (advantages < 0) & (ratio < low) | (advantages > 0) & (ratio > high)
        terms = torch.where(bounded * advantages < ratio * advantages, bounded, ratio) * advantages
    elif algorithm.clip == "sigmoid":
        temperature = _by_sign(algorithm.sigmoid_temperature, advantages.to(ratio.dtype))
        clipped = torch.zeros_like(mask)
        terms = (temperature * (ratio - 1)).sigmoid() * 4 / temperature * advantages  # its slope at 1 is 1
    else:
        raise ValueError(f"clip should be 'objective', 'weight', 'sigmoid' or 'gamma', not {algorithm.clip!r}")
    return terms * mask, clipped & mask


def _row_means(values: Tensor, mask: Tensor) -> Tensor:
    """Return each row's mean on [rows, 1]. The values must be 0 outside the mask."""
    return values.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)


def kl_estimate(current: Tensor, reference: Tensor, mask: Tensor) -> Tensor:
    """Estimate KL(current || reference) at each token as GRPO does: unbiased and never negative."""
    gap = torch.where(mask, reference.detach() - current, 0.0)
    return gap.expm1() - gap


def row_weights(lengths: Tensor, average: Average, max_tokens: int) -> Tensor:
    """Return the weight of each row's summed terms. Set on a whole batch, they hold however it is split."""
    if average == "sequence":
        return 1 / (lengths.clamp(min=1) * len(lengths))
    if average == "token":
        return torch.ones_like(lengths) / lengths.sum().clamp(min=1)
    if average == "constant":
        return torch.ones_like(lengths) / (len(lengths) * max_tokens)
    raise ValueError(f"average should be 'sequence', 'token' or 'constant', not {average!r}")
