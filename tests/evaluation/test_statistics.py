from functools import cache
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fastgrpo.evaluation.statistics import paired_interval, pass_at_k, t_quantile, welch_interval, wilson_interval


@pytest.mark.parametrize(("runs", "expected"), [(2, 12.706), (3, 4.303), (8, 2.365), (10_000, 1.960)])
def test_the_t_quantile_is_the_textbooks(runs, expected):
    assert t_quantile(runs - 1) == pytest.approx(expected, abs=5e-4)


@given(*[st.lists(st.integers(0, 100), min_size=2, max_size=8, unique=True)] * 2)
def test_welchs_interval_equals_scipys(a, b):
    expected = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert welch_interval(a, b) == pytest.approx(tuple(expected), abs=1e-6)


@given(st.integers(1, 5000), st.floats(0, 1))
def test_wilson_equals_scipys(problems, share):
    right = round(share * problems)
    expected = stats.binomtest(right, problems).proportion_ci(method="wilson")
    low, high = wilson_interval(right / problems, problems)
    assert (low, high) == pytest.approx(tuple(expected), abs=1e-9)
    assert 0 <= low <= right / problems <= high <= 1


@pytest.mark.parametrize("problems", [20, 50, 200])
def test_wilson_covers_95_percent_on_average(problems):
    counts = np.arange(problems + 1)
    low, high = np.array([wilson_interval(count / problems, problems) for count in counts]).T
    rates = np.linspace(0.02, 0.98, 97)[:, None]
    coverage = (stats.binom.pmf(counts, problems, rates) * ((low <= rates) & (rates <= high))).sum(1)
    assert 0.945 < coverage.mean() < 0.96
    assert coverage.min() > 0.91


def test_wilson_still_covers_when_a_problems_samples_are_alike():
    random = np.random.default_rng(0)
    rates = (random.binomial(8, random.beta(0.3, 0.7, (2000, 50))) / 8).mean(1)
    assert np.mean([low <= 0.3 <= high for low, high in (wilson_interval(r, 50) for r in rates)]) > 0.95


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_share_of_subsets_with_a_right_answer(verdicts, data):
    k = data.draw(st.integers(1, len(verdicts)))
    expected = np.mean([any(subset) for subset in combinations(verdicts, k)])
    assert pass_at_k(len(verdicts), sum(verdicts), k) == pytest.approx(expected)


@pytest.mark.parametrize(("samples", "k", "rate"), [(8, 4, 0.1), (64, 16, 0.03), (2000, 1000, 0.001)])
def test_pass_at_k_is_unbiased(samples, k, rate):
    counts = range(min(samples, 60) + 1)
    mean = sum(stats.binom.pmf(right, samples, rate) * pass_at_k(samples, right, k) for right in counts)
    assert mean == pytest.approx(1 - (1 - rate) ** k)


def test_the_paired_interval_agrees_with_scipys_bootstrap():
    differences = np.random.default_rng(0).choice([1, -1, 0], 200, p=[0.4, 0.1, 0.5])
    expected = stats.bootstrap((differences,), np.mean, method="percentile", rng=0).confidence_interval
    assert paired_interval(differences) == pytest.approx(tuple(expected), abs=0.011)


@pytest.mark.parametrize("problems", [20, 50, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("better", "worse"), [(0.005, 0), (0.05, 0), (0.1, 0.1), (0.4, 0.03), (0.97, 0)])
def test_the_paired_interval_covers_the_true_gain(problems, better, worse):
    @cache
    def covers(*counts):
        low, high = paired_interval(np.repeat([1, -1, 0], counts))
        return low <= better - worse <= high

    trials = np.random.default_rng(0).multinomial(problems, [better, worse, 1 - better - worse], 1000)
    assert np.mean([covers(*counts) for counts in trials]) > 0.935


def test_the_paired_interval_covers_with_several_samples_per_problem():
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        rates = random.beta(1, 3, 50)  # their mean is a quarter, and training halves the errors
        low, high = paired_interval((random.binomial(4, (1 + rates) / 2) - random.binomial(4, rates)) / 4)
        covered.append(low <= 0.375 <= high)
    assert np.mean(covered) > 0.935


@given(st.lists(st.sampled_from([-1, -0.25, 0, 0.5, 1]), min_size=1, max_size=40))
def test_the_paired_interval_holds_its_estimate_and_is_never_a_point(differences):
    low, high = paired_interval(differences)
    assert -1 <= low <= np.mean(differences) <= high <= 1
    assert low < high
