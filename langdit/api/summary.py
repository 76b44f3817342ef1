"""Reads a sweep's results from the workspace, and takes them through contrasts and findings to a summary."""

from functools import lru_cache
from typing import Any

from langdit.config.adaptive import Round
from langdit.report import rounds
from langdit.report.summary import Summary
from langdit.stats.adaptive import assess_progress, last_round_seconds
from langdit.stats.contrasts import compute_contrasts
from langdit.stats.findings import compute_findings
from langdit.stats.results import Results, SampleReader
from langdit.sweep.plan import SweepPlan
from langdit.workspace.results import read_run_rows
from langdit.workspace.tables import build_probes, build_tables
from langdit.workspace.workspace import Workspace

_EVALUATIONS_KEPT = 64
"""A contrast's sides are read again for the next metric and the next contrast."""


def _sample_reader(workspace: Workspace, plan: SweepPlan) -> SampleReader:
    runs = {run.run_id: run for run in plan.whole.runs}

    @lru_cache(_EVALUATIONS_KEPT)
    def read(run_id: str, step: int, evaluation_id: str, token_ids: bool) -> list[dict[str, Any]]:
        folder = workspace.find_run(runs[run_id])
        return folder.samples((step, evaluation_id), token_ids=token_ids) if folder else []

    return read


def summarise(workspace: Workspace, plan: SweepPlan, step: int | None = None) -> Summary:
    """Summarises a plan's runs, at `step` if given. `--only` filters what is shown, after the findings are made."""
    rows = [read_run_rows(workspace, run, journal=False, samples=False) for run in plan.whole.runs]
    tables = build_tables(rows)
    results = Results(tables.runs, tables.evaluations, plan.all_comparisons, step, _sample_reader(workspace, plan))
    contrasts = compute_contrasts(results)
    findings = compute_findings(results, contrasts, plan.only, build_probes(rows))
    progress = assess_progress(plan, findings, plan.until) if plan.until else None
    return Summary(plan, findings, progress)


def next_round(summary: Summary) -> Round | None:
    """The seeds or samples that the plan's `until` rule adds next, or None if it adds nothing."""
    return rounds.describe_round(summary.findings, summary.progress) if summary.progress else None


def announcement(grown_plan: SweepPlan, summary: Summary) -> str:
    """Says what the plan's last round adds and costs. `summary` is from before that round."""
    return rounds.announce_last_round(grown_plan, summary.findings, last_round_seconds(grown_plan, summary.findings))
