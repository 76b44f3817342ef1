"""The means over seeds that only figures show."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import pandas as pd

from langdit.registry.metrics import ENTROPY, Metric
from langdit.stats.results import Measurement, Results
from langdit.sweep.comparison import Comparison

_SMOOTHED_SHARE = 0.05


@dataclass(frozen=True)
class Interaction:
    """Two factors of a crossing, with GenPPL's mean over the other factors and the seeds."""

    first: Comparison
    second: Comparison
    means: dict[tuple[bool, bool], float]
    """By whether each of the two is on."""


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
            means[first_on, second_on] = np.exp(values[cells].to_numpy().mean())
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


def compute_loss_curve(losses: dict[int, dict[int, float]]) -> pd.DataFrame:
    """From losses by seed and step: the `mean`, `lowest` and `highest` of their running means, and the `raw_mean`."""
    raw = pd.DataFrame(losses, dtype=float).sort_index()
    window = max(int(_SMOOTHED_SHARE * len(raw)), 1)
    smooth = raw.rolling(window, center=True, min_periods=1).mean().where(raw.notna())
    columns = {"mean": smooth.mean(axis=1), "lowest": smooth.min(axis=1), "highest": smooth.max(axis=1)}
    return pd.DataFrame(columns | {"raw_mean": raw.mean(axis=1)})
