"""95% intervals and pass@k, on plain numbers."""

from collections.abc import Sequence
from math import comb, sqrt
from statistics import NormalDist, fmean, variance

import numpy as np

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 10_000


def t_quantile(degrees: float) -> float:
    """Return how many standard errors a two-sided 95% interval reaches, by Student's t."""
    from scipy.special import stdtrit  # here, because few commands need it and the import is slow

    return float(stdtrit(degrees, 0.975))


def wilson_interval(rate: float, problems: int) -> Interval:
    """Return the Wilson score interval. It errs wide with several samples per problem, where `rate` varies less."""
    pull = _Z**2 / problems
    centre = (rate + pull / 2) / (1 + pull)
    reach = sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return min(rate, max(0.0, centre - reach)), max(rate, min(1.0, centre + reach))


def paired_interval(differences: Sequence[float], bound: float = 1.0) -> Interval:
    """Return a bootstrap interval for the mean of per-problem differences, which lie between -bound and bound.

    A plain bootstrap is too sure of itself when few problems change: with none, it gives [0, 0]. So the pool
    also holds a problem that got better and a problem that got worse.
    """
    values, counts = np.unique(differences, return_counts=True)
    values = np.append(values, [-bound, bound])
    counts = np.append(counts, [1, 1])
    draws = np.random.default_rng(0).multinomial(len(differences), counts / counts.sum(), _RESAMPLES)
    low, high = np.quantile(draws @ values / len(differences), [0.025, 0.975])
    return float(low), float(high)


def welch_interval(a: Sequence[float], b: Sequence[float]) -> Interval:
    """Return Welch's interval for the mean of `a` minus the mean of `b`. Each needs at least two values."""
    variance_a = variance(a) / len(a)
    variance_b = variance(b) / len(b)
    spread = variance_a**2 / (len(a) - 1) + variance_b**2 / (len(b) - 1)
    degrees = (variance_a + variance_b) ** 2 / spread if spread else 1
    reach = t_quantile(degrees) * sqrt(variance_a + variance_b)
    difference = fmean(a) - fmean(b)
    return difference - reach, difference + reach


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Return the unbiased chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - comb(samples - correct, k) / comb(samples, k)
