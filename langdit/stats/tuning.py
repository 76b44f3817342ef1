"""`tune`: the held-out NELBO at each value that a variant has tried, and what its search does next."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal

import pandas as pd

from langdit.config.adaptive import Number, Round
from langdit.registry.metrics import LIKELIHOOD
from langdit.sweep.plan import SweepPlan

End = Literal["lowest", "highest"]


@dataclass(frozen=True)
class SearchCurve:
    """One variant's search, as far as it has come."""

    setting: str
    step: int
    nelbos: dict[Number, dict[int, float]]
    """By value from the lowest up, and by seed. It is infinite for a run that diverged, and NaN for one to come."""
    failed: list[Mapping[Any, Any]]
    """The rows of the runs that failed. They hold the search up until they are run again."""

    @property
    def means(self) -> dict[Number, float]:
        """The mean NELBO at each value whose runs have all ended. One diverged run makes it infinite."""
        means = {value: fmean(by_seed.values()) for value, by_seed in self.nelbos.items()}
        return {value: mean for value, mean in means.items() if not math.isnan(mean)}

    @property
    def is_complete(self) -> bool:
        """Whether every run that has been asked for has ended."""
        return len(self.means) == len(self.nelbos)

    @property
    def best_values(self) -> list[Number]:
        """The values with the lowest mean: one, unless some tie. There are none if all have diverged."""
        lowest = min(self.means.values(), default=math.inf)
        return [value for value, mean in self.means.items() if mean == lowest < math.inf]

    @property
    def has_only_diverged(self) -> bool:
        """Whether every value that has been asked for has a diverged run."""
        return self.is_complete and not self.best_values

    def end_at(self, value: Number) -> End | None:
        """Which end of the search a value is at, if it is at one."""
        if value == min(self.nelbos):
            return "lowest"
        return "highest" if value == max(self.nelbos) else None


def _nelbo(run: Mapping[Any, Any], stored: Mapping[Any, float]) -> float:
    if run["status"] == "diverged":
        return math.inf
    nelbo = stored.get((run["run_id"], run["last_step"], run["evaluation_ids"][0]))
    if nelbo is None:
        return math.nan
    return math.inf if math.isnan(nelbo) else nelbo  # A bound that no model can have is stored, and read as NaN.


def search_curves(tuning_runs: pd.DataFrame, evaluations: pd.DataFrame) -> dict[str, SearchCurve]:
    """Each tuned variant's curve, from the tuning runs' rows of the `runs` table."""
    stored = evaluations.set_index(["run_id", "step", "evaluation_id"])[LIKELIHOOD.name].to_dict()
    curves: dict[str, SearchCurve] = {}
    for run in tuning_runs.to_dict("records"):
        curve = curves.setdefault(run["tuning_for"], SearchCurve(run["tuned_setting"], run["last_step"], {}, []))
        curve.nelbos.setdefault(run[curve.setting], {})[run["seed"]] = _nelbo(run, stored)
        if run["status"] == "failed":
            curve.failed.append(run)
    return {name: replace(each, nelbos=dict(sorted(each.nelbos.items()))) for name, each in curves.items()}


def next_search_round(plan: SweepPlan, curves: Mapping[str, SearchCurve]) -> Round | None:
    """Takes each search one value past a best that is at an end, or else ends it. None if no search can do either.

    A search whose values have all diverged goes on downward, and at its cap chooses nothing.
    """
    tried = {}
    chosen = {}
    for name, run in plan.selected.items():
        if run.search is None or not plan.is_searching(name) or not curves[name].is_complete:
            continue
        search = run.search
        have = plan.tried_values[name]
        tied = [value for value in search.values if value in curves[name].best_values]
        # Of values that tie, the nearest to its own, so that a setting which has ceased to matter ends the walk.
        best = min(tied, key=lambda value: abs(math.log(value / search.own)), default=None)
        beyond = [value for value in search.around(best or min(have)) if value not in have]
        if beyond and len(have) < search.max_values:
            tried[name] = beyond[0]
        elif best is not None:
            chosen[name] = best
    return Round(tried=tried, chosen=chosen) if tried or chosen else None
