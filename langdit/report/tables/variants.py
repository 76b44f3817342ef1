"""The tables that have a row for each variant, or for each way in which one was evaluated."""

import math
from collections.abc import Iterator, Sequence

import pandas as pd

from langdit.registry.metrics import ENTROPY, LIKELIHOOD, METRICS, REFERENCES, TRANSITION_KL, Metric
from langdit.report import formatting, wording
from langdit.report.tables import notes, outside, published
from langdit.report.tables.table import Table
from langdit.stats.findings import Findings, Listing
from langdit.stats.results import Measurement
from langdit.text import MISSING, listed

UNITS_NOTE = "Entropy and NELBO are in nats a token."
ERRORS_NOTE = "The errors are the standard errors of one evaluation, and are not added to the intervals over seeds."


def _seeds(findings: Findings, measurement: Measurement, metric: Metric) -> str:
    return wording.seeds_text(findings, [measurement.variant.name], measurement.estimates[metric.name].n)


def sampling_cost(findings: Findings, measurement: Measurement) -> dict[str, str]:
    """The cells of what a sample costs, where equal `nfe` does not mean equal cost."""
    if not findings.samples_in_several_ways:
        return {}
    mean = measurement.mean
    return {
        "Calls": formatting.calls(mean["denoiser_calls"]),
        "Sampling FLOPs": formatting.flops(mean["sampling_flops"]),
    }


def _reference_rows(findings: Findings, listing: Listing, metrics: Sequence[Metric]) -> Iterator[dict[str, str]]:
    evaluated = [measurement.rows for measurement in listing.measurements if measurement.seeds]
    if not evaluated:
        return
    # Runs on another corpus or under other `eval` settings have references of their own, named after the first of them.
    apart = ["scorer", "protocol", "samples", "eval_seed", "prompt_tokens", f"real_{ENTROPY.name}"]
    groups = pd.concat(evaluated).groupby(apart, sort=False, dropna=False).first().reset_index().to_dict("records")
    for group in groups:
        for kind in REFERENCES:
            name = f"({kind} text, as for {findings.label(group['variant'])})" if len(groups) > 1 else f"({kind} text)"
            known = [metric for metric in metrics if f"{kind}_{metric.name}" in group]
            yield {"Variant": name} | {
                each.label: formatting.number(each, group[f"{kind}_{each.name}"]) for each in known
            }


def _perfect_row(measurement: Measurement, metrics: Sequence[Metric]) -> dict[str, str]:
    """The figures of a chain's perfect denoiser in the place of a variant's network, if it has any."""
    levels = {metric: level for metric in metrics if (level := measurement.perfect(metric)).n}
    cells = {metric.label: formatting.level(metric, level, interval=False) for metric, level in levels.items()}
    return cells and {"Variant": f"(perfect denoiser, as {measurement.variant.label})"} | cells


def _metric_cells(findings: Findings, measurement: Measurement, metrics: Sequence[Metric]) -> dict[str, str]:
    with_interval = (findings.metric, findings.likelihood, *findings.further_metrics)
    seeds = measurement.estimates[findings.metric.name].n
    row = {}
    for metric in metrics:
        level = measurement.estimates[metric.name]
        text = formatting.level(metric, level, interval=metric in with_interval) + wording.own_seeds(level.n, seeds)
        row[metric.label] = text if level.n or metric.stage != "bounds" else ""
    sampling_error = measurement.mean[f"{findings.gen_ppl.name}_se"]
    kl_error = measurement.mean[f"{TRANSITION_KL.name}_se"]
    nelbo_error = measurement.mean[f"{LIKELIHOOD.name}_se"]
    row["Sampling error"] = MISSING if math.isnan(sampling_error) else f"±{sampling_error:.1%}"
    row["KL error"] = "" if math.isnan(kl_error) else f"±{kl_error:.3f}"
    row["NELBO error"] = "" if math.isnan(nelbo_error) else f"±{nelbo_error:.3f}"
    return row


def _metric_notes(findings: Findings, listing: Listing) -> Iterator[str]:
    yield UNITS_NOTE
    yield ERRORS_NOTE
    yield from outside.notes(findings)
    yield from notes.on_further_metrics(findings, listing.measurements)
    yield from notes.on_chain(listing.measurements)
    exact = [each.variant.label for each in listing.measurements if not math.isnan(each.mean["nelbo_exact"])]
    if exact:
        yield f"For {', '.join(exact)}, {LIKELIHOOD.label} is the exact likelihood. For diffusion it is a bound."
    for obstacle in dict.fromkeys(listing.obstacles.values()):
        labels = [metric.label for metric, own in listing.obstacles.items() if own == obstacle]
        yield f"{listed(labels)} cannot be compared between rows where {wording.OBSTACLES[obstacle]}."


def quality_table(findings: Findings) -> Table:
    """Every metric of each variant, at each step at which a comparison reads it."""
    listing = findings.quality
    metrics = [*METRICS.values(), *findings.further_metrics]
    rows = [
        {
            "Variant": measurement.variant.label,
            "Step": wording.step_text(findings, {measurement.variant.name: measurement.step}),
            "Seeds": _seeds(findings, measurement, findings.metric),
            **_metric_cells(findings, measurement, metrics),
            **sampling_cost(findings, measurement),
        }
        for measurement in listing.measurements
    ]
    rows += outside.rows(findings, metrics)
    rows += [_perfect_row(each, metrics) for each in listing.perfect]
    rows += _reference_rows(findings, listing, metrics)
    remarks = [*notes.on_evaluations(listing.measurements), *_metric_notes(findings, listing)]
    if len(listing.perfect) < sum(each.perfect(TRANSITION_KL).n > 0 for each in listing.measurements):
        margin = formatting.amount(TRANSITION_KL, findings.margin)
        remarks.append(
            f"A perfect denoiser's row also stands for those that sample alike and are within ±{margin} of its KL."
        )
    remarks += notes.on_sampling_cost(findings)
    return Table("quality", "Every metric, with real and shuffled text for reference", rows, remarks)


