"""One sweep's results at the step and protocol that are compared."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from langdit.errors import InputError
from langdit.registry.metrics import MATCHED, METRICS, Metric
from langdit.stats.intervals import Estimate, estimate
from langdit.stats.matched import with_matched
from langdit.sweep.comparison import Comparison
from langdit.workspace.migrations.tables import with_current_columns

SampleReader = Callable[[str, int, str, bool], list[dict[str, Any]]]
"""Gives the samples of (run id, step, evaluation id, whether token ids are needed), or none if they are not at hand."""


@dataclass(frozen=True)
class Reading:
    """One variant's evaluations at one step under one protocol: a row for each seed that has it."""

    variant: str
    step: int
    rows: pd.DataFrame

    def values(self, metric: Metric) -> "pd.Series[float]":
        """y by seed: the metric's logarithm if it has a log scale."""
        if metric.name not in self.rows:
            return pd.Series(dtype=float)
        values, seeds = self.rows[metric.name].astype(float).to_numpy(), self.rows["seed"].to_numpy()
        usable = np.isfinite(values) & ((values > 0) | (not metric.logarithmic))
        y = np.log(values[usable]) if metric.logarithmic else values[usable]
        return pd.Series(y, pd.Index(seeds[usable], name="seed"), name=metric.name)

    def estimate(self, metric: Metric) -> Estimate:
        return estimate(self.values(metric))

    def samples(self, read: SampleReader, seed: int, *, token_ids: bool = False) -> list[dict[str, Any]]:
        row = self.rows[self.rows["seed"] == seed].iloc[0]
        return read(row["run_id"], self.step, row["evaluation_id"], token_ids)

    def setting(self, column: str) -> Any:
        """Of the evaluation, so the same for every seed."""
        return self.rows[column].iloc[0]

    def mean(self, column: str) -> float:
        return float(self.rows[column].mean()) if column in self.rows and len(self.rows) else np.nan


