"""The tables of controls, metrics and extended runs."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from langdit.analysis import formatting, published
from langdit.analysis.alignment import tokenizers_forbid
from langdit.analysis.cells import (
    PUBLISHED_COLUMN,
    VERDICTS_NOTE,
    against_published,
    headline_row,
    protocol_notes,
    sampling_cost,
    sampling_cost_notes,
    seed_count,
)
from langdit.analysis.ladder import ladder_tables
from langdit.analysis.measures import further_notes, gen_ppl_of, measures_table, sampling_table, shown_further
from langdit.analysis.study import Reading, Study
from langdit.analysis.table import Table
from langdit.spec.metrics import ENTROPY, LIKELIHOOD, METRICS, REFERENCES
from langdit.spec.sweep import Comparison, pair
from langdit.text import MISSING

_FAMILY_TITLES = {
    "removal": "Removals: the full model with one change undone",
    "factorial": "Effects and interactions: on minus off, averaged over the other factors",
    "control": "Controls",
    "tuned": "Each variant at its best grid value",
}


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
            name = f"({kind} text, as for {group['variant']})" if len(groups) > 1 else f"({kind} text)"
            known = [metric for metric in study.metrics.values() if f"{kind}_{metric.name}" in group]
            shown = {metric.label: formatting.number(metric, group[f"{kind}_{metric.name}"]) for metric in known}
            rows.append({"Variant": name, **shown})
    return rows


def _figures(study: Study, reading: Reading) -> dict[str, str]:
    error, nelbo_error = (reading.mean(f"{metric.name}_se") for metric in (gen_ppl_of(study), LIKELIHOOD))
    row, seeds = {}, reading.estimate(study.metric).n
    for metric in (*METRICS.values(), *shown_further(study)):
        result = reading.estimate(metric)
        shown = formatting.level(metric, result, interval=metric in (study.metric, LIKELIHOOD, *study.further_metrics))
        fewer = f" ({result.n} of {seeds} seeds)" if 0 < result.n < seeds else ""
        row[metric.label] = shown + fewer if result.n or metric.stage != "bounds" else ""
    return row | {
        "Sampling error": MISSING if math.isnan(error) else f"±{error:.1%}",
        "NELBO error": "" if math.isnan(nelbo_error) else f"±{nelbo_error:.3f}",
    }


def _metric_notes(study: Study, readings: list[Reading]) -> list[str]:
    notes = list(further_notes(study, readings))
    if exact := [each.variant for each in readings if not math.isnan(each.mean(f"{LIKELIHOOD.name}_exact"))]:
        notes.append(
            f"For {', '.join(exact)}, {LIKELIHOOD.label} is the exact likelihood. For diffusion it is a bound."
        )
    return [_SAMPLING_ERROR, *notes]


_SAMPLING_ERROR = (
    "Entropy and NELBO are in nats a token. The errors are the standard errors of one evaluation's GenPPL and NELBO; "
    "they are not part of the intervals over seeds."
)


def quality_table(study: Study) -> Table:
    readings = [study.reading(name) for name in study.matched]
    rows = [
        {
            "Variant": reading.variant,
            "Step": f"{reading.step:,}",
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


def _why_not(study: Study, steps: Mapping[str, int] | None) -> str:
    if steps is None:
        return "no common step"
    if any(step not in study.steps_of(name) for name, step in steps.items()):
        return "a final step is not evaluated"
    if tokenizers_forbid(study, steps, study.metric):
        return "the tokenizers differ"
    evaluated = all(len(study.reading(name, step).rows) for name, step in steps.items())
    return "no common protocol or seed" if evaluated else "runs missing"


def _both_costs(row: Mapping[Any, Any]) -> dict[str, str]:
    columns = {"Calls": ("calls", formatting.calls), "Sampling FLOPs": ("sampling_flops", formatting.flops)}
    return {title: f"{show(row[key])} vs {show(row[f'baseline_{key}'])}" for title, (key, show) in columns.items()}


def _contrast_row(study: Study, contrasts: pd.DataFrame, comparison: Comparison) -> dict[str, str]:
    row = headline_row(study, contrasts, comparison)
    steps = study.steps_for(comparison)
    named = (
        {"Term": comparison.variant}
        if comparison.factors
        else {"Variant": comparison.variant, "Against": comparison.baseline}
    )
    return named | {
        "Step": " vs ".join(f"{step:,}" for step in dict.fromkeys((steps or {}).values())) or MISSING,
        "Seeds": str(row["n"] if row else 0),
        study.metric.label: formatting.contrast(study.metric, row),
        "p (Holm)": formatting.p_value(row["p_holm"]) if row else MISSING,
        "Verdict": formatting.verdict(row) if row else _why_not(study, steps),
        **{
            metric.label: formatting.contrast(metric, headline_row(study, contrasts, comparison, metric))
            for metric in (LIKELIHOOD, *shown_further(study))
        },
        **(_both_costs(row) if row and study.samples_in_several_ways and not comparison.factors else {}),
        "Flag": row["flag"] if row else "",
    }


def family_tables(study: Study, contrasts: pd.DataFrame) -> Iterator[Table]:
    tuned = contrasts[contrasts["family"] == "tuned"].drop_duplicates(["variant", "baseline"]).to_dict("records")
    extra = [
        pair("tuned", row["variant"], row["baseline"], final_steps=row["step"] != row["baseline_step"]) for row in tuned
    ]
    for family, title in _FAMILY_TITLES.items():
        members = [comparison for comparison in (*study.comparisons, *extra) if comparison.family == family]
        if members:
            changes = dict.fromkeys(member.variant for member in members if family == "control")
            notes = [f"{name} is {study.variants[name]['change']}." for name in changes]
            name = {"removal": "removals", "factorial": "effects", "control": "controls"}.get(family, family)
            yield Table(
                name,
                title,
                [_contrast_row(study, contrasts, member) for member in members],
                [*notes, *sampling_cost_notes(study), VERDICTS_NOTE],
            )


def best_table(study: Study) -> Table:
    rows = []
    for base, name in study.best_by_nelbo().items():
        reading = study.reading(name)
        figures = {
            metric.label: formatting.level(metric, reading.estimate(metric)) for metric in (LIKELIHOOD, study.metric)
        }
        rows.append(
            {
                "Variant": base,
                "Best value": study.variants[name]["grid"],
                "Step": f"{reading.step:,}",
                "Seeds": seed_count(study, reading),
                **figures,
            }
        )
    return Table(
        "best", "Each variant's best grid value, by held-out NELBO", rows, ["GenPPL plays no part in the choice."]
    )


def extended_table(study: Study) -> Table:
    """Table 3: runs of different lengths and schedules, side by side and never contrasted."""
    rows, headlines = [], []
    left_out = [metric.label for metric in study.metrics.values() if not metric.contrasted]
    for name in study.extended:
        variant, step = study.variants[name], study.step_of(name)
        continued = pd.notna(variant["parent_variant"])
        headlines.append(study.reading(name))
        for reading in study.readings(name, step) or headlines[-1:]:
            nfe, temperature, calls = (reading.mean(column) for column in ("nfe", "temperature", "denoiser_calls"))
            as_published = temperature == 1 and not reading.rows["prompt_tokens"].any()
            figure, comparable = published.extended_figure(variant, step, nfe) if as_published else (None, False)
            rows.append(
                {
                    "Variant": name,
                    "Continues": f"{variant['parent_variant']} at {int(variant['train.continue_from.step']):,}"
                    if continued
                    else "",
                    "Step": f"{step:,}",
                    "Planned": f"{variant['train.steps']:,}",
                    "NFE": MISSING if math.isnan(nfe) else f"{nfe:,.0f}",
                    "Calls": formatting.calls(calls),
                    "Sampler": reading.setting("sampler")
                    if len(reading.rows) and len(variant.get("eval.sampler", ()))
                    else "",
                    "Temperature": f"{temperature:g}" if len(variant["eval.temperature"]) > 1 else "",
                    "Seeds": seed_count(study, reading),
                    **{title: shown for title, shown in _figures(study, reading).items() if title not in left_out},
                    **against_published(reading, figure, comparable),
                }
            )
    references = [{k: v for k, v in row.items() if k not in left_out} for row in _reference_rows(study, headlines)]
    notes = ["These runs differ in length and schedule, so they are not matched comparisons. Calls are the denoiser's."]
    if any(row.get(PUBLISHED_COLUMN) for row in rows):
        notes.append(
            "Published: the paper's extended runs (steps 660,000 and 520,000) at 128 and 1,024 denoising steps, "
            "from one seed. They are compared with ours only at paper scale."
        )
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
    return [table for table in found if table.rows]
