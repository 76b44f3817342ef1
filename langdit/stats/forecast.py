"""How many seeds a width would take, if the variance stays what it is today. Like `until`, it never sees an effect."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

from scipy import special

from langdit.stats.intervals import ALPHA, Estimate

MOST_SEEDS = 10**12
_UNLUCKY_QUANTILE = 0.2
"""One estimate of a variance in five is at most this quantile of its distribution."""


@dataclass(frozen=True)
class SeedsNeeded:
    """The seeds at which an interval would have a width. Infinite where an error that all seeds share is too large."""

    likely: float
    pessimistic: float


def _smallest_count(today: Estimate, variance: float, shared_error: float, half_width: float) -> float:
    def is_enough(n: int) -> bool:
        quantile = special.stdtrit(max(n - 1, today.df), 1 - ALPHA / 2)
        return bool(quantile * math.sqrt(variance / n + shared_error**2) <= half_width)

    count = bisect_left(range(MOST_SEEDS), True, lo=today.n, key=is_enough)
    return count if count < MOST_SEEDS else math.inf


def seeds_needed(today: Estimate, half_width: float, shared_error: float = 0) -> SeedsNeeded:
    """The smallest n at which t(0.975, n − 1)·√(v/n) is the half-width or less. `today` needs two seeds or more.

    A variance v from ν degrees of freedom may well be ν/χ²(0.2, ν) times larger, which gives the pessimistic figure.
    `shared_error` is the part of today's standard error that is the same at every seed, so that none narrows it.
    """
    variance = max(today.std**2 - today.n * shared_error**2, 0)
    df = today.n - 1
    larger = variance * df / float(special.chdtri(df, 1 - _UNLUCKY_QUANTILE))
    return SeedsNeeded(*(_smallest_count(today, each, shared_error, half_width) for each in (variance, larger)))


def most_needed(needs: Iterable[SeedsNeeded]) -> SeedsNeeded:
    """The seeds that would do for all of several intervals."""
    listed = list(needs)
    return SeedsNeeded(max(each.likely for each in listed), max(each.pessimistic for each in listed))
