"""GenPPL at matched entropy: a run's ln GenPPL, interpolated between the two temperatures that bracket the target."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from langdit.registry.metrics import ENTROPY, MATCHED

TARGET, MISS = "matched_entropy", "matched_miss"
"""Columns: the entropy to match, and 'lower' or 'higher' for the temperatures that a run lacks to reach it."""
_ALIKE = ["seed", "step", "sampler", "nfe", "samples"]


def interpolated(entropies: Sequence[float], values: Sequence[float], target: float) -> float:
    """In order of temperature. NaN where no two neighbours bracket the target: nothing is extrapolated."""
    for (low, first), (high, second) in pairwise(zip(entropies, values, strict=True)):
        if min(low, high) <= target <= max(low, high):
            share = (target - low) / (high - low) if high != low else 0.5
            return float(first ** (1 - share) * second**share)
    return math.nan


def _of_variant(variant: Mapping[str, Any], rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    for _, alike in rows.groupby(_ALIKE):
        if len(alike) < len(variant["eval.temperature"]):
            continue  # A list that is half done would give a coarser value than the other runs have.
        alike, given = alike.sort_values("temperature"), variant.get("report.entropy")
        target = float(alike[f"real_{ENTROPY.name}"].iloc[0] if given is None or pd.isna(given) else given)
        entropies = alike[ENTROPY.name].tolist()
        values = {each.name: interpolated(entropies, alike[of.name].tolist(), target) for each, of in MATCHED.items()}
        miss = "higher" if max(entropies) < target else "lower" if min(entropies) > target else ""
        yield pd.DataFrame(values | {TARGET: target, MISS: miss}, index=alike.index)


def with_matched(evaluations: pd.DataFrame, variants: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """The evaluations that the variants ask for at several temperatures each get their run's matched values."""
    found: list[pd.DataFrame] = []
    for name, variant in variants.items():
        asked = evaluations["evaluation_id"].isin([*variant["evaluation_ids"], *variant["evaluation_ids_early"]])
        if len(variant["eval.temperature"]) > 1:
            found += _of_variant(variant, evaluations[asked & (evaluations["variant"] == name)])
    if not found:
        return evaluations
    matched = pd.concat(found)
    return evaluations.join(matched[matched.columns.difference(evaluations.columns)])  # A plugin keeps its column.
