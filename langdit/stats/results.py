"""One sweep's evaluations, and the step at which each variant and comparison is read."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from langdit.errors import InputError
from langdit.registry.metrics import AT_MATCHED_ENTROPY, METRICS, PERFECT, Metric
from langdit.stats.intervals import Estimate, estimate
from langdit.stats.matched_entropy import with_matched_entropy
from langdit.stats.tuning import search_curves
from langdit.sweep.comparison import Comparison
from langdit.workspace.tables import IMPOSSIBLE

SampleReader = Callable[[str, int, str, bool], list[dict[str, Any]]]
"""Gives the samples of (run id, step, evaluation id, whether token ids are needed), or none if they are not at hand."""


@dataclass(frozen=True)
class VariantInfo:
    """What the `runs` table says of one variant."""

    name: str
    label: str
    """What tables and figures call it."""
    grid: str
    rung: int | None
    parent: str | None
    train_steps: int
    uses_nfe: bool
    seeds: frozenset[int]
    """The seeds that it is planned to have."""
    first_run_id: str
    """Equal for variants that are aliases of the same runs."""
    settings: Mapping[str, Any]
    """Its whole row: every setting by its dotted name, and the other columns."""
    runs: Mapping[int, Mapping[Any, Any]]
    """The row of each seed, for what may differ between them."""

    def has_fewer_samples(self, step: int) -> bool:
        """Whether the step only draws curves, and gets fewer samples for it."""
        differs = self.settings["evaluation_ids_early"][0] != self.settings["evaluation_ids"][0]
        return differs and step not in self.settings["compared_steps"]

    def comparable_value(self, column: str) -> str:
        """A column's value, as `comparable` gives it."""
        return comparable(self.settings.get(column))


def comparable(value: Any) -> str:
    """A value in a form that is equal for equal lists. It is empty for all missing values."""
    return "" if pd.api.types.is_scalar(value) and pd.isna(value) else repr(value)


def with_impossible_bound(evaluations: pd.DataFrame) -> pd.DataFrame:
    """The evaluations whose stored bound was negative or infinite."""
    return evaluations[evaluations[IMPOSSIBLE].notna()] if IMPOSSIBLE in evaluations else evaluations[:0]


def describe_variants(runs: pd.DataFrame) -> dict[str, VariantInfo]:
    """The variants of a `runs` table by name, in its order."""
    variants = {}
    for _, own in runs.groupby("variant", sort=False):
        rows = own.to_dict("records")
        row = {str(column): value for column, value in rows[-1].items()}
        variants[row["variant"]] = VariantInfo(
            name=row["variant"],
            label=row["variant_label"] or row["variant"],
            grid=row["grid"],
            rung=None if pd.isna(row["rung"]) else int(row["rung"]),
            parent=None if pd.isna(row["parent_variant"]) else row["parent_variant"],
            train_steps=int(row["train.steps"]),
            uses_nfe=row.get("uses_nfe") is not False,
            seeds=frozenset(own["seed"]),
            first_run_id=own.sort_values("seed")["run_id"].iloc[0],
            settings=row,
            runs={each["seed"]: each for each in rows},
        )
    return variants


def _values_by_seed(rows: pd.DataFrame, metric: Metric, prefix: str = "") -> "pd.Series[float]":
    if prefix + metric.name not in rows:
        return pd.Series(dtype=float)
    values = rows[prefix + metric.name].to_numpy(float, na_value=math.nan)
    usable = np.isfinite(values) & ((values > 0) | (not metric.logarithmic))
    y = np.log(values[usable]) if metric.logarithmic else values[usable]
    return pd.Series(y, rows["seed"].to_numpy()[usable])


