"""Estimates and 95% intervals. The problem is always the unit: samples of one problem are not independent."""

from collections.abc import Sequence
from math import comb, sqrt
from statistics import NormalDist

import numpy as np

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 10_000


def wilson_interval(rate: float, problems: int) -> Interval:
    """With several samples per problem, `rate` varies less than this assumes, so the interval errs wide."""
    pull = _Z**2 / problems
    centre = (rate + pull / 2) / (1 + pull)
    reach = sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return min(rate, max(0.0, centre - reach)), max(rate, min(1.0, centre + reach))


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one. Unbiased."""
    return 1 - comb(samples - correct, k) / comb(samples, k)


def paired_interval(differences: Sequence[float], bound: float = 1.0) -> Interval:
    """A bootstrap interval for the mean of per-problem differences, which lie between -bound and bound.

    A plain bootstrap is too sure of itself when few problems change: with none, it gives [0, 0]. So the pool
    also holds a problem that got better and a problem that got worse.
    """
    values, counts = np.unique(differences, return_counts=True)
    values, weights = np.append(values, [-bound, bound]), np.append(counts, [1, 1])
    draws = np.random.default_rng(0).multinomial(len(differences), weights / weights.sum(), _RESAMPLES)
    low, high = np.quantile(draws @ values / len(differences), [0.025, 0.975])
    return float(low), float(high)
