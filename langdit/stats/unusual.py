"""Unusual runs, which lie far from their variant's other seeds. They are named, and never dropped."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from langdit.stats.probes import Series

Floats = NDArray[np.float64]
TYPICAL_GAPS = 6
_FEWEST_SEEDS = 3
_APART_ALPHA = 0.05
_SMALLEST_SHARE = 0.01
"""Of a curve's largest value. Where a curve is all but zero, a difference can be certain and mean nothing."""


def typical_gap(variants: Iterable[tuple[str, Mapping[int, float]]]) -> float:
    """The median of |y_s − y_s′| over every variant's pairs of seeds, or 0 if there is no pair.

    Each variant comes as a name for its runs, and its values by seed. Aliases share the name, and so count once.
    """
    gaps = {
        (runs, first, second, abs(values[first] - values[second]))
        for runs, values in variants
        for first, second in combinations(sorted(values), 2)
    }
    return float(np.median([gap for *_, gap in gaps])) if gaps else 0.0


def unusual_seeds(values: Mapping[int, float], gap: float, margin: float) -> Sequence[int]:
    """The seeds that lie more than six typical gaps from their variant's median.

    The gap is zero where most runs tie, as with no repeated 4-gram. Then the margin says what is far.
    """
    if len(values) < _FEWEST_SEEDS:
        return []
    middle = np.median(list(values.values()))
    return [seed for seed, value in values.items() if abs(value - middle) > (TYPICAL_GAPS * gap or margin)]


class Apart(NamedTuple):
    """The x at which a series sets a run furthest from its variant's others."""

    series: Series
    x: float
    value: float
    others: list[float]


class Peers(NamedTuple):
    """A run's curve of one series, and those of the runs that are not unusual. Each has a column for each of `x`."""

    x: Floats
    run: Floats
    others: Floats
    """The rest of its variant, with a row for each seed."""
    variants: Sequence[Floats]
    """The same of each other variant that can be compared with it."""


def _variance(variants: Sequence[Floats]) -> tuple[Floats, Floats]:
    """The variance over seeds at each x, pooled over variants, and its degrees of freedom. Without any, it is NaN."""
    known = [np.ma.masked_invalid(each) for each in variants]
    df = np.sum([np.maximum(each.count(axis=0) - 1, 0) for each in known], axis=0)
    squares = np.sum([((each - each.mean(axis=0)) ** 2).filled(0).sum(axis=0) for each in known], axis=0)
    return np.ma.divide(squares, df).filled(np.nan), df


def _noise_ratio(peers: Peers) -> float:
    """How many times the other variants' variance the run's own variant has, as a mean over x."""
    ratios = np.ma.divide(_variance([peers.others])[0], _variance(peers.variants or [peers.others])[0])
    return float(ratios.mean()) if ratios.count() else 1


def _test(peers: Peers, noise_ratio: float) -> tuple[Floats, Floats]:
    """At each x, the run's distance from the others' mean, and its p-value. That is NaN if it cannot be tested."""
    others = np.ma.masked_invalid(peers.others)
    own, own_df = _variance([peers.others])
    pool, pool_df = _variance(peers.variants or [peers.others])
    variance = np.maximum(own, np.nan_to_num(noise_ratio * pool))
    distance = np.abs(peers.run - others.mean(axis=0).filled(np.nan))
    with np.errstate(divide="ignore", invalid="ignore"):
        t = distance / np.sqrt(variance * (1 + 1 / others.count(axis=0)))
    return distance, 2 * special.stdtr(np.maximum(own_df, pool_df), -t)


def set_apart(curves: Mapping[Series, Peers]) -> list[Apart] | None:
    """The series that set a run apart, the clearest first. None if there is nothing to test.

    The run must lie outside the t prediction interval of its variant's others, with Bonferroni's correction for every
    x of every series. The variance is the other variants'. It is raised where the run's own variant is noisier: at
    that x, in that series, or in most series.
    """
    ratios = {series: _noise_ratio(peers) for series, peers in curves.items()}
    least = max(float(np.median([*ratios.values(), 1])), 1)
    tested = {series: _test(peers, max(ratios[series], least)) for series, peers in curves.items()}
    count = sum(np.isfinite(p).sum() for _, p in tested.values())
    if not count:
        return None
    found = []
    for series, (distance, p) in tested.items():
        peers = curves[series]
        others = np.ma.masked_invalid(peers.others)
        is_apart = p < _APART_ALPHA / count
        if is_apart.any() and distance[is_apart].max() > _SMALLEST_SHARE * np.abs(others).max():
            at = np.where(is_apart, distance, 0).argmax()
            apart = Apart(series, peers.x[at], peers.run[at], sorted(others[:, at].compressed()))
            found.append((p[is_apart].min(), apart))
    return [apart for _, apart in sorted(found, key=lambda pair: pair[0])]
