"""Intervals and tests over seeds. The unit is one training run."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000


class Estimate(NamedTuple):
    """A mean over seeds with its 95% t interval. With one seed there is no interval and no p-value."""

    n: int
    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    deviation: float = math.nan


def estimate(values: Iterable[float]) -> Estimate:
    """mean ± t(0.975, n − 1)·sd/√n, and the two-sided p-value against zero."""
    array = np.fromiter(values, float)
    n = len(array)
    if n < 2:
        return Estimate(n, *array.tolist())
    mean, deviation = float(array.mean()), float(array.std(ddof=1))
    error = deviation / math.sqrt(n)
    half = float(special.stdtrit(n - 1, 1 - ALPHA / 2)) * error
    p = 2 * float(special.stdtr(n - 1, -abs(mean) / error)) if error else (0.0 if mean else math.nan)
    return Estimate(n, mean, mean - half, mean + half, p, deviation)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment. A contrast without a p-value is no test, and does not count."""
    tested = sorted((p, index) for index, p in enumerate(p_values) if not math.isnan(p))
    adjusted, highest = [math.nan] * len(p_values), 0.0
    for rank, (p, index) in enumerate(tested):
        adjusted[index] = highest = max(highest, min((len(tested) - rank) * p, 1.0))
    return adjusted


def verdict(mean: float, p_holm: float) -> str:
    if not p_holm < ALPHA:
        return "not resolved"
    return "lower" if mean < 0 else "higher"


def seeds_to_resolve(observed: Estimate, family_size: int) -> float:
    """The seeds that give 80% power for an effect and a spread as observed, at the family's strictest level.

    NaN where there is no spread to go by, and infinite past MOST_SEEDS.
    """
    if not observed.deviation > 0:
        return math.nan
    n = np.arange(observed.n + 1, MOST_SEEDS + 1, dtype=float)
    critical = special.stdtrit(n - 1, 1 - ALPHA / family_size / 2)
    missed = special.nctdtr(n - 1, abs(observed.mean) / observed.deviation * np.sqrt(n), critical)
    # Far in the tail the distribution function underflows to NaN, and there the power is 1.
    enough = n[np.nan_to_num(missed) <= 1 - POWER]
    return float(enough[0]) if len(enough) else math.inf
