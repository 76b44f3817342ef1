"""From results to contrasts. A contrast is a weighted sum of variants, per seed, over the seeds that all have."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from langdit.registry.metrics import TRANSITION_KL, Metric
from langdit.stats.alignment import (
    Obstacle,
    Sides,
    align,
    are_comparable,
    error_common_to_seeds,
    likelihood_for,
    weighted_sum,
    why_incomparable,
)
from langdit.stats.comparisons import GridChoice, all_comparisons, choose_grid_values
from langdit.stats.intervals import (
    ALPHA,
    Estimate,
    Finding,
    estimate,
    holm,
    in_contrast_units,
    judge,
    pooled,
    with_fixed_error,
)
from langdit.stats.results import Results
from langdit.stats.sampling_error import sampling_error
from langdit.sweep.comparison import Comparison

_NORMAL_QUANTILE = 1.96


@dataclass(frozen=True, eq=False)
class Difference:
    """A comparison's value at each seed, under one metric and evaluation. A metric on a log scale is in ln units."""

    comparison: Comparison
    metric: Metric
    sides: Sides
    by_seed: "pd.Series[float]"
    correction_group: tuple[Any, ...]
    """Equal for the contrasts that are pooled and corrected together."""

    @property
    def is_headline(self) -> bool:
        """Whether every side is read under its first evaluation."""
        return all(side.is_headline for side in self.sides.values())

    @property
    def is_of_one_model(self) -> bool:
        """Whether all sides are the same runs at the same step, and so differ only in how they are evaluated."""
        return len({(side.variant.first_run_id, side.step) for side in self.sides.values()}) == 1

    @property
    def steps(self) -> dict[str, int]:
        """The step at which each side is read."""
        return {name: side.step for name, side in self.sides.items()}

    @property
    def seeds_lower(self) -> int:
        """At how many seeds the difference is below zero."""
        return int((self.by_seed < 0).sum())

    @property
    def median(self) -> float:
        """The median over seeds, which one bad run hardly moves."""
        return float(self.by_seed.median())


@dataclass(frozen=True, eq=False)
class Contrast(Difference):
    """A difference with its intervals, tests and finding."""

    paired: Estimate
    paired_p_holm: float
    pooled: Estimate
    pooled_p_holm: float
    estimate: Estimate
    """The one of `paired` and `pooled` that `report.interval` chose. The fields below rest on it."""
    p_holm: float
    margin: float
    p_negligible_holm: float
    finding: Finding
    open_by_correction: bool
    """Whether it is open though its interval, read alone, would settle it."""
    sampling_se: float
    shared_error: float
    """The part of its standard error that is the same at every seed."""
    needs: str
    """What would narrow the interval more: 'samples' or 'seeds', or '' if that is unknown."""
    diversity_losses: tuple["Contrast", ...] = ()
    """GenPPL rewards repetition, so a gain in it comes with the contrasts of any diversity that it gave up."""


@dataclass(frozen=True, eq=False)
class ComparisonResult:
    """One comparison with all its contrasts."""

    comparison: Comparison
    size: str
    steps: dict[str, int]
    """The step at which each side is read. Empty if they have none in common."""
    likelihood: Metric
    contrasts: list[Contrast]
    """One for each evaluation and metric."""
    headlines: dict[str, Contrast]
    """The contrasts under each side's first evaluation, by the metric's name."""
    obstacles: dict[str, Obstacle]
    """Why each other metric has none."""


@dataclass(frozen=True)
class Contrasts:
    """Every comparison of a sweep, and the grid values that its `tuned` comparisons are between."""

    comparisons: list[ComparisonResult]
    grid_choices: list[GridChoice]


def _size_of(results: Results, comparison: Comparison) -> str:
    return str(results.variants[next(iter(comparison.weights))].settings["size"])


def differences_of(results: Results, comparison: Comparison, metrics: Sequence[Metric]) -> Iterator[Difference]:
    """A comparison's differences under each of the metrics, for each evaluation that its sides share."""
    for at_matched_entropy in (False, True):
        kind = [metric for metric in metrics if (metric.stage == "temperatures") == at_matched_entropy]
        for settings_key, sides in align(results, results.comparison_steps(comparison), at_matched_entropy):
            for metric in kind:
                by_seed = weighted_sum(comparison.weights, sides, metric)
                if len(by_seed) and are_comparable(sides, metric):
                    group = comparison.family, _size_of(results, comparison), metric.name, settings_key
                    yield Difference(comparison, metric, sides, by_seed, group)


def _weights_by_run(difference: Difference) -> dict[str, float]:
    """The weights by run. A run's aliases are merged, and so are its evaluations if the metric reads no samples."""
    weights: dict[str, float] = {}
    for name, side in difference.sides.items():
        run = f"{side.variant.first_run_id} {side.step}"
        if difference.metric.stage not in ("likelihood", "bounds"):
            run += side.settings["evaluation_id"]
        weights[run] = weights.get(run, 0) + difference.comparison.weights[name]
    return weights


def _sampling_error(results: Results, each: Difference) -> float:
    return sampling_error(results, each.comparison.weights, each.sides, each.metric, each.by_seed.index)


def _allows_for_sampling(metric: Metric) -> bool:
    """Whether its contrasts come with their sampling error, which takes reading the samples."""
    return metric.rewards_repetition or metric == TRANSITION_KL


