"""The tables of controls, metrics and extended runs."""

import math
from collections.abc import Iterator

import pandas as pd

from langdit.registry.metrics import ENTROPY, LIKELIHOOD, METRICS, REFERENCES
from langdit.report import cells, formatting, published
from langdit.report.cells import protocol_notes, sampling_cost, sampling_cost_notes, seed_count
from langdit.report.ladder import ladder_tables
from langdit.report.table import Table
from langdit.stats.alignment import likelihood_for, why_incomparable
from langdit.stats.best import choices
from langdit.stats.comparisons import all_comparisons
from langdit.stats.contrasts import Row, headline_row, shown
from langdit.stats.measures import further_notes, gen_ppl_of, measures_table, sampling_table, shown_further
from langdit.stats.results import Reading, Study
from langdit.sweep.comparison import Comparison
from langdit.text import MISSING, listed

_FAMILY_TABLES = {
    "removal": ("removals", "Removals: the full model with one change undone"),
    "factorial": ("effects", "Effects and interactions: on minus off, averaged over the other factors"),
    "control": ("controls", "Controls"),
    "tuned": ("tuned", "Each variant at its best grid value"),
    "final": ("final", "Variants of different lengths, each at the end of its own training"),
}
"""By family, the table's name and title."""


def _reference_rows(study: Study, readings: list[Reading]) -> list[dict[str, str]]:
    evaluated = [reading.rows for reading in readings if len(reading.rows)]
    if not evaluated:
        return []
    # Runs on another corpus or under another protocol have references of their own, named after the first of them.
    apart = ["scorer", "protocol", "samples", "eval_seed", "prompt_tokens", f"real_{ENTROPY.name}"]
    groups, rows = (
        pd.concat(evaluated).groupby(apart, sort=False, dropna=False).first().reset_index().to_dict("records"),
        [],
    )
    for group in groups:
        for kind in REFERENCES:
            name = f"({kind} text, as for {study.label(group['variant'])})" if len(groups) > 1 else f"({kind} text)"
            known = [metric for metric in study.metrics.values() if f"{kind}_{metric.name}" in group]
            figures = {metric.label: formatting.number(metric, group[f"{kind}_{metric.name}"]) for metric in known}
            rows.append({"Variant": name, **figures})
    return rows


def _figures(study: Study, reading: Reading) -> dict[str, str]:
    error, nelbo_error = (reading.mean(f"{metric.name}_se") for metric in (gen_ppl_of(study), LIKELIHOOD))
    with_interval = (study.metric, likelihood_for(study, study.variants), *study.further_metrics)
    row, seeds = {}, reading.estimate(study.metric).n
    for metric in (*METRICS.values(), *shown_further(study)):
        result = reading.estimate(metric)
        text = formatting.level(metric, result, interval=metric in with_interval)
        row[metric.label] = text + cells.own_seeds(result.n, seeds) if result.n or metric.stage != "bounds" else ""
    return row | {
        "Sampling error": MISSING if math.isnan(error) else f"±{error:.1%}",
        "NELBO error": "" if math.isnan(nelbo_error) else f"±{nelbo_error:.3f}",
    }


def _metric_notes(study: Study, readings: list[Reading]) -> list[str]:
    notes = list(further_notes(study, readings))
    if exact := [
        study.label(each.variant) for each in readings if not math.isnan(each.mean(f"{LIKELIHOOD.name}_exact"))
    ]:
        notes.append(
            f"For {', '.join(exact)}, {LIKELIHOOD.label} is the exact likelihood. For diffusion it is a bound."
        )
    apart: dict[str, list[str]] = {}
    for metric in (*METRICS.values(), *shown_further(study)):
        measured = [each.variant for each in readings if each.estimate(metric).n]
        if reason := why_incomparable(study, measured, metric):
            apart.setdefault(reason, []).append(metric.label)
    notes += [f"{listed(labels)} cannot be compared between rows where {why}." for why, labels in apart.items()]
    return ["Entropy and NELBO are in nats a token.", ERRORS_NOTE, *notes]


ERRORS_NOTE = "The errors are the standard errors of one evaluation, and are not part of the intervals over seeds."


def quality_table(study: Study) -> Table:
    """A variant has a row for each step at which a comparison reads it."""
    read_at = {name: {study.step_of(name)} for name in study.matched}
    for comparison in all_comparisons(study):
        for name, step in (study.steps_for(comparison) or {}).items():
            read_at[name] |= {step} & study.steps_of(name)
    readings = [study.reading(name, step) for name, steps in read_at.items() for step in sorted(steps)]
    rows = [
        {
            "Variant": study.label(reading.variant),
            "Step": cells.step_text(study, {reading.variant: reading.step}),
            "Seeds": seed_count(study, reading),
            **_figures(study, reading),
            **sampling_cost(study, reading),
        }
        for reading in readings
    ]
    notes = [*protocol_notes(study, readings), *_metric_notes(study, readings), *sampling_cost_notes(study)]
    return Table(
        "quality",
        "Every metric, with real and shuffled text for reference",
        rows + _reference_rows(study, readings),
        notes,
    )


def _both_costs(row: Row) -> dict[str, str]:
    columns = {"Calls": ("calls", formatting.calls), "Sampling FLOPs": ("sampling_flops", formatting.flops)}
    return {title: f"{show(row[key])} vs {show(row[f'baseline_{key}'])}" for title, (key, show) in columns.items()}


