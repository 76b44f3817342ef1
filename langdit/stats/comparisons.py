"""The comparisons that follow from those of the plan: at each variant's best grid value, and at the end of training."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from langdit.registry.metrics import Metric
from langdit.stats.alignment import Obstacle, likelihood_for, why_incomparable
from langdit.stats.results import Results, VariantInfo, with_impossible_bound
from langdit.stats.tuning import End
from langdit.sweep.comparison import Comparison, pair

_CHOSEN_WITHIN = ("size", "formulation.name")
"""Formulations' bounds differ in how tight they are, so the lowest NELBO does not mark the best one."""
_WHEN_TO_EVALUATE = ("eval.steps", "eval.every")
"""These follow `train.steps`, which a grid may vary."""
_NUMBER_IN_A_LABEL = re.compile(r"(?:^|,)(?!size=)([\w.]+)=(-?[\d.]+(?:e[+-]\d+)?)(?=,|$)")


@dataclass(frozen=True)
class GridChoice:
    """The best among one variant's grid values, of one size and formulation and evaluated alike. It ignores GenPPL."""

    candidates: tuple[str, ...]
    metric: Metric
    best: str | None
    obstacle: Obstacle | None
    """Why there can be no best. None if there is one, or only results are missing."""
    ends: dict[str, End] = field(default_factory=dict)
    """The settings whose best value is at an end of the grid, by their names in its label."""


def _ends(variants: Sequence[VariantInfo], best: str) -> dict[str, End]:
    """Zero is no end, since no setting goes beyond it."""
    points = {each.name: dict(_NUMBER_IN_A_LABEL.findall(each.grid)) for each in variants}
    ends: dict[str, End] = {}
    for setting, written in points[best].items():
        value = float(written)
        values = {float(point[setting]) for point in points.values() if setting in point}
        if len(values) > 1 and value != 0 and value in (min(values), max(values)):
            ends[setting] = "lowest" if value == min(values) else "highest"
    return ends


def _choose(results: Results, variants: Sequence[VariantInfo]) -> GridChoice:
    """The values are compared on the seeds that all of them have, and until there is one, there is no best."""
    names = tuple(variant.name for variant in variants)
    metric = likelihood_for(variants)
    if obstacle := why_incomparable(variants, metric):
        return GridChoice(names, metric, None, obstacle)
    # A value with a failed or diverged run is out, so that diverging cannot help it.
    faulty = set(results.runs.loc[results.runs["status"].isin(["failed", "diverged"]), "variant"])
    faulty.update(with_impossible_bound(results.evaluations)["variant"])
    values = {name: results.measurement(name).values[metric.name] for name in names if name not in faulty}
    by_seed = pd.DataFrame(values).dropna()
    if by_seed.empty:
        return GridChoice(names, metric, None, None)
    means = by_seed.mean()
    best = str(means.idxmin())
    is_tied = (means == means.min()).sum() > 1
    return GridChoice(names, metric, best, None, {} if is_tied else _ends(variants, best))


def choose_grid_values(results: Results) -> list[GridChoice]:
    """Each variant's best grid value, by held-out likelihood. Values that are one run leave nothing to choose."""
    eval_settings = [key for key in map(str, results.runs) if key.startswith("eval.") and key not in _WHEN_TO_EVALUATE]
    by_base: dict[str, dict[tuple[Any, ...], list[VariantInfo]]] = {}
    for name in results.compared:
        variant = results.variants[name]
        key = tuple(map(variant.comparable_value, [*_CHOSEN_WITHIN, *eval_settings]))
        by_base.setdefault(variant.settings["base_variant"], {}).setdefault(key, []).append(variant)
    return [
        _choose(results, variants)
        for groups in by_base.values()
        for variants in groups.values()
        if len({(variant.first_run_id, results.variant_step(variant.name)) for variant in variants}) > 1
    ]


def all_comparisons(results: Results, choices: Sequence[GridChoice]) -> list[Comparison]:
    """The plan's comparisons, then those of the families `tuned` and `final`."""
    best = {name: choice.best for choice in choices for name in choice.candidates if choice.best}
    tuned = {}
    for comparison in results.comparisons:
        if not comparison.factors and all(name in best for name in comparison.weights):
            sides = best[comparison.variant], best[comparison.baseline]
            lengths_differ = len({results.variants[name].train_steps for name in sides}) > 1
            tuned[sides] = pair("tuned", *sides, final_steps=comparison.final_steps or lengths_differ)
    comparisons = [*results.comparisons, *tuned.values()]
    # Sides of different lengths meet at a step that is only part of the way for one, so their ends are compared too.
    final = {}
    for comparison in comparisons:
        ends = results.final_steps(comparison)
        if len(set(ends.values())) > 1 and results.comparison_steps(comparison) != ends:
            final[comparison.variant, comparison.baseline] = replace(comparison, family="final", final_steps=True)
    return [*comparisons, *final.values()]