class Measurement:
    """One variant's evaluations at one step under one set of `eval` settings, with their statistics over seeds."""

    def __init__(
        self, variant: VariantInfo, step: int, is_headline: bool, rows: pd.DataFrame, metrics: Collection[Metric]
    ) -> None:
        self.variant = variant
        self.step = step
        self.is_headline = is_headline
        """Whether the evaluation is the first that the variant asks for."""
        self.rows = rows
        """A row of the `evaluations` table for each seed that has one."""
        self.seeds = frozenset(rows["seed"])
        self.settings: Mapping[Any, Any] = rows.iloc[0].to_dict() if self.seeds else {}
        """The first row, for the evaluation's settings, which are the same at every seed."""
        self.values = {metric.name: _values_by_seed(rows, metric) for metric in metrics}
        """Each metric's finite values by seed: their logarithms, if it has a log scale."""
        self.estimates: dict[str, Estimate] = {name: estimate(values) for name, values in self.values.items()}
        """The mean and interval of each of `values`."""
        numbers = rows.select_dtypes("number")
        self.mean = _by_column(numbers.mean())
        self.lowest = _by_column(numbers.min())
        self.highest = _by_column(numbers.max())
        self.calls_and_temperature = self.mean["denoiser_calls"], self.settings.get("temperature")

    def perfect(self, metric: Metric) -> Estimate:
        """The metric's mean for a chain's perfect denoiser, under each run's sampler, schedule and codebook."""
        return estimate(_values_by_seed(self.rows, metric, f"{PERFECT}_"))


def _by_column(values: "pd.Series[float]") -> Mapping[Any, float]:
    """A column that the evaluations lack is NaN."""
    return defaultdict(lambda: math.nan, values.astype(float).to_dict())


def _planned_evaluations(variant: VariantInfo, evaluations: pd.DataFrame) -> pd.DataFrame:
    """The variant's own rows. Steps that only draw curves have fewer samples, and so other evaluation ids."""
    own = evaluations[evaluations["variant"] == variant.name]
    is_full = own["evaluation_id"].isin(variant.settings["evaluation_ids"])
    is_early = own["evaluation_id"].isin(variant.settings["evaluation_ids_early"])
    planned = own.loc[np.where(own["step"].isin(variant.settings["compared_steps"]), is_full, is_early)]
    return with_matched_entropy(planned, variant.settings)


