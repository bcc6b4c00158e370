"""Intervals and the paired test, for scores from 0 to 1."""

import math
from collections.abc import Sequence
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(right: float, n: int) -> tuple[float, float]:
    """The 95% score interval. It holds up near 0 and 1, and errs wide where there is partial credit."""
    centre = (right + _Z**2 / 2) / (n + _Z**2)
    half = _Z * math.sqrt(right * (n - right) / n + _Z**2 / 4) / (n + _Z**2)
    return (centre - half if right else 0.0, centre + half if right < n else 1.0)


def mcnemar_p(gained: int, lost: int) -> float:
    """Exact and two-sided: how often fair coins would split the flipped problems at least this unevenly."""
    flips = gained + lost
    ways, tail = 1, 0
    for heads in range(min(gained, lost) + 1):
        tail += ways
        ways = ways * (flips - heads) // (heads + 1)
    return min(1.0, 2 * tail / (1 << flips))


def paired_interval(differences: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of their mean. One made-up flip each way keeps it honest when few problems flip."""
    padded = [*differences, 1.0, -1.0]
    mean = math.fsum(padded) / len(padded)
    half = _Z * math.sqrt(math.fsum((value - mean) ** 2 for value in padded)) / len(padded)
    return max(-1.0, mean - half), min(1.0, mean + half)
