"""From contrasts to findings: every number that a report shows, as plain data."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from langdit.config.adaptive import Number
from langdit.registry.metrics import (
    AT_MATCHED_ENTROPY,
    EXCESS_NELBO,
    GEN_PPL,
    LIKELIHOOD,
    METRICS,
    TRANSITION_KL,
    Metric,
)
from langdit.stats.alignment import Obstacle, likelihood_for, weighted_sum, why_incomparable
from langdit.stats.comparisons import GridChoice
from langdit.stats.contrasts import ComparisonResult, Contrast, Contrasts
from langdit.stats.curves import Interaction, Validation, compute_frontier, compute_interactions, compute_validation
from langdit.stats.evidence import Evidence, evidence_for, probes_apart
from langdit.stats.forecast import SeedsNeeded, seeds_needed
from langdit.stats.intervals import Estimate, estimate, in_contrast_units
from langdit.stats.ladders import Ladder, compute_ladders
from langdit.stats.multipliers import Multiplier, compute_multipliers
from langdit.stats.outside import OutsideRow
from langdit.stats.probes import CurveContrast, ProbeCurves, Series, contrast_curves, probe_curves
from langdit.stats.results import Measurement, Results, VariantInfo
from langdit.stats.trends import SizeSeries, Trend, fit_trends, size_series
from langdit.stats.tuning import SearchCurve
from langdit.stats.unusual import Apart, typical_gap, unusual_seeds


@dataclass(frozen=True)
class Listing:
    """Measurements that stand side by side, and the metrics that cannot be compared among them."""

    measurements: list[Measurement]
    obstacles: dict[Metric, Obstacle]
    perfect: list[Measurement]
    """Those that have a perfect denoiser, less each that samples as an earlier one does and has much the same KL."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What one sweep found. `--only` chooses what is shown of it, and changes no finding."""

    metric: Metric
    """The headline metric."""
    gen_ppl: Metric
    """Per token or per byte, as the headline is."""
    sampler_metric: Metric
    """What samplers and a crossing's cells are shown by: the KL where that is the headline, and otherwise `gen_ppl`."""
    further_metrics: list[Metric]
    """Those of `eval.metrics`, and `gen_ppl` at matched entropy."""
    interval: str
    margin: str
    asked_step: int | None
    unreached_steps: dict[int, int]
    """For a planned step that no run has reached, the step that is read instead."""

    # Of the whole sweep. Each dictionary is by variant.
    runs: pd.DataFrame
    evaluations: pd.DataFrame
    variants: dict[str, VariantInfo]
    measurements: dict[str, Measurement]
    """At the variant's step, under its first evaluation."""
    by_evaluation: dict[str, list[Measurement]]
    """At the variant's step, under each of its evaluations."""
    history: dict[str, list[Measurement]]
    """At each step, under the variant's first evaluation."""
    all_comparisons: list[ComparisonResult]
    grid_choices: list[GridChoice]
    searches: dict[str, SearchCurve]
    wanted_width: str
    """The half-width that an open finding's seeds are forecast for: that of `until`, and once it is met the margin."""
    seeds_for_open: dict[Contrast, SeedsNeeded]
    """For each open headline contrast that is wider than that."""
    unusual: dict[Measurement, dict[Metric, Sequence[int]]]
    """The seeds of the unusual runs, for every measurement that is a variant's own or that a comparison reads."""
    curves: ProbeCurves

    # Of the variants that are shown.
    shown: list[str]
    compared: list[str]
    """Those that are read at the sweep's step."""
    likelihood: Metric
    samples_in_several_ways: bool
    """If so, equal `nfe` no longer means equal cost."""
    comparisons: list[ComparisonResult]
    """The whole ladder comes before its rungs."""
    headlines: list[Contrast]
    """The contrasts under the headline metric, of the comparisons that have one."""
    contrasts: list[Contrast]
    ladders: list[Ladder]
    size_series: list[SizeSeries]
    trends: list[Trend]
    multipliers: list[Multiplier]
    """The whole ladder's come first."""
    quality: Listing
    """The compared variants, at each step at which a comparison reads them."""
    extended: Listing
    """The variants that continue another or are continued."""
    sampler_differences: dict[Measurement, Estimate]
    """Differences in `sampler_metric` from the variant's first sampler, at equal calls and temperature."""
    frontiers: dict[str, pd.DataFrame]
    interactions: list[Interaction]
    curve_contrasts: dict[ComparisonResult, dict[Series, CurveContrast]]
    evidence: dict[Contrast, list[Evidence]]
    """For each of `headlines` that is lower or higher, how the other measures moved."""
    validation: list[Validation]
    outside: Sequence[OutsideRow]
    """Other systems' samples. They enter no contrast."""

    @property
    def shown_runs(self) -> pd.DataFrame:
        """The rows of `runs` whose variants are shown."""
        return self.runs[self.runs["variant"].isin(self.shown)]

    def without_repeats(self, metrics: Iterable[Metric]) -> list[Metric]:
        """The metrics whose differences are worth showing. The excess NELBO's are the NELBO's, so one of them goes."""
        repeat = LIKELIHOOD if self.metric == EXCESS_NELBO else EXCESS_NELBO
        return [metric for metric in dict.fromkeys(metrics) if metric != repeat]

    def label(self, name: str) -> str:
        """What tables and figures call a variant or a factorial term."""
        return self.variants[name].label if name in self.variants else name

    def tuned_value(self, name: str) -> Number | None:
        """The value at which a tuned variant's seeds have run, or None while they have not."""
        has_started = any(run["status"] != "new" for run in self.variants[name].runs.values())
        return self.variants[name].settings[self.searches[name].setting] if has_started else None

    @property
    def with_unusual_runs(self) -> list[Measurement]:
        """The measurements that have an unusual run under the headline metric. Aliases of one run count once."""
        distinct: dict[tuple[object, ...], Measurement] = {}
        for each, by_metric in self.unusual.items():
            if by_metric[self.metric]:
                distinct.setdefault((each.variant.first_run_id, *each.values[self.metric.name]), each)
        return list(distinct.values())

    def probes_apart(self, measurement: Measurement, seed: int) -> list[Apart] | None:
        """The series that set an unusual run apart from its variant's others. None if no probe can tell."""
        unusual = {each: by_metric[self.metric] for each, by_metric in self.unusual.items()}
        return probes_apart(measurement, seed, unusual, self.curves)

    def unusual_in(self, contrast: Contrast) -> list[tuple[Measurement, int]]:
        """The unusual runs that enter a contrast, as (side, seed). Only headline evaluations are searched for them."""
        return [
            (side, seed)
            for side in contrast.sides.values()
            for seed in self.unusual.get(side, {}).get(contrast.metric, ())
            if seed in contrast.by_seed.index
        ]


