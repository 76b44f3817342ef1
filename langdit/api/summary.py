"""A sweep's results, read from the workspace and worked into findings and tables."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pandas as pd

from langdit.config.adaptive import Round
from langdit.report import warnings as doubts
from langdit.report.findings import findings_of
from langdit.report.overview import Headline, headlines_of, overview_table
from langdit.report.table import Table
from langdit.report.tables import result_tables
from langdit.stats import adaptive as narrowing
from langdit.stats.contrasts import contrast_frame
from langdit.stats.results import SampleReader, Study
from langdit.stats.trends import trend_frame, trend_table
from langdit.sweep.plan import SweepPlan
from langdit.text import listed
from langdit.workspace.results import read_results
from langdit.workspace.tables import build_tables
from langdit.workspace.workspace import Workspace

_EVALUATIONS_KEPT = 64
"""A contrast's sides are read again for the next metric and the next contrast."""


@dataclass(frozen=True)
class Summary:
    sweep: SweepPlan
    study: Study
    contrasts: pd.DataFrame
    trends: pd.DataFrame
    headlines: list[Headline]
    findings: list[str]
    overview: Table
    tables: list[Table]
    """The results, and last the runs that are missing."""
    warnings: list[str]
    scale_note: str

    @property
    def plan(self) -> SweepPlan:
        return self.sweep

    @property
    def is_empty(self) -> bool:
        """Without a result, and without a failure to explain."""
        failed = self.study.runs["status"].isin(["failed", "diverged"]).any()
        return not failed and not any(len(self.study.history(name)) for name in self.study.variants)


def _sample_reader(workspace: Workspace, sweep: SweepPlan) -> SampleReader:
    runs = {run.run_id: run for run in sweep.whole.runs}

    @lru_cache(_EVALUATIONS_KEPT)
    def read(run_id: str, step: int, evaluation_id: str, token_ids: bool) -> list[dict[str, Any]]:
        folder = workspace.find_run(runs[run_id])
        return folder.samples((step, evaluation_id), token_ids=token_ids) if folder else []

    return read


def _seeds_left_out(sweep: SweepPlan) -> list[str]:
    """Seeds that are picked once their results are known can make any finding."""
    seeds = sweep.seeds_left_out
    if not seeds:
        return []
    every = ",".join(map(str, sorted({*seeds, *sweep.all_seeds})))
    return [
        f"This leaves out results of the same sweep at seed {listed([str(seed) for seed in sorted(seeds)])}, so its "
        f"findings are not the whole study's. --seeds {every} takes them in."
    ]


def summarise(workspace: Workspace, plan: SweepPlan, step: int | None = None) -> Summary:
    """`--only` chooses what is shown. Findings come from all that the workspace holds of the sweep."""
    sweep = plan
    runs = sweep.whole.runs
    frames = build_tables(read_results(workspace, run, metrics=False, samples=False) for run in runs)
    whole = Study(frames.runs, frames.evaluations, sweep.all_comparisons, step, _sample_reader(workspace, sweep))
    study = whole.showing({run.variant for run in sweep.runs})
    contrasts, trends = contrast_frame(study), trend_frame(study)
    headlines = headlines_of(study, contrasts)
    findings = findings_of(study, headlines, contrasts, trends)
    tables = [trend_table(study, trends), *result_tables(study, contrasts)]
    if rule := sweep.until:
        findings.append(narrowing.outcome(sweep, study, headlines, rule))
        tables.append(narrowing.rounds_table(sweep, study, rule))
    return Summary(
        sweep=sweep,
        study=study,
        contrasts=contrasts,
        trends=trends,
        headlines=headlines,
        findings=findings,
        overview=overview_table(study, headlines),
        tables=[table for table in (*tables, doubts.missing_table(study)) if table.rows],
        warnings=[*doubts.warnings(study), *_seeds_left_out(sweep)],
        scale_note=doubts.scale_note(study),
    )


def next_round(summary: Summary) -> Round | None:
    """The seeds or samples that the plan's `until` rule adds next, or None if it adds nothing."""
    rule = summary.plan.until
    return narrowing.next_round(summary.plan, summary.study, summary.headlines, rule) if rule else None


def announcement(grown_plan: SweepPlan, summary: Summary) -> str:
    """Says what the plan's last round adds and costs. `summary` is from before that round."""
    return narrowing.announcement(grown_plan, summary.study)
