import numpy as np
import pytest
from scipy import stats

from treadle.experiments.ablation.findings import paired_effect


def test_the_interval_is_scipys_paired_one_at_bonferronis_level():
    baseline, variant = [2.0, 2.3, 1.8, 2.1], [2.1, 2.35, 1.95, 2.22]
    expected = stats.ttest_rel(variant, baseline).confidence_interval(1 - 0.05 / 3)
    assert paired_effect(baseline, variant, 3).interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize(("seeds", "others"), [(2, 1), (3, 4), (5, 2)])
def test_where_nothing_matters_at_most_5_percent_of_sweeps_claim_a_difference(seeds, others):
    random, sweeps, claims = np.random.default_rng(0), 1000, 0
    for _ in range(sweeps):
        # Each seed moves all variants alike, and each variant has noise of its own size.
        noise = random.normal(size=(others + 1, seeds)) * random.uniform(0.005, 0.03, (others + 1, 1))
        baseline, *variants = 3 + random.normal(0, 0.1, seeds) + noise
        claims += any(paired_effect(baseline, variant, others).sign for variant in variants)
    assert stats.binomtest(claims, sweeps, 0.05, "greater").pvalue > 0.01
    assert claims > 0.02 * sweeps, "a test that never claims anything would pass the line above"


def test_pairing_finds_an_effect_far_smaller_than_the_spread_of_seeds():
    assert paired_effect([2.0, 3.0, 4.0], [1.990, 2.989, 3.991], 1).sign == -1


def test_the_seeds_that_it_asks_for_settle_the_case_four_times_in_five():
    differences = np.array([-0.01, 0.01, 0.03])  # Mean 0.01, deviation 0.02.
    effect = paired_effect([1, 2, 3], differences + np.array([1, 2, 3]), 2)
    assert effect.sign == 0
    draws = np.random.default_rng(0).normal(0.01, 0.02, (4000, 3 + effect.more_seeds))
    assert 0.77 < np.mean(stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05 / 2) < 0.84


@pytest.mark.parametrize(
    ("baseline", "variant"),
    [
        ([], []),
        ([2.0], [9.0]),
        ([2.0, 2.1, 2.2], [2.0, 2.1, 2.2]),
        ([2.0, 2.1, 2.2], [2.000001, 2.100001, 2.200001]),
        ([2.0, 2.0, 2.0], [3.0, 3.0, 3.0]),
    ],
)
def test_without_a_measure_of_noise_or_a_difference_nothing_is_claimed(baseline, variant):
    effect = paired_effect(baseline, variant, 1)
    assert effect.sign == 0
    assert effect.note