def _contrast_row(study: Study, contrasts: pd.DataFrame, comparison: Comparison) -> dict[str, str]:
    row = headline_row(study, contrasts, comparison)
    seeds, beside = row["n"] if row else 0, {}
    for metric in (likelihood_for(study, study.variants), *shown_further(study)):
        other = headline_row(study, contrasts, comparison, metric)
        beside[metric.label] = cells.contrast(metric, other) + cells.own_seeds(other["n"] if other else 0, seeds)
    named = (
        {"Term": comparison.variant}
        if comparison.factors
        else {"Variant": study.label(comparison.variant), "Against": study.label(comparison.baseline)}
    )
    return named | {
        "Step": cells.step_text(study, study.steps_for(comparison)),
        "Seeds": cells.seeds_of(study, comparison.weights, seeds),
        study.metric.label: cells.contrast(study.metric, row),
        "p (Holm)": formatting.p_value(shown(row).p) if row else MISSING,
        "Verdict": cells.verdict(study.metric, row) if row else cells.why_no_contrast(study, comparison, study.metric),
        "Needs": cells.needs(row),
        **beside,
        **(_both_costs(row) if row and study.samples_in_several_ways and not comparison.factors else {}),
        "Flag": row["flag"] if row else "",
    }


def family_tables(study: Study, contrasts: pd.DataFrame) -> Iterator[Table]:
    comparisons = all_comparisons(study)
    for family, (name, title) in _FAMILY_TABLES.items():
        if members := [comparison for comparison in comparisons if comparison.family == family]:
            controls = dict.fromkeys(member.variant for member in members if family == "control")
            notes = [f"{study.label(each)} is {study.variants[each]['change']}." for each in controls]
            notes += sampling_cost_notes(study)
            notes += cells.findings_notes(study, (headline_row(study, contrasts, each) for each in members))
            yield Table(name, title, [_contrast_row(study, contrasts, member) for member in members], notes)


def best_table(study: Study) -> Table:
    rows = []
    for choice in choices(study):
        grid = study.whole.variants[choice.best or choice.candidates[0]]["grid"]
        named = {"Variant": study.label(choice.best or choice.candidates[0]).removesuffix(f",{grid}")}
        if study.variants.keys().isdisjoint(choice.candidates):
            continue
        if choice.best:
            reading = study.whole.reading(choice.best)
            rows.append(
                named
                | {"Best value": grid, "Step": f"{reading.step:,}", "Seeds": seed_count(study, reading)}
                | {each.label: formatting.level(each, reading.estimate(each)) for each in (choice.metric, study.metric)}
            )
        elif choice.obstacle:
            rows.append(named | {"Best value": f"none: {choice.obstacle}"})
    note = "GenPPL plays no part in the choice. Where the tokenizers differ, it goes by the NELBO a byte."
    return Table("best", "Each variant's best grid value, by held-out NELBO", rows, [note])


def _parent_of(study: Study, name: str) -> str:
    parent, step = (study.variants[name].get(key) for key in ("parent_variant", "train.continue_from.step"))
    return f"{study.label(parent)} at {int(step):,}" if isinstance(parent, str) and step else ""


def extended_table(study: Study) -> Table:
    """Table 3: runs of different lengths and schedules, side by side and never contrasted."""
    rows, headlines = [], []
    left_out = [metric.label for metric in study.metrics.values() if not metric.contrasted]
    for name in study.extended:
        variant, step = study.variants[name], study.step_of(name)
        headlines.append(study.reading(name))
        for reading in study.readings(name, step) or headlines[-1:]:
            nfe, temperature, calls = (reading.mean(column) for column in ("nfe", "temperature", "denoiser_calls"))
            rows.append(
                {
                    "Variant": study.label(name),
                    "Continues": _parent_of(study, name),
                    "Step": f"{step:,}",
                    "Planned": f"{variant['train.steps']:,}",
                    "NFE": MISSING if math.isnan(nfe) else f"{nfe:,.0f}",
                    "Calls": formatting.calls(calls),
                    "Sampler": reading.setting("sampler")
                    if len(reading.rows) and len(variant.get("eval.sampler", ()))
                    else "",
                    "Temperature": f"{temperature:g}" if len(variant["eval.temperature"]) > 1 else "",
                    "Seeds": seed_count(study, reading),
                    **{title: text for title, text in _figures(study, reading).items() if title not in left_out},
                    **published.beside(study, reading),
                }
            )
    references = [{k: v for k, v in row.items() if k not in left_out} for row in _reference_rows(study, headlines)]
    notes = ["These runs differ in length and schedule, so they are not matched comparisons. Calls are the denoiser's."]
    if any(published.COLUMN in row for row in rows):
        notes.append(published.NOTE)
    return Table(
        "table3",
        "Extended runs",
        rows + references,
        [
            *notes,
            *(f"First row of each: {note}" for note in protocol_notes(study, headlines)),
            *_metric_notes(study, headlines),
        ],
    )


def result_tables(study: Study, contrasts: pd.DataFrame) -> list[Table]:
    found = [
        *ladder_tables(study, contrasts),
        *family_tables(study, contrasts),
        measures_table(study, contrasts),
        best_table(study),
        extended_table(study),
        quality_table(study),
        sampling_table(study),
    ]
    return [table for table in (*found, published.table_apart(study, found)) if table.rows]
