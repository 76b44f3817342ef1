"""The compute multiplier: how many times a variant's training FLOPs its baseline needs to do as well.

b = the slope of the baseline's y on ln(training FLOPs), over this size and its neighbours, at each seed
d = the contrast, at each seed
multiplier = exp(mean d / mean b) × the baseline's FLOPs ÷ the variant's
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from langdit.registry.metrics import Metric
from langdit.stats.alignment import are_measured_alike
from langdit.stats.contrasts import ComparisonResult, Contrast
from langdit.stats.intervals import ALPHA
from langdit.stats.results import Measurement, Results
from langdit.stats.trends import across_sizes, slopes_on_log

FEWEST_SIZES = 3
_REACH = 2
"""How many times beyond the FLOPs that ran a multiplier may still be given."""
Reason = Literal[
    "no_baseline", "no_contrast", "few_seeds", "unlike_sizes", "equal_flops", "flat", "worsens", "above", "below"
]
"""Why there is no multiplier."""


class Ratio(NamedTuple):
    """A ratio with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Multiplier:
    """One comparison's multiplier at one size and under one metric, or else the reason that it has none."""

    result: ComparisonResult
    metric: Metric
    reason: Reason | None = None
    ratio: Ratio = Ratio(math.nan, math.nan, math.nan)  # noqa: RUF009
    seeds: int = 0
    reaches_past_sizes: bool = False
    """Whether an end of its interval lies where the multiplier itself would not be given."""


def fieller(numerators: ArrayLike, denominators: ArrayLike, shared_error: float = 0) -> Ratio | None:
    """The ratio of two paired means d and b with Fieller's interval, or None if the interval of b includes zero.

    The interval holds each r that a t-test of d − r·b against zero accepts, which is a quadratic in r:

        (b² − t²·v_bb)·r² − 2(d·b − t²·v_db)·r + (d² − t²·v_dd) ≤ 0,   v being the covariance of the means

    `shared_error` is a standard error of d that is the same in every pair, so that their spread misses it.
    """
    pairs = np.array([numerators, denominators], float)
    n = pairs.shape[1]
    d, b = pairs.mean(axis=1).tolist()
    (v_dd, v_db), (_, v_bb) = (np.cov(pairs) / n).tolist()
    t_squared = float(special.stdtrit(n - 1, 1 - ALPHA / 2)) ** 2
    quadratic = b**2 - t_squared * v_bb
    if quadratic <= 0:
        return None
    linear = d * b - t_squared * v_db
    constant = d**2 - t_squared * (v_dd + shared_error**2)
    root = math.sqrt(max(linear**2 - quadratic * constant, 0))
    return Ratio(d / b, (linear - root) / quadratic, (linear + root) / quadratic)


def _flops(measurement: Measurement) -> float:
    return measurement.mean["flops"]


def _nearest_three(path: Sequence[Measurement], baseline: Measurement) -> Sequence[Measurement]:
    """A size with its two neighbours, or at an end with the next two."""
    start = min(max(path.index(baseline) - 1, 0), len(path) - FEWEST_SIZES)
    return path[start : start + FEWEST_SIZES]


def _multiplier(result: ComparisonResult, contrast: Contrast, path: Sequence[Measurement]) -> Multiplier | Reason:
    """`path` is the baseline at each size that has results, in the order of FLOPs."""
    metric = contrast.metric
    variant = contrast.sides[result.comparison.variant]
    baseline = contrast.sides[result.comparison.baseline]
    if len(path) < FEWEST_SIZES:
        return "few_seeds"
    nearest = _nearest_three(path, baseline)
    if not are_measured_alike(nearest, metric):
        return "unlike_sizes"
    if math.isclose(_flops(nearest[0]), _flops(nearest[-1])):
        return "equal_flops"
    slopes = slopes_on_log([each.values[metric.name] for each in nearest], list(map(_flops, nearest)))
    pairs = pd.DataFrame({"d": contrast.by_seed, "b": slopes}).dropna()
    if len(pairs) < 2:
        return "few_seeds"
    shift = fieller(pairs["d"], pairs["b"], contrast.shared_error)
    if shift is None:
        return "flat"
    if (pairs["b"].mean() < 0) != (metric.better == "lower"):
        return "worsens"
    # In ln FLOPs from the baseline's own, so that nothing overflows.
    lowest = math.log(_flops(path[0]) / _REACH / _flops(baseline))
    highest = math.log(_flops(path[-1]) * _REACH / _flops(baseline))
    if not lowest <= shift.value <= highest:
        return "above" if shift.value > highest else "below"
    with np.errstate(over="ignore"):
        ratio = Ratio(*(np.exp(shift) * _flops(baseline) / _flops(variant)).tolist())
    return Multiplier(result, metric, None, ratio, len(pairs), shift.low < lowest or shift.high > highest)


def _of_one_comparison(results: Results, members: Sequence[ComparisonResult], metric: Metric) -> Iterator[Multiplier]:
    baselines = [
        results.measurement(each.comparison.baseline, each.steps[each.comparison.baseline])
        for each in members
        if each.comparison.baseline in each.steps
    ]
    path = sorted((each for each in baselines if each.seeds), key=_flops)
    for member in members:
        found: Multiplier | Reason = "no_contrast"
        if member.comparison.factors:
            found = "no_baseline"
        elif metric.name in member.headlines:
            found = _multiplier(member, member.headlines[metric.name], path)
        yield found if isinstance(found, Multiplier) else Multiplier(member, metric, found)


def compute_multipliers(results: Results, comparisons: Sequence[ComparisonResult]) -> list[Multiplier]:
    """The multipliers of each comparison that is made at three sizes or more, under each measure of quality."""
    found: list[Multiplier] = []
    for members in across_sizes(results, comparisons):
        measured = {name for member in members for name in member.headlines}
        for metric in results.metrics.values():
            is_wanted = metric == results.metric or (metric.name in measured and not metric.diversity_loss)
            if is_wanted and len(members) >= FEWEST_SIZES:
                found += _of_one_comparison(results, members, metric)
    return found
