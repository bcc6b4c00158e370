import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from immo.evaluation.statistics import mcnemar_p, paired_interval, wilson_interval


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