class Results:
    """The `runs` and `evaluations` tables of one sweep at one scale. `step` is the user's choice, if there is one."""

    def __init__(
        self,
        runs: pd.DataFrame,
        evaluations: pd.DataFrame,
        comparisons: Sequence[Comparison] = (),
        step: int | None = None,
        read_samples: SampleReader = lambda *_: [],
    ) -> None:
        is_tuning = runs["tuning_for"] != ""
        self.searches = search_curves(runs[is_tuning], evaluations)
        """By tuned variant. The runs of a search enter nothing else."""
        self.runs = runs = runs[~is_tuning]
        self.comparisons = tuple(comparisons)
        self.asked_step = step
        self.read_samples = read_samples
        self.variances: dict[str, dict[str, float]] = defaultdict(dict)
        """The sampling variances that contrasts have taken so far, under the run that a pack would keep each with."""
        self.variants = describe_variants(runs)
        variants = list(self.variants.values())
        self._evaluations = {variant.name: _planned_evaluations(variant, evaluations) for variant in variants}
        self.evaluations = pd.concat(self._evaluations.values())
        self._measurements: dict[tuple[str, int, int], Measurement] = {}
        self.evaluated_steps = {name: set(self._rows(name, 0)["step"]) for name in self.variants}
        """The steps at which each variant has its headline evaluation so far."""

        further = [Metric(**each) for variant in variants for each in json.loads(variant.settings["further_metrics"])]
        if any(len(variant.settings["eval.temperature"]) > 1 for variant in variants):
            further = [*AT_MATCHED_ENTROPY, *further]
        self.further_metrics = {metric.name: metric for metric in further}
        self.metrics = METRICS | self.further_metrics
        settings = variants[0].settings
        self.metric = self.metrics[settings["report.metric"]]
        """The headline metric."""
        self.interval = str(settings["report.interval"])
        self.margin = str(settings["report.margin"])

        parents = {variant.parent for variant in variants}
        self.extended = [variant.name for variant in variants if variant.parent or variant.name in parents]
        """The variants that continue another, or are continued."""
        in_a_comparison = {name for comparison in comparisons for name in comparison.weights}
        self.compared = [
            variant.name
            for variant in variants
            if variant.name not in self.extended or variant.name in in_a_comparison or variant.rung
        ]
        """The variants that are read at the sweep's step."""
        self.unreached_steps: dict[int, int] = {}
        """For a planned step that no run has reached, the step that is read instead."""
        self.grid_steps = self._choose_steps(settings)
        """The sweep's step, for each grid value. They differ only where the grid changes the budget."""

    def _rows(self, variant: str, evaluation_index: int) -> pd.DataFrame:
        settings = self.variants[variant].settings
        ids = [settings["evaluation_ids"][evaluation_index], settings["evaluation_ids_early"][evaluation_index]]
        own = self._evaluations[variant]
        return own[own["evaluation_id"].isin(ids)]

    def _choose_steps(self, settings: Mapping[str, Any]) -> dict[str, int]:
        """The step is fixed in advance, never by the results. It falls back only while no run has reached it."""
        variants = [self.variants[name] for name in self.compared or self.extended]
        evaluated = {step for variant in variants for step in self.evaluated_steps[variant.name]}
        if self.asked_step is not None and self.asked_step not in evaluated:
            raise InputError(
                f"--step {self.asked_step}: {settings['sweep']} has no evaluation at that step. "
                f"Evaluated steps: {', '.join(map(str, sorted(evaluated))) or 'none yet'}."
            )
        configured = None if pd.isna(settings["report.step"]) else int(settings["report.step"])
        last_steps: dict[str, Counter[int]] = defaultdict(Counter)
        for variant in variants:
            last = max(variant.settings["evaluated_steps"], default=variant.settings["last_step"])
            last_steps[variant.grid][int(last)] += 1
        planned = {
            grid: self.asked_step or configured or lasts.most_common()[0][0] for grid, lasts in last_steps.items()
        }
        for step in planned.values():
            alike = [variant.name for variant in variants if planned[variant.grid] == step]
            reached = [other for name in alike for other in self.evaluated_steps[name] if other <= step]
            if self.compared and reached and step not in reached:
                self.unreached_steps[step] = max(reached)
        return {grid: self.unreached_steps.get(step, step) for grid, step in planned.items()}

    def _fallback_step(self, steps: Collection[int], step: int) -> int:
        """The step to use when `step` has no evaluation: the nearest under `--step`, and otherwise the last."""
        return min(steps, key=lambda other: (abs(other - step), -other)) if self.asked_step else max(steps)

    def possible_steps(self, variant: str) -> set[int]:
        """The steps at which the variant is or will be evaluated."""
        return self.evaluated_steps[variant].union(map(int, self.variants[variant].settings["evaluated_steps"]))

    def final_steps(self, comparison: Comparison) -> dict[str, int]:
        """The step at which each side's training ends."""
        return {name: self.variants[name].train_steps for name in comparison.weights}

    def variant_step(self, name: str) -> int:
        """The step at which a variant is read: the sweep's, unless its own budget differs by design."""
        variant = self.variants[name]
        steps = self.possible_steps(name)
        step = self.grid_steps[variant.grid]
        has_equal_flops = any(each.final_steps and each.variant == name for each in self.comparisons)
        if has_equal_flops and variant.train_steps in steps:
            return variant.train_steps
        if not steps or (step in steps and (name in self.compared or self.asked_step)):
            return step
        return self._fallback_step(steps, step)

    def comparison_steps(self, comparison: Comparison) -> dict[str, int]:
        """The step at which each side is read. Empty if they have none in common."""
        ends = self.final_steps(comparison)
        if comparison.final_steps:
            return ends
        if self.asked_step:
            # A side whose training ends before the step that was asked for is read at its end.
            moved = {name: min(self.asked_step, end) for name, end in ends.items()}
            if all(step in self.possible_steps(name) for name, step in moved.items()):
                return moved
        common = set.intersection(*map(self.possible_steps, ends))
        if not common:
            return {}
        step = self.grid_steps[self.variants[next(iter(ends))].grid]
        return dict.fromkeys(ends, step if step in common else self._fallback_step(common, step))

    def measurement(self, variant: str, step: int | None = None, evaluation_index: int = 0) -> Measurement:
        """A variant's measurement: by default at its own step, and its first evaluation."""
        if step is None:
            step = self.variant_step(variant)
        key = variant, step, evaluation_index
        if key not in self._measurements:
            rows = self._rows(variant, evaluation_index)
            self._measurements[key] = Measurement(
                self.variants[variant], step, evaluation_index == 0, rows[rows["step"] == step], self.metrics.values()
            )
        return self._measurements[key]

    def measurements(self, variant: str, step: int) -> list[Measurement]:
        """A variant's measurements at a step, for each of its evaluations that has been made."""
        count = len(self.variants[variant].settings["evaluation_ids"])
        every = [self.measurement(variant, step, evaluation_index) for evaluation_index in range(count)]
        return [measurement for measurement in every if measurement.seeds]
