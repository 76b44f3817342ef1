"""How each contrast changes with size: its slope on ln(parameters of its baseline), fitted per seed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from langdit.registry.metrics import Metric
from langdit.stats.contrasts import ComparisonResult
from langdit.stats.intervals import ALPHA, Estimate, estimate, holm
from langdit.stats.results import Results
from langdit.sweep.variants.variant import SIZE


@dataclass(frozen=True, eq=False)
class SizeSeries:
    """One comparison at every size, from the smallest up."""

    members: list[ComparisonResult]
    parameters: list[int]
    """The parameters of each member's baseline."""
    other_grid_values: str


@dataclass(frozen=True)
class Trend:
    """The slope of a series under one metric, with the paired interval."""

    series: SizeSeries
    metric: Metric
    slope: Estimate
    per_doubling: Estimate
    p_holm: float
    finding: Literal["falls", "rises", "open"]


def across_sizes(results: Results, comparisons: Iterable[ComparisonResult]) -> list[list[ComparisonResult]]:
    """The comparisons in groups whose members differ only in their size."""
    groups: dict[tuple[object, ...], list[ComparisonResult]] = {}
    for each in (each for each in comparisons if each.size):
        comparison = each.comparison
        sides = [results.variants[name].settings for name in comparison.weights]
        if comparison.grid:
            grid: object = _other_grid_values(each)
        else:  # Its sides are best grid values, which are chosen within a formulation and an evaluation.
            grid = sides[0]["formulation.name"], *sides[0]["evaluation_ids"]
        names = tuple(side["base_variant"] for side in sides)
        groups.setdefault((comparison.family, comparison.factors, names, grid), []).append(each)
    return list(groups.values())


def _other_grid_values(result: ComparisonResult) -> str:
    return result.comparison.grid.removeprefix(f"{SIZE}={result.size}").removeprefix(",")


def size_series(results: Results, comparisons: Iterable[ComparisonResult]) -> list[SizeSeries]:
    """The plan's comparisons that are made at several sizes."""

    def parameters(member: ComparisonResult) -> int:
        # A factorial term's baseline is its first cell, with every factor off.
        baseline = member.comparison.baseline or next(iter(member.comparison.weights))
        return int(results.variants[baseline].settings["parameters"])

    found = []
    for members in across_sizes(results, (each for each in comparisons if each.comparison in results.comparisons)):
        members.sort(key=parameters)
        if parameters(members[0]) < parameters(members[-1]):
            found.append(SizeSeries(members, list(map(parameters, members)), _other_grid_values(members[0])))
    return found


def slopes_on_log(by_size: "Sequence[pd.Series[float]]", sizes: Sequence[float]) -> "pd.Series[float]":
    """The least-squares slope of some values on ln(size), at each seed that has every size."""
    x = np.log(sizes) - np.log(sizes).mean()
    slopes: pd.Series[float] = pd.concat(by_size, axis=1).dropna() @ (x / (x @ x))
    return slopes


def _slope(series: SizeSeries, metric: Metric) -> Estimate:
    if any(metric.name not in member.headlines for member in series.members):
        return Estimate(0)
    return estimate(slopes_on_log([each.headlines[metric.name].by_seed for each in series.members], series.parameters))


def fit_trends(every_series: Sequence[SizeSeries], metrics: Sequence[Metric]) -> list[Trend]:
    """A trend for each series and metric. Holm's correction is within a family and a metric."""
    slopes = {(series, metric): _slope(series, metric) for series in every_series for metric in metrics}
    groups: dict[tuple[str, Metric], list[tuple[SizeSeries, Metric]]] = {}
    for series, metric in slopes:
        groups.setdefault((series.members[0].comparison.family, metric), []).append((series, metric))
    corrected: dict[tuple[SizeSeries, Metric], float] = {}
    for keys in groups.values():
        corrected.update(zip(keys, holm([slopes[key].p for key in keys]), strict=True))
    trends = []
    for key, slope in slopes.items():
        if slope.n:
            per_doubling = Estimate(slope.n, *(value * math.log(2) for value in (slope.mean, slope.low, slope.high)))
            direction: Literal["falls", "rises"] = "falls" if slope.mean < 0 else "rises"
            finding = direction if corrected[key] < ALPHA else "open"
            trends.append(Trend(*key, slope, per_doubling, corrected[key], finding))
    return trends
