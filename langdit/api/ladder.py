"""Table 4 from tables that the user brings, by the same path as a report's."""

import warnings
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

import pandas as pd

from langdit.errors import InputError, suggest
from langdit.report.tables.ladder import joint_table_4
from langdit.report.tables.table import Table
from langdit.report.warnings import warnings_for
from langdit.stats.contrasts import compute_contrasts
from langdit.stats.findings import compute_findings
from langdit.stats.ladders import rungs_by_grid
from langdit.stats.results import Results, SampleReader, describe_variants
from langdit.sweep.comparison import Comparison, ladder_comparisons
from langdit.sweep.run import TUNING
from langdit.workspace.migrations.tables import with_current_columns
from langdit.workspace.tables import Tables


def ladder_table(tables: Tables, sweep: str | None = None, scale: str | None = None, step: int | None = None) -> Table:
    """Makes Table 4, the ladder rung by rung, from loaded results.

    Args:
        tables: What `langdit.analysis.load` gives.
        sweep: The sweep's name. By default the only one, or else `ladder`.
        scale: Needed if the sweep was run at several.
        step: The step to compare at. By default the sweep's own.

    Returns:
        A table with `to_frame()`, `to_markdown()` and `latex_tabular()`. Its `warnings` are also raised as Python's.

    Example:
        print(ladder_table(load("runs"), step=2000).to_markdown())
    """
    every_run, evaluations = with_current_columns(*_one_sweep(tables, sweep, scale))
    runs = _under_one_evaluation(every_run[every_run["rung"].notna()])
    with_searches = pd.concat([runs, every_run[every_run["tuning_for"].isin(runs["variant"])]])
    results = Results(with_searches, evaluations, _comparisons(runs), step, _sample_reader(tables.samples))
    findings = compute_findings(results, compute_contrasts(results))
    found = warnings_for(findings)
    have = runs["rung"].nunique()
    length = int(runs.filter(["rung", "ladder_length"]).max().max())
    if have < length:
        found.insert(
            0, f"These results hold {have} of the ladder's {length} rungs, and findings are corrected only among them."
        )
    for warning in found:
        warnings.warn(warning, stacklevel=2)
    return joint_table_4(findings, found)


def _one_sweep(tables: Tables, sweep: str | None, scale: str | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The runs and evaluations of one sweep at one scale. It must have rungs."""
    sweeps = list(tables.runs["sweep"].unique())
    sweep = sweep or (sweeps[0] if len(sweeps) == 1 else "ladder")
    if sweep not in sweeps:
        raise InputError(f"there is no sweep '{sweep}' in these results. {suggest(sweep, sweeps)}")
    runs = tables.runs[tables.runs["sweep"] == sweep]
    scales = list(runs["scale"].unique())
    if scale not in scales and (scale is not None or len(scales) > 1):
        raise InputError(f"{sweep} was run at these scales: {', '.join(scales)}. Name one of them.")
    scale = scale or scales[0]
    runs = runs[runs["scale"] == scale]
    if runs["rung"].isna().all():
        is_searching = (runs["role"] == TUNING).all()
        raise InputError(f"{sweep} has {'only the runs of its search so far' if is_searching else 'no rungs'}.")
    evaluations = tables.evaluations
    return runs, evaluations[(evaluations["sweep"] == sweep) & (evaluations["scale"] == scale)]


def _comparisons(runs: pd.DataFrame) -> list[Comparison]:
    """As in a report, two rungs with a gap between them are no step of the ladder."""
    places = dict(zip(runs["variant"], runs["rung"], strict=True))
    return [
        replace(each, grid=grid)
        for grid, rungs in rungs_by_grid(describe_variants(runs).values()).items()
        for each in ladder_comparisons(rungs)
        if each.family == "total" or places[each.variant] - places[each.baseline] == 1
    ]


def _sample_reader(samples: pd.DataFrame) -> SampleReader:
    groups = samples.groupby(["run_id", "step", "evaluation_id"]).indices

    @cache
    def read(run_id: str, step: int, evaluation_id: str, _: bool) -> list[Any]:
        rows = samples.iloc[groups.get((run_id, step, evaluation_id), [])]
        return rows.drop_duplicates("sample_id").sort_values("sample_id").to_dict("records")

    return read


def _under_one_evaluation(runs: pd.DataFrame) -> pd.DataFrame:
    """Reads all rungs under the evaluation that most runs have, since they may come from several studies.

    A run keeps its held-out corpus, since its row says which text it is contrasted on.
    """
    if runs["change"].str.contains(r"\beval\.").any():
        return runs
    runs = runs.copy()
    columns = [column for column in map(str, runs) if column.startswith(("eval.", "evaluation_ids", "compared_steps"))]
    for _, alike in runs.groupby(list(runs.filter(["grid", "formulation.name", "held_out_pin"])), dropna=False):
        ids = list(map(tuple, alike["evaluation_ids"]))
        usual = alike.iloc[ids.index(Counter(ids).most_common()[0][0])]
        for column in columns:
            runs.loc[alike.index, column] = pd.Series([usual[column]] * len(alike), alike.index)
    return runs
