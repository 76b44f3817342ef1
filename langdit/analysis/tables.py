"""The tables of results."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from langdit.analysis import formatting, published
from langdit.analysis.contrasts import contrast_frame, paired
from langdit.analysis.frames import Tables
from langdit.analysis.study import LOGARITHMIC, METRIC_NAMES, PROTOCOL_COLUMNS, Reading, Study
from langdit.analysis.table import Table
from langdit.errors import InputError, suggest
from langdit.spec.sweep import Comparison, ladder_comparisons, pair
from langdit.text import MISSING

_VERDICTS = (
    "Brackets are 95% t intervals over seeds, paired by seed for differences, and not adjusted. Verdicts use Holm's "
    "correction within the family; an unresolved one gives the seeds for 80% power at the observed effect."
)
_PUBLISHED = "Published (GenPPL/token)"
_FAMILY_TITLES = {
    "removal": "Removals: the full model with one change undone",
    "factorial": "Effects and interactions: on minus off, averaged over the other factors",
    "control": "Controls",
    "tuned": "Each variant at its best grid value",
}


def protocol_line(reading: Reading) -> str:
    if reading.rows.empty:
        return ""
    row = reading.rows.iloc[0]
    weighted = ", weighted self-conditioning" if row["self_cond"] == "weighted" else ""
    scorer = f"a local scorer ({row['scorer'][7:15]})" if row["scorer"].startswith("sha256:") else row["scorer"]
    return (
        f"{row['samples']:,} samples, {row['nfe']} denoising steps, temperature {row['temperature']:g}{weighted}, "
        f"scored by {scorer} under the {row['protocol']} protocol"
    )


def _protocol_notes(readings: list[Reading]) -> list[str]:
    """One line, or where variants are evaluated differently, one for each group of them."""
    groups: dict[str, list[str]] = {}
    for reading in readings:
        if line := protocol_line(reading):
            groups.setdefault(line, []).append(reading.variant)
    return [f"{', '.join(names)}: {line}." if len(groups) > 1 else f"{line}." for line, names in groups.items()]


def _seeds(study: Study, reading: Reading) -> str:
    have, wanted = reading.estimate(study.metric).n, int((study.runs["variant"] == reading.variant).sum())
    return str(have) if have == wanted else f"{have} of {wanted}"


def _headline_row(
    study: Study, contrasts: pd.DataFrame, comparison: Comparison, metric: str | None = None
) -> Mapping[Any, Any] | None:
    wanted = {"family": comparison.family, "variant": comparison.variant, "baseline": comparison.baseline}
    found = contrasts[
        (contrasts[list(wanted)] == pd.Series(wanted)).all(axis=1) & (contrasts["metric"] == (metric or study.metric))
    ]
    return next(iter(found[found["headline"].astype(bool)].to_dict("records")), None)


def _against_published(reading: Reading, figure: float | None, comparable: bool) -> dict[str, str]:
    ours = reading.estimate("gen_ppl")
    compared = figure and comparable and ours.n
    return {
        _PUBLISHED: f"{figure:.2f}" if figure else "",
        "Ours vs published": f"{math.exp(ours.mean) / figure - 1:+.1%}" if figure and compared else "",
    }


def _total(study: Study, reading: Reading, first: Reading) -> str:
    sides = {each.variant: each for each in (reading, first)}
    protocols = {tuple(each.rows[PROTOCOL_COLUMNS].iloc[0]) if len(each.rows) else None for each in sides.values()}
    if None in protocols or len(protocols) > 1:
        return MISSING
    return formatting.change(study.metric, paired(pair("total", *sides).weights, sides, study.metric))


def _table_4(study: Study, contrasts: pd.DataFrame, grid: str, rungs: list[str]) -> Table:
    at = study.steps[grid]
    contrasts = contrasts[contrasts["step"] == at]
    readings = [study.reading(rung, at) for rung in rungs]
    at_paper_scale = all(published.is_paper_scale(study.variants[rung]) for rung in rungs)
    paper_step = at if at_paper_scale and at in published.LADDER else published.TABLE_4_STEP
    rows = []
    for before, reading in zip([None, *rungs], readings, strict=False):
        rung, variant = reading.variant, study.variants[reading.variant]
        step = _headline_row(study, contrasts, pair("ladder", rung, before)) if before else None
        figure = published.LADDER[paper_step].get(published.paper_rung(variant) or 0)
        same_sampler = (variant["eval.nfe"][0], variant["eval.temperature"][0]) == (128, 1)
        rows.append(
            {
                "Rung": variant["base_variant"],
                "Change": variant["change"],
                "Parameters": f"{variant['parameters']:,}",
                "Seeds": _seeds(study, reading),
                METRIC_NAMES[study.metric]: formatting.level(study.metric, reading.estimate(study.metric)),
                "Vs rung before": formatting.contrast(step) if before else "",
                "Verdict": formatting.verdict(step) if before else "",
                "Total": _total(study, reading, readings[0]) if before else "",
                "Entropy": formatting.level("entropy", reading.estimate("entropy"), interval=False),
                **_against_published(reading, figure, at_paper_scale and same_sampler and at == paper_step),
            }
        )
    notes = [*_protocol_notes(readings), _VERDICTS]
    if overall := _headline_row(study, contrasts, pair("total", rungs[-1], rungs[0])):
        notes.insert(
            0, f"{rungs[-1]} against {rungs[0]}: {formatting.contrast(overall)}, {formatting.verdict(overall)}."
        )
    flagged = contrasts[
        contrasts["family"].isin(["ladder", "total"]) & (contrasts["grid"] == grid) & contrasts["headline"].astype(bool)
    ]
    for row in flagged[(flagged["metric"] == study.metric) & (flagged["flag"] != "")].to_dict("records"):
        notes.append(f"Flag: the gain of {row['variant']} over {row['baseline']} comes with {row['flag']}.")
    if any(row[_PUBLISHED] for row in rows):
        comparable = "" if at_paper_scale else " It is not comparable with this scale."
        notes.append(f"Published: the paper's 334M model at step {paper_step:,}, from one seed.{comparable}")
    title = f"The ladder at step {at:,}" + (f", {grid}" if grid else "")
    return Table(f"table4-{grid}" if grid else "table4", title, rows, notes)


def ladder_tables(study: Study, contrasts: pd.DataFrame) -> Iterator[Table]:
    """Table 4, for each grid value. Rungs that are there only as baselines of controls make no ladder."""
    only_rungs = all(row["role"] == "rung" for row in study.variants.values())
    if only_rungs or any(comparison.family == "ladder" for comparison in study.comparisons):
        for grid, rungs in study.ladders().items():
            yield _table_4(study, contrasts, grid, rungs)


def _reference_rows(readings: list[Reading]) -> list[dict[str, str]]:
    evaluated = [reading.rows for reading in readings if len(reading.rows)]
    rows = []
    # Runs on another corpus or under another protocol have references of their own, named after the first of them.
    groups = (
        pd.concat(evaluated).drop_duplicates(["evaluation_id", "real_entropy"]).to_dict("records") if evaluated else []
    )
    for group in groups:
        for kind in ("real", "shuffled"):
            name = f"({kind} text, as for {group['variant']})" if len(groups) > 1 else f"({kind} text)"
            known = [metric for metric in METRIC_NAMES if f"{kind}_{metric}" in group]
            shown = {METRIC_NAMES[metric]: formatting.number(metric, group[f"{kind}_{metric}"]) for metric in known}
            rows.append({"Variant": name, **shown})
    return rows


def _figures(study: Study, reading: Reading) -> dict[str, str]:
    error = reading.mean(f"{study.metric if study.metric in LOGARITHMIC else 'gen_ppl'}_se")
    row = {}
    for metric, title in METRIC_NAMES.items():
        result = reading.estimate(metric)
        shown = formatting.level(metric, result, interval=metric in (study.metric, "nelbo"))
        row[title] = shown if result.n or metric != "ode_bound" else ""
    return row | {"Sampling error": MISSING if math.isnan(error) else f"±{error:.1%}"}


_SAMPLING_ERROR = (
    "Entropy and NELBO are in nats a token. Sampling error is the standard error of one evaluation's headline GenPPL; "
    "it is not part of the intervals over seeds."
)


def quality_table(study: Study) -> Table:
    readings = [study.reading(name) for name in study.matched]
    rows = [
        {
            "Variant": reading.variant,
            "Step": f"{reading.step:,}",
            "Seeds": _seeds(study, reading),
            **_figures(study, reading),
        }
        for reading in readings
    ]
    notes = [*_protocol_notes(readings), _SAMPLING_ERROR]
    return Table(
        "quality", "Every metric, with real and shuffled text for reference", rows + _reference_rows(readings), notes
    )


def _why_not(study: Study, steps: Mapping[str, int] | None) -> str:
    if steps is None:
        return "no common step"
    if any(step not in study.steps_of(name) for name, step in steps.items()):
        return "a final step is not evaluated"
    evaluated = all(len(study.reading(name, step).rows) for name, step in steps.items())
    return "no common protocol or seed" if evaluated else "runs missing"


def _contrast_row(study: Study, contrasts: pd.DataFrame, comparison: Comparison) -> dict[str, str]:
    row = _headline_row(study, contrasts, comparison)
    steps = study.steps_for(comparison)
    named = (
        {"Term": comparison.variant}
        if comparison.factors
        else {"Variant": comparison.variant, "Against": comparison.baseline}
    )
    return named | {
        "Step": " vs ".join(f"{step:,}" for step in dict.fromkeys((steps or {}).values())) or MISSING,
        "Seeds": str(row["n"] if row else 0),
        METRIC_NAMES[study.metric]: formatting.contrast(row),
        "p (Holm)": formatting.p_value(row["p_holm"]) if row else MISSING,
        "Verdict": formatting.verdict(row) if row else _why_not(study, steps),
        "NELBO": formatting.contrast(_headline_row(study, contrasts, comparison, "nelbo")),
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
                name, title, [_contrast_row(study, contrasts, member) for member in members], [*notes, _VERDICTS]
            )


def best_table(study: Study) -> Table:
    rows = []
    for base, name in study.best_by_nelbo().items():
        reading = study.reading(name)
        figures = {
            METRIC_NAMES[metric]: formatting.level(metric, reading.estimate(metric))
            for metric in ("nelbo", study.metric)
        }
        rows.append(
            {
                "Variant": base,
                "Best value": study.variants[name]["grid"],
                "Step": f"{reading.step:,}",
                "Seeds": _seeds(study, reading),
                **figures,
            }
        )
    return Table(
        "best", "Each variant's best grid value, by held-out NELBO", rows, ["GenPPL plays no part in the choice."]
    )


def extended_table(study: Study) -> Table:
    """Table 3: runs of different lengths and schedules, side by side and never contrasted."""
    rows, headlines = [], []
    for name in study.extended:
        variant, step = study.variants[name], study.step_of(name)
        continued = pd.notna(variant["parent_variant"])
        headlines.append(study.reading(name))
        for reading in study.readings(name, step).values() or headlines[-1:]:
            nfe, temperature, calls = (reading.mean(column) for column in ("nfe", "temperature", "denoiser_calls"))
            figure, comparable = published.extended_figure(variant, step, nfe) if temperature == 1 else (None, False)
            rows.append(
                {
                    "Variant": name,
                    "Continues": f"{variant['parent_variant']} at {int(variant['train.continue_from.step']):,}"
                    if continued
                    else "",
                    "Step": f"{step:,}",
                    "Planned": f"{variant['train.steps']:,}",
                    "NFE": MISSING if math.isnan(nfe) else f"{nfe:,.0f}",
                    "Calls": MISSING if math.isnan(calls) else f"{calls:,.0f}",
                    "Temperature": f"{temperature:g}" if len(variant["eval.temperature"]) > 1 else "",
                    "Seeds": _seeds(study, reading),
                    **{title: shown for title, shown in _figures(study, reading).items() if title != "Duplicates"},
                    **_against_published(reading, figure, comparable),
                }
            )
    references = [{k: v for k, v in row.items() if k != "Duplicates"} for row in _reference_rows(headlines)]
    notes = ["These runs differ in length and schedule, so they are not matched comparisons. Calls are the denoiser's."]
    if any(row.get(_PUBLISHED) for row in rows):
        notes.append(
            "Published: the paper's extended runs (steps 660,000 and 520,000) at 128 and 1,024 denoising steps, "
            "from one seed. They are compared with ours only at paper scale."
        )
    return Table(
        "table3",
        "Extended runs",
        rows + references,
        [*notes, *(f"First row of each: {note}" for note in _protocol_notes(headlines)), _SAMPLING_ERROR],
    )


def result_tables(study: Study, contrasts: pd.DataFrame) -> list[Table]:
    found = [
        *ladder_tables(study, contrasts),
        *family_tables(study, contrasts),
        best_table(study),
        extended_table(study),
        quality_table(study),
    ]
    return [table for table in found if table.rows]


def ladder_table(tables: Tables, sweep: str | None = None, scale: str | None = None, step: int | None = None) -> Table:
    """Table 4 of a sweep: by default the only one, or `ladder`.

    The result has `to_frame()`, `to_markdown()` and `latex_tabular()`.
    """
    runs, evaluations = tables.runs, tables.evaluations
    sweep = sweep or (str(runs["sweep"].iloc[0]) if runs["sweep"].nunique() == 1 else "ladder")
    if sweep not in set(runs["sweep"]):
        raise InputError(f"there is no sweep '{sweep}' in these results. {suggest(sweep, runs['sweep'].unique())}")
    scales = list(runs.loc[runs["sweep"] == sweep, "scale"].unique())
    if scale not in scales and (scale is not None or len(scales) > 1):
        raise InputError(f"{sweep} was run at these scales: {', '.join(scales)}. Name one of them.")
    runs, evaluations = (
        frame[(frame["sweep"] == sweep) & (frame["scale"] == (scale or scales[0]))] for frame in (runs, evaluations)
    )
    runs = _under_one_protocol(runs[runs["rung"].notna()])
    if runs.empty:
        raise InputError(f"{sweep} has no rungs.")
    ladders, places = Study(runs, evaluations).ladders(), dict(zip(runs["variant"], runs["rung"], strict=True))
    # As in a report, two rungs with a gap between them are no step of the ladder.
    comparisons = [
        replace(each, grid=grid)
        for grid, rungs in ladders.items()
        for each in ladder_comparisons(rungs)
        if each.family == "total" or places[each.variant] - places[each.baseline] == 1
    ]
    study = Study(runs, evaluations, comparisons, step)
    contrasts = contrast_frame(study)
    parts = {grid: _table_4(study, contrasts, grid, rungs) for grid, rungs in ladders.items()}
    rows = [{"Grid": grid, **row} for grid, part in parts.items() for row in part.rows]
    notes = dict.fromkeys(note for part in parts.values() for note in part.notes) | study.step_notes
    steps = " and ".join(f"{step:,}" for step in dict.fromkeys(study.steps.values()))
    return Table("table4", f"The ladder at step {steps}", rows, list(notes))


def _under_one_protocol(runs: pd.DataFrame) -> pd.DataFrame:
    """Stored runs remember the last command that named each. If that was not the same for all, most runs' rules."""
    if runs.empty or runs["change"].str.contains(r"\beval\.").any():
        return runs
    runs = runs.copy()
    for _, alike in runs.groupby("grid"):
        ids = alike["evaluation_ids"].map(tuple)
        usual = alike[ids.map(Counter(ids).most_common(1)[0][0].__eq__)].iloc[0]
        for column in [str(name) for name in runs if str(name).startswith(("eval.", "evaluation_ids"))]:
            runs.loc[alike.index, column] = pd.Series([usual[column]] * len(alike), alike.index)
    return runs