def _needs(metric: Metric, chosen: Estimate, sampling_se: float) -> str:
    """Samples, where their error is most of the variance, and otherwise seeds."""
    if chosen.n > 1 and _allows_for_sampling(metric) and math.isnan(sampling_se):
        return ""
    return "samples" if sampling_se**2 > chosen.std**2 / 2 else "seeds"


def _judge_group(results: Results, group: Sequence[Difference]) -> Iterator[Contrast]:
    metric = group[0].metric
    margin = in_contrast_units(metric, results.margin)
    weights = pd.DataFrame([_weights_by_run(each) for each in group]).fillna(0).to_numpy(float)
    paired_estimates = [estimate(each.by_seed) for each in group]
    sampling_errors = [_sampling_error(results, each) if _allows_for_sampling(metric) else math.nan for each in group]
    pooled_estimates = pooled(paired_estimates, weights, sampling_errors)
    shared_errors = [error_common_to_seeds(each.comparison.weights, each.sides, metric) for each in group]
    for index, error in enumerate(shared_errors):
        paired_estimates[index] = with_fixed_error(paired_estimates[index], error)
        pooled_estimates[index] = with_fixed_error(pooled_estimates[index], error)
    paired_p_holm = holm([each.p for each in paired_estimates])
    pooled_p_holm = holm([each.p for each in pooled_estimates])
    chosen = pooled_estimates if results.interval == "pooled" else paired_estimates
    for index, judged in enumerate(judge(chosen, margin)):
        yield Contrast(
            **vars(group[index]),
            finding=judged.finding,
            p_holm=judged.p_holm,
            p_negligible_holm=judged.p_negligible_holm,
            open_by_correction=judged.open_by_correction,
            paired=paired_estimates[index],
            paired_p_holm=paired_p_holm[index],
            pooled=pooled_estimates[index],
            pooled_p_holm=pooled_p_holm[index],
            estimate=chosen[index],
            margin=margin,
            sampling_se=sampling_errors[index],
            shared_error=shared_errors[index],
            needs=_needs(metric, chosen[index], sampling_errors[index]),
        )


def judged_alone(results: Results, difference: Difference) -> Contrast:
    """A difference as a family of its own, as the last rung against the first is."""
    return next(_judge_group(results, [difference]))


def _loses_diversity(results: Results, contrast: Contrast) -> bool:
    """Whether a diversity metric got worse by more than the samples' noise, and the seeds' if there are several."""
    change = contrast.estimate
    if not contrast.metric.diversity_loss or (change.mean > 0) == (contrast.metric.better == "higher"):
        return False
    if change.n > 1 and not change.p < ALPHA:
        return False
    noise = _NORMAL_QUANTILE * _sampling_error(results, contrast) / math.sqrt(change.n)
    return change.n > 1 if math.isnan(noise) else abs(change.mean) > noise


def _obstacle(results: Results, steps: dict[str, int], metric: Metric) -> Obstacle:
    if not steps:
        return "no_common_step"
    if any(step not in results.possible_steps(name) for name, step in steps.items()):
        return "no_final_step"
    if obstacle := why_incomparable([results.variants[name] for name in steps], metric):
        return obstacle
    if metric.depends_on_count and any(results.variants[name].has_fewer_samples(step) for name, step in steps.items()):
        return "early_step"
    evaluated = all(step in results.evaluated_steps[name] for name, step in steps.items())
    return "no_common_evaluation" if evaluated else "no_runs"


def _comparison_result(results: Results, comparison: Comparison, contrasts: list[Contrast]) -> ComparisonResult:
    for index, contrast in enumerate(contrasts):
        if contrast.metric.rewards_repetition and contrast.estimate.mean < 0:
            losses = [each for each in contrasts if each.sides is contrast.sides and _loses_diversity(results, each)]
            contrasts[index] = replace(contrast, diversity_losses=tuple(losses))
    steps = results.comparison_steps(comparison)
    headlines: dict[str, Contrast] = {}
    for contrast in contrasts:
        if contrast.is_headline:
            headlines.setdefault(contrast.metric.name, contrast)
    lacking = [metric for metric in results.metrics.values() if metric.name not in headlines]
    return ComparisonResult(
        comparison=comparison,
        size=_size_of(results, comparison),
        steps=steps,
        likelihood=likelihood_for([results.variants[name] for name in comparison.weights]),
        contrasts=contrasts,
        headlines=headlines,
        obstacles={metric.name: _obstacle(results, steps, metric) for metric in lacking},
    )


def compute_contrasts(results: Results) -> Contrasts:
    """The contrasts of every comparison, under every metric and evaluation."""
    choices = choose_grid_values(results)
    metrics = [metric for metric in results.metrics.values() if metric.contrasted]
    found = [(each, list(differences_of(results, each, metrics))) for each in all_comparisons(results, choices)]
    groups: dict[tuple[Any, ...], list[Difference]] = {}
    for _, differences in found:
        for difference in differences:
            groups.setdefault(difference.correction_group, []).append(difference)
    judged: dict[Difference, Contrast] = {}
    for group in groups.values():
        judged.update(zip(group, _judge_group(results, group), strict=True))
    comparisons = [
        _comparison_result(results, comparison, [judged[each] for each in differences])
        for comparison, differences in found
    ]
    return Contrasts(comparisons, choices)
