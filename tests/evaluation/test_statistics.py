import random
from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from immo.evaluation.statistics import mcnemar_p, paired_test, pass_at_k, wilson_interval
from immo.evaluation.wording import difference, within_noise


def paired_interval(differences):
    return paired_test(differences)["ci95"]


@given(st.integers(0, 5000), st.integers(0, 5000))
def test_interval_and_test_agree_with_scipy(right, wrong):
    if right + wrong:
        reference = binomtest(right, right + wrong)
        assert wilson_interval(right, right + wrong) == pytest.approx(
            reference.proportion_ci(method="wilson")
        )
        assert mcnemar_p(right, wrong) == pytest.approx(reference.pvalue, rel=1e-6)


def test_cases_worked_on_paper():
    assert mcnemar_p(0, 0) == mcnemar_p(3, 3) == 1
    assert mcnemar_p(6, 0) == 2 / 64
    assert mcnemar_p(1, 7) == 2 * (1 + 8) / 256
    # 9 up and 3 down of 100 once padded: 0.06 +- 1.96 * sqrt((0.12 - 0.06**2) / 100)
    assert paired_interval([1] * 8 + [-1] * 2 + [0] * 88) == pytest.approx((-0.00687, 0.12687), abs=1e-5)


def test_no_flip_in_a_small_sample_is_not_certainty():
    low, high = paired_interval([0] * 20)
    assert low < -0.1 < 0.1 < high


def test_the_paired_interval_covers_the_truth_95_times_in_100():
    rng = random.Random(0)
    samples = (rng.choices([1, -1, 0], [0.15, 0.05, 0.8], k=100) for _ in range(2000))
    covered = sum(low <= 0.1 <= high for low, high in map(paired_interval, samples))
    assert 0.935 < covered / 2000 < 0.975


@pytest.mark.parametrize("unchanged", [0, 3, 500])
def test_the_interval_holds_zero_exactly_when_the_test_finds_nothing(unchanged):
    for gained in range(60):
        for lost in range(60):
            test = paired_test([1.0] * gained + [-1.0] * lost + [0.0] * unchanged)
            assert within_noise(test) == (test["p_value"] >= 0.05), (gained, lost)


@given(st.lists(st.sampled_from([0.1, 0.1, 0.1, 0.3, 0, -1]), min_size=20, max_size=200))
def test_so_it_does_with_partial_credit(differences):
    test = paired_test(differences)
    assert within_noise(test) == (test["p_value"] >= 0.05)


def test_many_small_gains_that_a_few_losses_cancel_are_no_difference():
    test = paired_test([0.1] * 30 + [-1] * 3)
    assert (test["test"], test["p_value"]) == ("paired z-test", pytest.approx(1))


def test_a_difference_names_its_test():
    # The normal interval alone would be 0.2 to 19.4.
    assert difference(0.1, paired_test([1] * 17 + [-1] * 7 + [0] * 76)) == (
        "+10.0 points (95% interval 0.0 to 19.4, p = 0.064 by McNemar's exact test): within noise"
    )


@pytest.mark.parametrize("right", range(7))
def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_right_sample(right):
    samples = [True] * right + [False] * (6 - right)
    for k in range(1, 7):
        assert pass_at_k(6, right, k) == pytest.approx(fmean(map(any, combinations(samples, k))))