class Study:
    def __init__(
        self,
        runs: pd.DataFrame,
        evaluations: pd.DataFrame,
        comparisons: Sequence[Comparison] = (),
        step: int | None = None,
        read_samples: SampleReader = lambda *_: [],
    ) -> None:
        """`runs` and `evaluations` hold one sweep at one scale."""
        runs, evaluations = with_current_columns(runs, evaluations)
        self.runs, self.comparisons, self.read_samples = runs, tuple(comparisons), read_samples
        self.whole = self
        """The study that findings come from, where this one shows only a part of it."""
        self._histories: dict[tuple[str, str], pd.DataFrame] = {}
        described = runs.drop_duplicates("variant", keep="last").to_dict("records")
        by_name = {row["variant"]: {str(key): value for key, value in row.items()} for row in described}
        self.variants: dict[str, dict[str, Any]] = {name: by_name[name] for name in runs["variant"].unique()}
        self.evaluations = with_matched(evaluations, self.variants)
        first = next(iter(self.variants.values()))
        self.name, self.scale = str(first["sweep"]), str(first["scale"])
        declared = (Metric(**each) for row in self.variants.values() for each in json.loads(row["further_metrics"]))
        several = any(len(row["eval.temperature"]) > 1 for row in self.variants.values())
        self.further_metrics = list({each.name: each for each in (*(MATCHED if several else ()), *declared)}.values())
        self.metrics = METRICS | {metric.name: metric for metric in self.further_metrics}
        self.metric = self.metrics[first["report.metric"]]
        """The headline."""
        self.interval, self.margin = str(first["report.interval"]), str(first["report.margin"])
        self.seeds: list[int] = runs["seed"].unique().tolist()
        by_seed = runs.sort_values("seed").drop_duplicates("variant")
        self._first_runs: dict[str, str] = dict(zip(by_seed["variant"], by_seed["run_id"], strict=True))
        parents = set(runs["parent_variant"].dropna())
        self.extended = [
            name for name, row in self.variants.items() if name in parents or pd.notna(row["parent_variant"])
        ]
        compared = {name for comparison in comparisons for name in comparison.weights}
        self.matched = [
            name
            for name, row in self.variants.items()
            if name not in self.extended or name in compared or pd.notna(row["rung"])
        ]
        self.step_notes: dict[str, None] = {}
        self.asked_step = step
        self.steps = self._choose_steps(step, None if pd.isna(first["report.step"]) else int(first["report.step"]))
        """The step that is compared, for each grid value. They differ only where the grid changes the budget."""

    def showing(self, names: Collection[str]) -> "Study":
        part = copy(self)
        part.runs = self.runs[self.runs["variant"].isin(list(names))]
        part.variants = {name: row for name, row in self.variants.items() if name in names}
        part.comparisons = tuple(each for each in self.comparisons if part.shows(each))
        part.matched = [name for name in self.matched if name in names]
        part.extended = [name for name in self.extended if name in names]
        return part

    def shows(self, comparison: Comparison) -> bool:
        return self.variants.keys() >= comparison.weights.keys()

    def label(self, name: str) -> str:
        """What tables and figures call a variant or a factorial term."""
        return str(self.whole.variants.get(name, {}).get("variant_label") or name)

    def title(self, comparison: Comparison, between: str = " vs ", leaving_out: str = "") -> str:
        """The grid values that both sides have are said once, after the names."""
        suffix = f",{comparison.grid}" if comparison.grid else ""
        names = (self.label(name).removesuffix(suffix) for name in (comparison.variant, comparison.baseline) if name)
        values = comparison.grid.removeprefix(leaving_out).removeprefix(",")
        return between.join(names) + (f" ({values})" if values else "")

    def trained_as(self, variant: str) -> str:
        """Equal for variants that are aliases of the same runs: the id of the one at the lowest seed."""
        return self._first_runs[variant]

    def history(self, variant: str, evaluation_id: str | None = None) -> pd.DataFrame:
        """Every step and seed of one evaluation: by default the variant's headline. Early steps have fewer samples."""
        key = variant, evaluation_id or self.variants[variant]["evaluation_ids"][0]
        if key not in self._histories:
            self._histories[key] = self._history(*key)
        return self._histories[key]

    def _history(self, variant: str, wanted: str) -> pd.DataFrame:
        described, own = self.variants[variant], self.evaluations[self.evaluations["variant"] == variant]
        early_id = described["evaluation_ids_early"][list(described["evaluation_ids"]).index(wanted)]
        own = own[own["evaluation_id"].isin([wanted, early_id])]
        due = own["evaluation_id"] == np.where(own["step"].isin(described["compared_steps"]), wanted, early_id)
        # A step that had the other role in an earlier command is read as it is stored.
        rows: pd.DataFrame = own[due | ~own["step"].isin(own.loc[due, "step"])]
        return rows

    def headline_ids(self, variant: str) -> set[str]:
        return {self.variants[variant][column][0] for column in ("evaluation_ids", "evaluation_ids_early")}

    def shown(self) -> pd.DataFrame:
        """The evaluations that the sweep asks for now, without those of earlier commands."""
        asked = ((name, each) for name, row in self.variants.items() for each in row["evaluation_ids"])
        return pd.concat(self.history(*each) for each in asked)

    @property
    def samples_in_several_ways(self) -> bool:
        """If so, equal `nfe` no longer means equal cost."""
        headlines = self.evaluations["evaluation_id"].isin([row["evaluation_ids"][0] for row in self.variants.values()])
        return self.runs["formulation.name"].nunique() > 1 or self.evaluations.loc[headlines, "sampler"].nunique() > 1

    def steps_of(self, variant: str) -> set[int]:
        """The steps at which the variant is or will be evaluated."""
        return {int(step) for step in (*self.variants[variant]["evaluated_steps"], *self.history(variant)["step"])}

    def _choose_steps(self, asked: int | None, configured: int | None) -> dict[str, int]:
        """The step is fixed in advance, never by the results. It falls back only while no run has reached it."""
        names = self.matched or self.extended
        evaluated = {name: {int(step) for step in self.history(name)["step"]} for name in names}
        if asked is not None and asked not in (every := set().union(*evaluated.values())):
            listed = ", ".join(map(str, sorted(every))) or "none yet"
            raise InputError(f"--step {asked}: {self.name} has no evaluation at that step. Evaluated steps: {listed}.")
        lasts: dict[str, Counter[int]] = {}
        for variant in map(self.variants.__getitem__, names):
            last = max(variant["evaluated_steps"], default=variant["last_step"])
            lasts.setdefault(variant["grid"], Counter())[int(last)] += 1
        planned = {grid: asked or configured or counts.most_common(1)[0][0] for grid, counts in lasts.items()}

        def reached(step: int) -> int:
            alike = set().union(*(evaluated[name] for name in names if planned[self.variants[name]["grid"]] == step))
            latest = max((earlier for earlier in alike if earlier <= step), default=step) if self.matched else step
            if latest < step:
                self.step_notes[f"No run has been evaluated at step {step:,}, so this shows step {latest:,}."] = None
            return latest

        return {grid: reached(step) for grid, step in planned.items()}

    def _nearest(self, steps: Collection[int], step: int) -> int:
        """Where to read what has no evaluation at the step."""
        return min(steps, key=lambda other: (abs(other - step), -other)) if self.asked_step else max(steps)

    def end_of(self, variant: str) -> int:
        return int(self.variants[variant]["train.steps"])

    def step_of(self, variant: str) -> int:
        """The sweep's step, unless the variant's own budget differs by design."""
        steps, step = self.steps_of(variant), self.steps[self.variants[variant]["grid"]]
        matched_by_flops = any(each.final_steps and each.variant == variant for each in self.whole.comparisons)
        if matched_by_flops and self.end_of(variant) in steps:
            return self.end_of(variant)
        if not steps or (step in steps and (variant in self.matched or self.asked_step)):
            return step
        return self._nearest(steps, step)

    def reading(self, variant: str, step: int | None = None, evaluation_id: str | None = None) -> Reading:
        step = self.step_of(variant) if step is None else step
        rows = self.history(variant, evaluation_id)
        return Reading(variant, step, rows[rows["step"] == step])

    def readings(self, variant: str, step: int) -> list[Reading]:
        """One for each protocol that the sweep asks for, headline first."""
        found = (self.reading(variant, step, wanted) for wanted in self.variants[variant]["evaluation_ids"])
        return [reading for reading in found if len(reading.rows)]

    def steps_for(self, comparison: Comparison) -> dict[str, int] | None:
        """Where each side is read. None if they have no step in common."""
        names = list(comparison.weights)
        if comparison.final_steps:
            return {name: self.end_of(name) for name in names}
        if self.asked_step:
            # A side whose training ends before the step that was asked for is read at its end.
            moved = {name: min(self.asked_step, self.end_of(name)) for name in names}
            if all(step in self.steps_of(name) for name, step in moved.items()):
                return moved
        common = set.intersection(*map(self.steps_of, names))
        if not common:
            return None
        step = self.steps[self.variants[names[0]]["grid"]]
        return dict.fromkeys(names, step if step in common else self._nearest(common, step))

    def ladders(self) -> dict[str, list[str]]:
        """The rungs in order, for each grid value."""
        rungs = sorted((row for row in self.variants.values() if pd.notna(row["rung"])), key=lambda row: row["rung"])
        return {
            grid: [row["variant"] for row in rungs if row["grid"] == grid]
            for grid in dict.fromkeys(row["grid"] for row in rungs)
        }
