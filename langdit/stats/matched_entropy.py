"""GenPPL at matched entropy: a run's ln GenPPL, interpolated between the two temperatures that bracket the target."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from langdit.registry.metrics import AT_MATCHED_ENTROPY, ENTROPY

TARGET_ENTROPY = "matched_entropy"
"""The column of the entropy to match."""
MISSING_TEMPERATURE = "missing_temperature"
"""The column that says 'lower' or 'higher' for a run whose temperatures do not reach the target."""


def _interpolated(entropies: Sequence[float], values: Sequence[float], target: float) -> float:
    """In order of temperature. NaN where no two neighbours bracket the target: nothing is extrapolated."""
    for (low, first), (high, second) in pairwise(zip(entropies, values, strict=True)):
        if min(low, high) <= target <= max(low, high):
            share = (target - low) / (high - low) if high != low else 0.5
            return float(first ** (1 - share) * second**share)
    return math.nan


def _at_target(rows: pd.DataFrame, target: float | None) -> pd.DataFrame:
    if target is None or pd.isna(target):
        target = rows[f"real_{ENTROPY.name}"].iloc[0]
    entropies = rows[ENTROPY.name].tolist()
    columns: dict[str, Any] = {TARGET_ENTROPY: float(target), MISSING_TEMPERATURE: ""}
    for metric, source in AT_MATCHED_ENTROPY.items():
        columns[metric.name] = _interpolated(entropies, rows[source.name].tolist(), float(target))
    if max(entropies) < target:
        columns[MISSING_TEMPERATURE] = "higher"
    elif min(entropies) > target:
        columns[MISSING_TEMPERATURE] = "lower"
    return pd.DataFrame(columns, index=rows.index)


def with_matched_entropy(evaluations: pd.DataFrame, settings: Mapping[str, Any]) -> pd.DataFrame:
    """One variant's evaluations, with each run's GenPPLs at matched entropy if it has several temperatures."""
    temperatures = len(settings["eval.temperature"])
    if temperatures < 2 or evaluations.empty:
        return evaluations
    # A list of temperatures that is half done would give a coarser value than the other runs have.
    complete = [
        _at_target(rows.sort_values("temperature"), settings.get("report.entropy"))
        for _, rows in evaluations.groupby(["seed", "step", "sampler", "nfe"])
        if len(rows) >= temperatures
    ]
    if not complete:
        return evaluations
    added = pd.concat(complete)
    return evaluations.join(added[added.columns.difference(evaluations.columns)])  # A plugin keeps its column.