def _distinct_perfect(measurements: Sequence[Measurement], margin: float) -> Iterator[Measurement]:
    listed: dict[tuple[object, ...], list[float]] = {}
    for each in measurements:
        if (kl := each.perfect(TRANSITION_KL)).n:
            sampling = each.variant.settings["formulation.name"], each.settings["sampler"], *each.calls_and_temperature
            alike = listed.setdefault((*sampling, each.settings[f"real_{TRANSITION_KL.name}"]), [])
            if all(abs(kl.mean - other) > margin for other in alike):
                alike.append(kl.mean)
                yield each


def _listing(results: Results, measurements: list[Measurement], further_metrics: Sequence[Metric]) -> Listing:
    obstacles = {}
    for metric in (*METRICS.values(), *further_metrics):
        if obstacle := why_incomparable(
            [each.variant for each in measurements if each.estimates[metric.name].n], metric
        ):
            obstacles[metric] = obstacle
    at_own_steps = [each for each in measurements if each is results.measurement(each.variant.name)]
    perfect = _distinct_perfect(at_own_steps, in_contrast_units(TRANSITION_KL, results.margin))
    return Listing(measurements, obstacles, list(perfect))


def _where_read(results: Results, name: str, comparisons: Sequence[ComparisonResult]) -> list[Measurement]:
    steps = {each.steps[name] for each in comparisons if name in each.steps} & results.possible_steps(name)
    return [results.measurement(name, step) for step in sorted({results.variant_step(name), *steps})]


def _unusual(
    results: Results, comparisons: Sequence[ComparisonResult]
) -> dict[Measurement, dict[Metric, Sequence[int]]]:
    def by_seed(measurement: Measurement, metric: Metric) -> dict[int, float]:
        values = measurement.values[metric.name]
        return dict(zip(values.index.tolist(), values.tolist(), strict=True))

    own = [results.measurement(name) for name in results.variants]
    found: dict[Measurement, dict[Metric, Sequence[int]]] = {
        each: {} for name in results.variants for each in _where_read(results, name, comparisons)
    }
    for metric in results.metrics.values():
        gap = typical_gap((each.variant.first_run_id, by_seed(each, metric)) for each in own)
        margin = in_contrast_units(metric, results.margin)
        for measurement, seeds in found.items():
            seeds[metric] = unusual_seeds(by_seed(measurement, metric), gap, margin)
    return found


def _sampler_differences(measurements: Sequence[Measurement], metric: Metric) -> Iterator[tuple[Measurement, Estimate]]:
    first_sampler: dict[object, Measurement] = {}
    for each in measurements:
        if each.settings["sampler"] == measurements[0].settings["sampler"]:
            first_sampler.setdefault(each.calls_and_temperature, each)
    for each in measurements:
        if (
            each.settings["sampler"] != measurements[0].settings["sampler"]
            and each.calls_and_temperature in first_sampler
        ):
            sides = {"this": each, "first": first_sampler[each.calls_and_temperature]}
            yield each, estimate(weighted_sum({"this": 1, "first": -1}, sides, metric))


