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
Finding = Literal["lower", "higher", "negligible", "open"]


class Estimate(NamedTuple):
    """A mean over seeds with its 95% t interval. With one seed there is no interval and no p-value."""

    n: int
    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    std: float = math.nan
    """The standard deviation over seeds, or the pooled one."""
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
    return Estimate(n, mean, mean - half, mean + half, p, std, df)


def estimate(values: Iterable[float]) -> Estimate:
    """The mean of one value for each seed, with its t interval."""
    array = np.fromiter(values, float)
    n = len(array)
    if n < 2:
        return Estimate(1, float(array[0])) if n else Estimate(0)
    return _with_interval(n, float(array.mean()), float(array.std(ddof=1)), n - 1)


def _pool(paired: Sequence[Estimate], weights: NDArray[np.float64]) -> list[int]:
    """The contrasts that have a spread, without those of a run with itself and those that repeat another."""
    found: dict[bytes, int] = {}
    for index, (result, row) in enumerate(zip(paired, weights, strict=True)):
        if result.n > 1 and row.any():
            found.setdefault((row / row[row != 0][0] + 0.0).tobytes(), index)  # Adding 0 turns −0 into 0.
    return list(found.values())


def pooled(paired: Sequence[Estimate], weights: NDArray[np.float64]) -> list[Estimate]:
    """A family's contrasts, each with the family's spread where that is larger than its own.

    `weights` has a row for each contrast and a column for each distinct run. With a_c = n_c − 1, and G = WWᵀ scaled to
    a unit diagonal: s² = Σ a_c·v_c/‖w_c‖² / Σ a_c, and df = (Σ a_c)² / Σ G_cd²·min(a_c, a_d).
    So a family of one, such as R7 against R1, keeps its paired interval.
    """
    pool = _pool(paired, weights)
    if not pool:
        return list(paired)
    norms = np.linalg.norm(weights, axis=1)
    freedom = np.array([paired[index].n - 1 for index in pool])
    spread = math.sqrt(np.average([(paired[index].std / norms[index]) ** 2 for index in pool], weights=freedom))
    directions = weights[pool] / norms[pool, None]
    df = float(freedom.sum() ** 2 / ((directions @ directions.T) ** 2 * np.minimum.outer(freedom, freedom)).sum())
    return [
        _with_interval(own.n, own.mean, max(own.std, spread * norm), df) if own.n > 1 else own
        for own, norm in zip(paired, norms, strict=True)
    ]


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
