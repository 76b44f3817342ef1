"""Intervals and tests over seeds. The unit is one training run."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from langdit.registry.metrics import Metric
from langdit.values import parse_amount

ALPHA = 0.05
_MOST_POOLED_DF = 5
"""Borrowing stops here, so that one variant that is noisier than the rest keeps most of its coverage."""
Finding = Literal["lower", "higher", "negligible", "open"]


class Estimate(NamedTuple):
    """A mean over seeds with its 95% t interval. With one seed there is no interval and no p-value."""

    n: int
    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    std: float = math.nan
    """The standard deviation that the interval rests on: that over seeds, or a larger one if it is pooled."""
    df: float = math.nan

    @property
    def half_width(self) -> float:
        """Half the interval's width, which is infinite with one seed."""
        return (self.high - self.low) / 2 if self.n > 1 else math.inf


def in_contrast_units(metric: Metric, amount: str) -> float:
    """A margin or a width such as '2%', in the units of the metric's contrasts."""
    return math.log1p(parse_amount(amount)) if metric.logarithmic else parse_amount(amount)


def _with_interval(n: int, mean: float, std: float, df: float) -> Estimate:
    """mean ± t(0.975, df)·deviation/√n, and the two-sided p-value against zero."""
    error = std / math.sqrt(n)
    half = float(special.stdtrit(df, 1 - ALPHA / 2)) * error
    p = 0.0 if mean else math.nan
    if error:
        p = 2 * float(special.stdtr(df, -abs(mean) / error))
    return Estimate(n, mean, mean - half, mean + half, p, std, float(df))


def estimate(values: Iterable[float]) -> Estimate:
    """The mean of one value for each seed, with its t interval."""
    array = np.fromiter(values, float)
    n = len(array)
    if n < 2:
        return Estimate(1, float(array[0])) if n else Estimate(0)
    return _with_interval(n, float(array.mean()), float(array.std(ddof=1)), n - 1)


def with_fixed_error(result: Estimate, error: float) -> Estimate:
    """Adds a standard error that is the same at every seed, so that their spread misses it."""
    if result.n < 2 or not error:
        return result
    return _with_interval(result.n, result.mean, math.sqrt(result.std**2 + result.n * error**2), result.df)


def _distinct(paired: Sequence[Estimate], weights: NDArray[np.float64]) -> list[int]:
    """The contrasts that have a spread, without those of a run with itself and those that repeat another."""
    found: dict[bytes, int] = {}
    for index in sorted(range(len(paired)), key=lambda index: -paired[index].n):
        row = weights[index]
        if paired[index].n > 1 and row.any():
            found.setdefault((row / row[row != 0][0] + 0.0).tobytes(), index)  # Adding 0 turns −0 into 0.
    return list(found.values())


def _independent_contrasts(weights: NDArray[np.float64]) -> float:
    """How many independent contrasts k overlapping ones are worth: k²/ΣG², with G = WWᵀ scaled to a unit diagonal."""
    products = weights @ weights.T
    return len(weights) ** 2 / float((products**2 / np.outer(products.diagonal(), products.diagonal())).sum())


def _typical_variance(paired: Sequence[Estimate], norms: NDArray[np.float64]) -> float:
    """The median of v/‖w‖². A variance over few seeds is mostly too low, so each is divided by median(χ²_ν)/ν."""
    df = np.array([each.df for each in paired])
    variances = np.array([each.std**2 for each in paired])
    return float(np.median(variances / norms / (special.chdtri(df, 0.5) / df)))


def pooled(
    paired: Sequence[Estimate], weights: NDArray[np.float64], sampling_errors: Sequence[float]
) -> list[Estimate]:
    """A family's contrasts, each with what it may borrow from the others. One bad run cannot widen them all.

    A contrast with the variance v on ν = n − 1 degrees of freedom gets:

        d₀ = min(ν·k²/ΣG², 5) − ν, if that is positive, and otherwise no pool
        pool = ‖w‖² · the family's typical variance
        variance = max(v, pool, sampling error²)
        df = ν + d₀·min(1, pool/v)

    Args:
        paired: The contrasts' paired estimates. Their numbers of seeds may differ.
        weights: A row for each contrast, and a column for each distinct run.
        sampling_errors: Each contrast's sampling error at one seed, or NaN.
    """
    members = _distinct(paired, weights)
    if not members:
        return list(paired)
    norms = (weights**2).sum(axis=1)
    independent = _independent_contrasts(weights[members])
    typical = _typical_variance([paired[index] for index in members], norms[members])

    def borrow(own: Estimate, norm: float, sampling_error: float) -> Estimate:
        if own.n < 2:
            return own
        variance = own.std**2
        spare_df = max(min(own.df * independent, _MOST_POOLED_DF) - own.df, 0)
        pool = norm * typical if spare_df else 0
        df = own.df + spare_df * (pool / variance if pool < variance else 1)
        floor = 0 if math.isnan(sampling_error) else sampling_error
        return _with_interval(own.n, own.mean, max(own.std, math.sqrt(pool), floor), df)

    return [borrow(*each) for each in zip(paired, norms.tolist(), sampling_errors, strict=True)]


def p_negligible(result: Estimate, margin: float) -> float:
    """The larger of the two one-sided p-values against ±margin."""
    if result.n < 2:
        return math.nan
    room = margin - abs(result.mean)
    error = result.std / math.sqrt(result.n)
    return float(special.stdtr(result.df, -room / error)) if error else float(room <= 0)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment. A contrast without a p-value is no test, and does not count."""
    tested = sorted((p, index) for index, p in enumerate(p_values) if not math.isnan(p))
    adjusted = [math.nan] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(tested):
        highest = max(highest, min((len(tested) - rank) * p, 1.0))
        adjusted[index] = highest
    return adjusted


class Judged(NamedTuple):
    """A contrast's finding, with the corrected p-values that it rests on."""

    finding: Finding
    p_holm: float
    p_negligible_holm: float
    open_by_correction: bool


def judge(family: Sequence[Estimate], margin: float) -> list[Judged]:
    """The findings of a family. Both tests get Holm's correction, and an effect too small to matter is negligible."""
    p_different = holm([each.p for each in family])
    p_alike = holm([p_negligible(each, margin) for each in family])
    found = []
    for result, p, p_small in zip(family, p_different, p_alike, strict=True):
        finding: Finding = "open"
        if p_small < ALPHA:
            finding = "negligible"
        elif p < ALPHA:
            finding = "lower" if result.mean < 0 else "higher"
        settled_alone = result.low > 0 or result.high < 0 or max(-result.low, result.high) < margin
        found.append(Judged(finding, p, p_small, finding == "open" and settled_alone))
    return found