def _sample_in_several_ways(variants: Sequence[VariantInfo], evaluations: pd.DataFrame) -> bool:
    formulations = {variant.settings["formulation.name"] for variant in variants}
    is_headline = evaluations["evaluation_id"].isin([variant.settings["evaluation_ids"][0] for variant in variants])
    return len(formulations) > 1 or len(set(evaluations[is_headline].get("sampler", ()))) > 1


def _seeds_for_open(results: Results, contrasts: Contrasts, width: str) -> dict[Contrast, SeedsNeeded]:
    target = in_contrast_units(results.metric, width)
    headlines = filter(None, (each.headlines.get(results.metric.name) for each in contrasts.comparisons))
    return {
        each: seeds_needed(each.estimate, target, each.shared_error)
        for each in headlines
        if each.finding == "open" and each.estimate.n > 1 and each.estimate.half_width > target
    }


def compute_findings(
    results: Results,
    contrasts: Contrasts,
    only: Collection[str] | None = None,
    probes: pd.DataFrame | None = None,
    within: str | None = None,
    outside: Sequence[OutsideRow] = (),
) -> Findings:
    """The findings of a sweep.

    `only` names the variants to show, if not all, `probes` is the table of curves, and `within` the width of `until`.
    """
    metric = results.metric
    gen_ppl = metric if metric.rewards_repetition else AT_MATCHED_ENTROPY.get(metric, GEN_PPL)
    sampler_metric = metric if metric == TRANSITION_KL else gen_ppl
    further = [each for each in results.further_metrics.values() if AT_MATCHED_ENTROPY.get(each, gen_ppl) == gen_ppl]
    measurements = {name: results.measurement(name) for name in results.variants}
    by_evaluation = {name: results.measurements(name, each.step) for name, each in measurements.items()}

    shown = {name: variant for name, variant in results.variants.items() if only is None or name in only}
    compared = [name for name in results.compared if name in shown]
    comparisons = [each for each in contrasts.comparisons if each.comparison.weights.keys() <= shown.keys()]
    total_first = sorted(comparisons, key=lambda each: each.comparison.family != "total")
    every_series = size_series(results, contrasts.comparisons)
    shown_series = [series for series in every_series if all(each in comparisons for each in series.members)]
    trends = fit_trends(every_series, list(results.metrics.values()))
    multipliers = [each for each in compute_multipliers(results, contrasts.comparisons) if each.result in comparisons]
    for_the_rule = _seeds_for_open(results, contrasts, within) if within else {}
    curves = probe_curves(results.variants, probes)
    curve_contrasts = {each: contrast_curves(each, results.variants, curves) for each in total_first}
    return Findings(
        metric=metric,
        gen_ppl=gen_ppl,
        sampler_metric=sampler_metric,
        further_metrics=further,
        interval=results.interval,
        margin=results.margin,
        asked_step=results.asked_step,
        unreached_steps=results.unreached_steps,
        runs=results.runs,
        evaluations=results.evaluations,
        variants=results.variants,
        measurements=measurements,
        by_evaluation=by_evaluation,
        history={
            name: [results.measurement(name, step) for step in sorted(steps)]
            for name, steps in results.evaluated_steps.items()
        },
        all_comparisons=contrasts.comparisons,
        grid_choices=contrasts.grid_choices,
        searches=results.searches,
        wanted_width=within if within and for_the_rule else results.margin,
        seeds_for_open=for_the_rule or _seeds_for_open(results, contrasts, results.margin),
        unusual=_unusual(results, contrasts.comparisons),
        curves=curves,
        shown=list(shown),
        compared=compared,
        likelihood=likelihood_for(shown.values()),
        samples_in_several_ways=_sample_in_several_ways(list(shown.values()), results.evaluations),
        comparisons=total_first,
        headlines=[each.headlines[metric.name] for each in total_first if metric.name in each.headlines],
        contrasts=[contrast for each in comparisons for contrast in each.contrasts],
        ladders=compute_ladders(results, comparisons, shown),
        size_series=shown_series,
        trends=[trend for trend in trends if trend.series in shown_series],
        multipliers=sorted(multipliers, key=lambda each: each.result.comparison.family != "total"),
        quality=_listing(
            results, [each for name in compared for each in _where_read(results, name, comparisons)], further
        ),
        extended=_listing(results, [measurements[name] for name in results.extended if name in shown], further),
        sampler_differences=dict(
            each for name in compared for each in _sampler_differences(by_evaluation[name], sampler_metric)
        ),
        frontiers={
            name: compute_frontier(measurements[name], by_evaluation[name], gen_ppl)
            for name in shown
            if measurements[name].seeds
        },
        interactions=compute_interactions(results, [each.comparison for each in comparisons], sampler_metric),
        curve_contrasts=curve_contrasts,
        evidence={
            each.headlines[metric.name]: evidence_for(each, metric, gen_ppl, contrasted, results.margin)
            for each, contrasted in curve_contrasts.items()
            if metric.name in each.headlines and each.headlines[metric.name].finding in ("lower", "higher")
        },
        validation=compute_validation(shown.values(), curves),
        outside=outside,
    )
