"""Intervals and tests over seeds. The unit is one training run."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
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
    """Of one seed's value, as the interval takes it."""
    df: float = math.nan


def _with_interval(n: int, mean: float, deviation: float, df: float) -> Estimate:
    """mean ± t(0.975, df)·deviation/√n, and the two-sided p-value against zero."""
    error = deviation / math.sqrt(n)
    half = float(special.stdtrit(df, 1 - ALPHA / 2)) * error
    p = 2 * float(special.stdtr(df, -abs(mean) / error)) if error else (0.0 if mean else math.nan)
    return Estimate(n, mean, mean - half, mean + half, p, deviation, df)


def estimate(values: Iterable[float]) -> Estimate:
    array = np.fromiter(values, float)
    n = len(array)
    if n < 2:
        return Estimate(n, *array.tolist())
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
    """
    pool = _pool(paired, weights)
    if not pool:
        return list(paired)
    norms = np.linalg.norm(weights, axis=1)
    freedom = np.array([paired[index].n - 1 for index in pool])
    spread = math.sqrt(np.average([(paired[index].deviation / norms[index]) ** 2 for index in pool], weights=freedom))
    directions = weights[pool] / norms[pool, None]
    df = float(freedom.sum() ** 2 / ((directions @ directions.T) ** 2 * np.minimum.outer(freedom, freedom)).sum())
    return [
        _with_interval(own.n, own.mean, max(own.deviation, spread * norm), df) if own.n > 1 else own
        for own, norm in zip(paired, norms, strict=True)
    ]


def p_negligible(result: Estimate, margin: float) -> float:
    """The larger of the two one-sided p-values against ±margin."""
    if result.n < 2:
        return math.nan
    room, error = margin - abs(result.mean), result.deviation / math.sqrt(result.n)
    return float(special.stdtr(result.df, -room / error)) if error else float(room <= 0)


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


class Judged(NamedTuple):
    finding: str
    """lower, higher, negligible or open."""
    p_holm: float
    p_negligible_holm: float


def judge(family: Sequence[Estimate], margin: float) -> list[Judged]:
    """Both tests get Holm's correction. An effect that is certain and too small to matter is negligible."""
    different, alike = holm([each.p for each in family]), holm([p_negligible(each, margin) for each in family])
    found = []
    for result, p, p_small in zip(family, different, alike, strict=True):
        finding = "negligible" if p_small < ALPHA else verdict(result.mean, p) if p < ALPHA else "open"
        found.append(Judged(finding, p, p_small))
    return found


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
