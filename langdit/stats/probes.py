"""The curves of probes, and their contrasts. A band is pointwise and uncorrected, so it is never a finding."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from langdit.registry.metrics import LIKELIHOOD
from langdit.registry.probes import DEFAULT_PROBE
from langdit.stats.alignment import why_incomparable
from langdit.stats.contrasts import ComparisonResult
from langdit.stats.intervals import Estimate, estimate
from langdit.stats.results import VariantInfo

CONTEXT_GAIN = "context_gain"


class Series(NamedTuple):
    """One series of a probe. Curves measure the same thing only if all of this is equal."""

    probe: str
    series: str
    axis: str
    family: str
    """That of the formulation. A masked model's noise levels are not a Gaussian one's, even at an equal γ."""
    probe_id: str
    """The fingerprint of the probe's options, seed and plugin."""

    def is_default(self, series: str) -> bool:
        """Whether it is this series of `loss_by_noise`."""
        return self.probe == DEFAULT_PROBE and self.series == series


Curves = dict[Series, pd.DataFrame]
"""A variant's curves at one step. Each has a row for each seed and a column for each x, and NaN where not finite."""
ProbeCurves = Mapping[str, Mapping[int, Curves]]
"""By variant and step. Every variant is there, with or without steps."""


def probe_curves(variants: Iterable[str], rows: pd.DataFrame | None) -> ProbeCurves:
    """The curves in a `probes` table."""
    values: dict[tuple[str, int, Series], dict[int, dict[float, float]]] = defaultdict(lambda: defaultdict(dict))
    table: Iterable[Any] = () if rows is None else rows.itertuples()
    for row in table:
        series = Series(*(getattr(row, column) for column in Series._fields))
        values[row.variant, row.step, series][row.seed][row.x] = row.value
    found: dict[str, dict[int, Curves]] = {name: {} for name in variants}
    for (variant, step, series), by_seed in values.items():
        curve = pd.DataFrame(by_seed, dtype=float).sort_index().T
        found[variant].setdefault(step, {})[series] = curve.where(np.isfinite(curve))
    return found


def share_rows(variants: Iterable[VariantInfo]) -> bool:
    """Whether probes read the same tokens for these variants. The rule is the NELBO's."""
    return not why_incomparable(list(variants), LIKELIHOOD)


@dataclass(frozen=True)
class CurveContrast:
    """A comparison of one series, with paired t intervals over seeds."""

    points: dict[float, Estimate]
    """At each x that all sides have."""
    mean: Estimate
    """Of each seed's mean over x. It has no seeds unless all sides have the same xs."""


def contrast_curves(
    result: ComparisonResult, variants: Mapping[str, VariantInfo], curves: ProbeCurves
) -> dict[Series, CurveContrast]:
    """A comparison's contrast of each series that all its sides have, at the steps at which it reads them."""
    sides = {name: curves[name].get(step, {}) for name, step in result.steps.items()}
    if not sides or not all(sides.values()) or not share_rows(variants[name] for name in sides):
        return {}
    found = {}
    for series in next(iter(sides.values())):
        if all(series in side for side in sides.values()):
            # Adding aligns seeds and xs, and leaves NaN wherever a side lacks one.
            first, *others = (weight * sides[name][series] for name, weight in result.comparison.weights.items())
            differences = sum(others, first)
            shared = differences.dropna(axis=1, how="all")
            points = {float(x): estimate(shared[x].dropna()) for x in shared.columns}
            if points:
                found[series] = CurveContrast(points, estimate(differences.dropna().mean(axis=1)))
    return found