def _extended_row(findings: Findings, measurement: Measurement, metrics: Sequence[Metric]) -> dict[str, str]:
    variant = measurement.variant
    settings = variant.settings
    start = settings.get("train.continue_from.step")
    return {
        "Variant": variant.label,
        "Continues": f"{findings.label(variant.parent)} at {int(start):,}" if variant.parent and start else "",
        "Step": f"{measurement.step:,}",
        "Planned": f"{variant.train_steps:,}",
        "NFE": f"{measurement.mean['nfe']:,.0f}" if measurement.seeds else MISSING,
        "Calls": formatting.calls(measurement.mean["denoiser_calls"]),
        "Sampler": measurement.settings.get("sampler", "") if len(settings.get("eval.sampler", ())) else "",
        "Temperature": f"{measurement.mean['temperature']:g}" if len(settings["eval.temperature"]) > 1 else "",
        "Seeds": _seeds(findings, measurement, findings.metric),
        **_metric_cells(findings, measurement, metrics),
        **published.published_cells(measurement),
    }


def extended_table(findings: Findings) -> Table:
    """Table 3: runs of different lengths and schedules, side by side and never contrasted."""
    listing = findings.extended
    metrics = [metric for metric in (*METRICS.values(), *findings.further_metrics) if metric.contrasted]
    rows: list[dict[str, str]] = []
    for headline in listing.measurements:
        measurements = findings.by_evaluation[headline.variant.name] or [headline]
        for measurement in measurements:
            rows += filter(None, [_extended_row(findings, measurement, metrics), _perfect_row(measurement, metrics)])
    rows += outside.rows(findings, metrics) if rows else ()
    rows += _reference_rows(findings, listing, metrics)
    remarks = ["These runs differ in length and schedule, so they are not contrasted. Calls are the denoiser's."]
    if any(published.COLUMN in row for row in rows):
        remarks.append(published.NOTE)
    remarks += [f"First row of each: {note}" for note in notes.on_evaluations(listing.measurements)]
    remarks += _metric_notes(findings, listing)
    return Table("table3", "Extended runs", rows, remarks)


def best_table(findings: Findings) -> Table:
    """Each variant's best grid value."""
    rows = []
    for choice in findings.grid_choices:
        if set(findings.shown).isdisjoint(choice.candidates):
            continue
        variant = findings.variants[choice.best or choice.candidates[0]]
        row = {"Variant": variant.label.removesuffix(f",{variant.grid}")}
        if choice.best:
            best = findings.measurements[choice.best]
            row |= {
                "Best value": variant.grid,
                "Step": f"{best.step:,}",
                "Seeds": _seeds(findings, best, findings.metric),
            }
            for metric in (choice.metric, findings.metric):
                row[metric.label] = formatting.level(metric, best.estimates[metric.name])
            rows.append(row)
        elif choice.obstacle:
            rows.append(row | {"Best value": f"none: {wording.OBSTACLES[choice.obstacle]}"})
    note = (
        "The choice rests on the seeds that all values have, and GenPPL plays no part in it. Where the tokenizers "
        "differ, it goes by the NELBO a byte."
    )
    return Table("best", "Each variant's best grid value, by held-out NELBO", rows, [note])


def _sampling_row(findings: Findings, measurement: Measurement, first_sampler: str) -> dict[str, str]:
    metric = findings.sampler_metric
    level = measurement.estimates[metric.name]
    against_first = "" if measurement.settings["sampler"] == first_sampler else "none at equal calls"
    if difference := findings.sampler_differences.get(measurement):
        against_first = formatting.change(metric, difference) + wording.own_seeds(difference.n, level.n)
    others = [
        each for each in (findings.gen_ppl, ENTROPY, *findings.further_metrics) if each.of_text and each != metric
    ]
    perfect = measurement.perfect(TRANSITION_KL)
    return {
        "Variant": measurement.variant.label,
        "Step": wording.step_text(findings, {measurement.variant.name: measurement.step}),
        "Calls": formatting.calls(measurement.mean["denoiser_calls"]),
        "Temperature": f"{measurement.settings['temperature']:g}",
        "Sampler": measurement.settings["sampler"],
        "Seeds": _seeds(findings, measurement, metric),
        metric.label: formatting.level(metric, level),
        "Vs first sampler": against_first,
        **{each.label: formatting.level(each, measurement.estimates[each.name], interval=False) for each in others},
        "Perfect denoiser's KL": formatting.level(TRANSITION_KL, perfect, interval=False) if perfect.n else "",
    }


def sampling_table(findings: Findings) -> Table:
    """The variants that are sampled in several ways, with the ways at equal calls together."""
    rows = []
    for name in findings.compared:
        measurements = findings.by_evaluation[name]
        if len(measurements) > 1:
            by_calls = sorted(measurements, key=lambda each: each.calls_and_temperature)
            rows += [_sampling_row(findings, each, measurements[0].settings["sampler"]) for each in by_calls]
    note = "Calls are the denoiser's. Samplers are compared at equal calls, by seed, and without a correction."
    return Table("sampling", "Samplers, calls and temperatures", rows, [note])
