"""The means over seeds that only figures show."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import pandas as pd

from langdit.registry.metrics import ENTROPY, Metric
from langdit.registry.probes import VALIDATION_SERIES
from langdit.stats.probes import ProbeCurves, Series, share_rows
from langdit.stats.results import Measurement, Results, VariantInfo
from langdit.sweep.comparison import Comparison


@dataclass(frozen=True)
class Validation:
    """The validation curves of variants that have the same levels and held-out rows."""

    series: Series
    losses: dict[str, pd.DataFrame]
    """By variant, the mean cross-entropy over the levels, with a row for each seed and a column for each step."""


@dataclass(frozen=True)
class Interaction:
    """Two factors of a crossing, with a metric's mean over the other factors and the seeds."""

    first: Comparison
    second: Comparison
    means: dict[tuple[bool, bool], float]
    """By whether each of the two is on. They are logarithms, if the metric has a log scale."""


def compute_interactions(results: Results, comparisons: Sequence[Comparison], metric: Metric) -> list[Interaction]:
    """One for each two main effects among the comparisons, or none while a cell has no results."""
    main_effects = [each for each in comparisons if each.family == "factorial" and len(each.factors) == 1]
    found = []
    for first, second in combinations(main_effects, 2):
        if first.grid != second.grid:
            continue
        values = pd.DataFrame({name: results.measurement(name).values[metric.name] for name in first.weights}).dropna()
        if values.empty:
            return []
        means = {}
        for first_on, second_on in product((False, True), repeat=2):
            cells = [name for name, weight in first.weights.items() if (weight > 0) == first_on]
            cells = [name for name in cells if (second.weights[name] > 0) == second_on]
            means[first_on, second_on] = values[cells].to_numpy().mean()
        found.append(Interaction(first, second, means))
    return found


def compute_frontier(headline: Measurement, measurements: Sequence[Measurement], metric: Metric) -> pd.DataFrame:
    """A variant's mean `entropy` and `gen_ppl` for each `nfe` and `temperature` of its headline's sampler."""
    # A point that lacks one of the headline's seeds is left out, so that a line compares like with like.
    rows = pd.concat(
        each.rows[each.rows["seed"].isin(headline.seeds)]
        for each in measurements
        if each.settings["sampler"] == headline.settings["sampler"] and each.seeds >= headline.seeds
    )
    rows = rows.assign(gen_ppl=rows[metric.name].map(np.log))
    points = rows.groupby(["nfe", "temperature"])[[ENTROPY.name, "gen_ppl"]].mean()
    return points.assign(gen_ppl=np.exp(points["gen_ppl"])).reset_index()


def spread(values: pd.DataFrame) -> pd.DataFrame:
    """The `mean`, `lowest` and `highest` of each column, from a row for each seed."""
    return pd.DataFrame({"mean": values.mean(), "lowest": values.min(), "highest": values.max()}).dropna()


def compute_validation(variants: Iterable[VariantInfo], curves: ProbeCurves) -> list[Validation]:
    """The validation curves, in groups that may stand on one scale."""
    groups: list[tuple[tuple[object, ...], VariantInfo, Validation]] = []
    for variant in variants:
        by_levels: dict[tuple[Series, tuple[object, ...]], dict[int, pd.Series[float]]] = {}
        for step, own in sorted(curves[variant.name].items()):
            for series, curve in own.items():
                if series.is_default(VALIDATION_SERIES):
                    by_levels.setdefault((series, tuple(curve)), {})[step] = curve.mean(axis=1, skipna=False)
        for key, by_step in by_levels.items():
            group = next((each for same, first, each in groups if same == key and share_rows([first, variant])), None)
            if group is None:
                group = Validation(key[0], {})
                groups.append((key, variant, group))
            group.losses[variant.name] = pd.DataFrame(by_step)
    return [group for *_, group in groups]
