"""Table 4: the ladder, rung by rung."""

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import pandas as pd

from langdit.errors import InputError, suggest
from langdit.registry.metrics import ENTROPY
from langdit.report import cells, formatting, published
from langdit.report import warnings as doubts
from langdit.report.table import Table
from langdit.stats.alignment import headline_sides
from langdit.stats.contrasts import Row, contrast_frame, headline_row, paired, shown
from langdit.stats.intervals import Estimate
from langdit.stats.results import SampleReader, Study
from langdit.sweep.comparison import ladder_comparisons, pair
from langdit.workspace.tables import Tables


def _total(study: Study, contrasts: pd.DataFrame, rung: str, first: str) -> Estimate:
    """Where it is a contrast of the study, that one's interval. Otherwise the paired one."""
    for family in ("total", "ladder"):
        if row := headline_row(study, contrasts, pair(family, rung, first)):
            return shown(row)
    comparison, whole = pair("total", rung, first), study.whole
    steps = whole.steps_for(comparison)
    sides = headline_sides(whole, steps, study.metric) if steps and steps[rung] == study.step_of(rung) else None
    return paired(comparison.weights, sides, study.metric) if sides else Estimate(0)


def _rung_row(study: Study, rung: str, before: str | None, step: Row | None, total: Estimate | None) -> dict[str, str]:
    """Its Seeds and Step are those of its contrast, where it has one."""
    variant, metric = study.variants[rung], study.metric
    reading = study.reading(rung, step["step"] if step else None)
    level, steps = reading.estimate(metric), {rung: reading.step}
    if before and step:
        steps[before] = step["baseline_step"]
    seeds = step["n"] if step else level.n
    return {
        "Rung": study.label(rung).removesuffix(f",{variant['grid']}"),
        "Change": variant["change"],
        "Parameters": f"{variant['parameters']:,}",
        "Step": cells.step_text(study, steps),
        "Seeds": cells.seeds_of(study, steps, seeds),
        metric.label: formatting.level(metric, level) + cells.own_seeds(level.n, seeds),
        "Vs rung before": cells.contrast(metric, step) if before else "",
        "Verdict": cells.verdict(metric, step) if before else "",
        "Needs": cells.needs(step),
        "Total": formatting.change(metric, total) + cells.own_seeds(total.n, seeds) if total else "",
        ENTROPY.label: formatting.level(ENTROPY, reading.estimate(ENTROPY), interval=False),
        **cells.sampling_cost(study, reading),
        **published.beside(study, reading),
    }


def _table_4(study: Study, contrasts: pd.DataFrame, grid: str, rungs: list[str]) -> Table:
    every = study.whole.ladders()[grid]
    first = next((rung for rung in every if len(study.whole.reading(rung).rows)), every[0])
    rows, judged = [], []
    for rung in rungs:
        before = every[every.index(rung) - 1] if rung != every[0] else None
        judged.append(headline_row(study, contrasts, pair("ladder", rung, before)) if before else None)
        total = _total(study, contrasts, rung, first) if every.index(rung) > every.index(first) else None
        rows.append(_rung_row(study, rung, before, judged[-1], total))
    against = f"Total is against {study.label(first)}. Its interval is the paired one, except where it has a finding."
    notes = [against] * any(row["Total"] for row in rows)
    if overall := headline_row(study, contrasts, total_pair := pair("total", every[-1], every[0])):
        outcome = f"{cells.contrast(study.metric, overall)}, {cells.verdict(study.metric, overall)}"
        notes.append(f"{study.title(total_pair, ' against ')}: {outcome}.")
    for before, rung in pairwise(every):
        if end := headline_row(study, contrasts, final := pair("final", rung, before)):
            outcome = f"{cells.contrast(study.metric, end)}, {cells.verdict(study.metric, end)}"
            steps = f"steps {end['step']:,} and {end['baseline_step']:,}"
            notes.append(f"{study.title(final, ' against ')}, each at its end ({steps}): {outcome}.")
    notes += cells.flag_notes(study, (*judged, overall))
    notes += cells.protocol_notes(study, [study.reading(rung) for rung in rungs])
    notes += [*cells.sampling_cost_notes(study), *cells.findings_notes(study, judged)]
    notes += [published.NOTE] * any(published.COLUMN in row for row in rows)
    title = f"The ladder at step {study.steps[grid]:,}" + (f", {grid}" if grid else "")
    return Table(f"table4-{grid}" if grid else "table4", title, rows, notes)


def ladder_tables(study: Study, contrasts: pd.DataFrame) -> Iterator[Table]:
    """Table 4, for each grid value. Rungs that are there only as baselines of controls make no ladder."""
    only_rungs = all(row["role"] == "rung" for row in study.whole.variants.values())
    if only_rungs or any(comparison.family == "ladder" for comparison in study.whole.comparisons):
        for grid, rungs in study.ladders().items():
            yield _table_4(study, contrasts, grid, rungs)


def ladder_table(tables: Tables, sweep: str | None = None, scale: str | None = None, step: int | None = None) -> Table:
    """Table 4 of a sweep: by default the only one, or `ladder`.

    The result has `to_frame()`, `to_markdown()` and `latex_tabular()`. Its `warnings` are also raised as Python's.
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
    study = Study(runs, evaluations, comparisons, step, _sample_reader(tables.samples))
    contrasts, found = contrast_frame(study), [*_part_of_the_ladder(study), *doubts.warnings(study)]
    parts = {grid: _table_4(study, contrasts, grid, rungs) for grid, rungs in ladders.items()}
    rows = [{"Grid": grid, **row} for grid, part in parts.items() for row in part.rows]
    notes = [note for part in parts.values() for note in part.notes]
    steps = " and ".join(f"{step:,}" for step in dict.fromkeys(study.steps.values()))
    for warning in found:
        warnings.warn(warning, stacklevel=2)
    return Table("table4", f"The ladder at step {steps}", rows, list(dict.fromkeys(notes)), found)


def _sample_reader(samples: pd.DataFrame) -> SampleReader:
    groups = samples.groupby(["run_id", "step", "evaluation_id"]).indices

    @cache
    def read(run_id: str, step: int, evaluation_id: str, _: bool) -> list[Any]:
        rows = samples.iloc[groups.get((run_id, step, evaluation_id), [])]
        return rows.drop_duplicates("sample_id").sort_values("sample_id").to_dict("records")

    return read


def _part_of_the_ladder(study: Study) -> list[str]:
    """Results know only the rungs that were run or exported."""
    have, length = study.runs["rung"].nunique(), int(study.runs.filter(["rung", "ladder_length"]).max().max())
    warning = f"These results hold {have} of the ladder's {length} rungs, and findings are corrected only among them."
    return [warning] * (have < length)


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
