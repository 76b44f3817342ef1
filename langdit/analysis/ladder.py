"""Table 4: the ladder, rung by rung."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from langdit.analysis import formatting, published
from langdit.analysis.alignment import aligned, comparable, is_headline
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
from langdit.analysis.contrasts import contrast_frame, paired
from langdit.analysis.frames import Tables
from langdit.analysis.study import Reading, Study
from langdit.analysis.table import Table
from langdit.errors import InputError, suggest
from langdit.spec.evaluations import own_sampler_name
from langdit.spec.metrics import ENTROPY, MATCHED
from langdit.spec.sweep import ladder_comparisons, pair
from langdit.text import MISSING


def _total(study: Study, reading: Reading, first: Reading) -> str:
    for _, sides in aligned(study, {each.variant: each.step for each in (reading, first)}, study.metric in MATCHED):
        if is_headline(study, sides) and comparable(study, sides, study.metric):
            return formatting.change(study.metric, paired(pair("total", *sides).weights, sides, study.metric))
    return MISSING


def _table_4(study: Study, contrasts: pd.DataFrame, grid: str, rungs: list[str]) -> Table:
    at = study.steps[grid]
    contrasts = contrasts[contrasts["step"] == at]
    readings = [study.reading(rung, at) for rung in rungs]
    at_paper_scale = all(published.is_paper_scale(study.variants[rung]) for rung in rungs)
    paper_step = at if at_paper_scale and at in published.LADDER else published.TABLE_4_STEP
    rows = []
    for before, reading in zip([None, *rungs], readings, strict=False):
        rung, variant = reading.variant, study.variants[reading.variant]
        step = headline_row(study, contrasts, pair("ladder", rung, before)) if before else None
        figure = published.LADDER[paper_step].get(published.paper_rung(variant) or 0)
        own = set(reading.rows["sampler"]) <= {own_sampler_name(variant["formulation.name"])}
        same_sampler = own and (variant["eval.nfe"][0], variant["eval.temperature"][0]) == (128, 1)
        same_sampler = same_sampler and not reading.rows["prompt_tokens"].any()
        rows.append(
            {
                "Rung": variant["base_variant"],
                "Change": variant["change"],
                "Parameters": f"{variant['parameters']:,}",
                "Seeds": seed_count(study, reading),
                study.metric.label: formatting.level(study.metric, reading.estimate(study.metric)),
                "Vs rung before": formatting.contrast(study.metric, step) if before else "",
                "Verdict": formatting.verdict(step) if before else "",
                "Total": _total(study, reading, readings[0]) if before else "",
                ENTROPY.label: formatting.level(ENTROPY, reading.estimate(ENTROPY), interval=False),
                **sampling_cost(study, reading),
                **against_published(reading, figure, at_paper_scale and same_sampler and at == paper_step),
            }
        )
    notes = [*protocol_notes(study, readings), *sampling_cost_notes(study), VERDICTS_NOTE]
    if overall := headline_row(study, contrasts, pair("total", rungs[-1], rungs[0])):
        total = formatting.contrast(study.metric, overall)
        notes.insert(
            0,
            f"{rungs[-1]} against {rungs[0]}: {total}, {formatting.verdict(overall)}.",
        )
    flagged = contrasts[
        contrasts["family"].isin(["ladder", "total"]) & (contrasts["grid"] == grid) & contrasts["headline"].astype(bool)
    ]
    for row in flagged[(flagged["metric"] == study.metric.name) & (flagged["flag"] != "")].to_dict("records"):
        notes.append(f"Flag: the gain of {row['variant']} over {row['baseline']} comes with {row['flag']}.")
    if any(row[PUBLISHED_COLUMN] for row in rows):
        caveat = "" if at_paper_scale else " It is not comparable with this scale."
        notes.append(f"Published: the paper's 334M model at step {paper_step:,}, from one seed.{caveat}")
    title = f"The ladder at step {at:,}" + (f", {grid}" if grid else "")
    return Table(f"table4-{grid}" if grid else "table4", title, rows, notes)


def ladder_tables(study: Study, contrasts: pd.DataFrame) -> Iterator[Table]:
    """Table 4, for each grid value. Rungs that are there only as baselines of controls make no ladder."""
    only_rungs = all(row["role"] == "rung" for row in study.variants.values())
    if only_rungs or any(comparison.family == "ladder" for comparison in study.comparisons):
        for grid, rungs in study.ladders().items():
            yield _table_4(study, contrasts, grid, rungs)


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
    for _, alike in runs.groupby(["grid", "formulation.name"]):
        ids = alike["evaluation_ids"].map(tuple)
        usual = alike[ids.map(Counter(ids).most_common(1)[0][0].__eq__)].iloc[0]
        for column in [
            str(name) for name in runs if str(name).startswith(("eval.", "evaluation_ids", "compared_steps"))
        ]:
            runs.loc[alike.index, column] = pd.Series([usual[column]] * len(alike), alike.index)
    return runs
