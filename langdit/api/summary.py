"""Reads a sweep's results from the workspace, and takes them through contrasts and findings to a summary."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from langdit.api.durations import DurationEstimator
from langdit.config.adaptive import Round
from langdit.errors import InputError
from langdit.report import rounds
from langdit.report.summary import Summary
from langdit.stats.adaptive import assess_progress
from langdit.stats.contrasts import compute_contrasts
from langdit.stats.findings import compute_findings
from langdit.stats.outside import outside_row
from langdit.stats.results import Results, SampleReader
from langdit.stats.tuning import SearchCurve, next_search_round, search_curves
from langdit.sweep.plan import SweepPlan, distinct_runs
from langdit.workspace.results import RunRows, read_run_rows
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.tables import build_probes, build_tables
from langdit.workspace.workspace import Workspace

_EVALUATIONS_KEPT = 64
"""A contrast's sides are read again for the next metric and the next contrast."""


def _sample_reader(workspace: Workspace, plan: SweepPlan) -> SampleReader:
    runs = {run.run_id: run for run in plan.whole.runs}

    @lru_cache(_EVALUATIONS_KEPT)
    def read(run_id: str, step: int, evaluation_id: str, token_ids: bool) -> list[dict[str, Any]]:
        folder = workspace.find_run(runs[run_id])
        samples = folder.samples((step, evaluation_id), token_ids=token_ids) if folder else []
        # No sampling error reads a text, and Python's own numbers would take several times the memory.
        return [each | {"text": "", "token_ids": array("i", each.get("token_ids", ()))} for each in samples]

    return read


def _rows(workspace: Workspace, plan: SweepPlan) -> list[RunRows]:
    return [read_run_rows(workspace, run, journal=False, samples=False) for run in plan.whole.runs_with_awaited]


def summarise(workspace: Workspace, plan: SweepPlan, step: int | None = None) -> Summary:
    """Summarises a plan's runs, at `step` if given. `--only` filters what is shown, after the findings are made."""
    rows = _rows(workspace, plan)
    tables = build_tables(rows)
    results = Results(tables.runs, tables.evaluations, plan.all_comparisons, step, _sample_reader(workspace, plan))
    contrasts = compute_contrasts(results)
    within = plan.until.within if plan.until else None
    outside = [outside_row(each, workspace.store.read_json_if_valid(each.stored_at), results) for each in plan.scorings]
    findings = compute_findings(results, contrasts, plan.only, build_probes(rows), within, outside)
    progress = assess_progress(plan, findings, plan.until) if plan.until else None
    return Summary(plan, findings, progress)


def within_reach(workspace: Workspace, summary: Summary) -> Summary:
    """The summary with a next round of seeds, if it asks for samples of a checkpoint that the workspace lacks."""
    progress = summary.progress
    if progress is None or not progress.samples:
        return summary
    for run in summary.plan.compared_runs:
        folder = workspace.find_run(run)
        now = run_status(run, folder)
        drawn_at = set(run.compared_steps).intersection(step for step, _ in now.eval_keys)
        if folder and not drawn_at.issubset(folder.checkpoint_steps()):
            return replace(summary, progress=assess_progress(summary.plan, summary.findings, progress.rule, False))
    return summary


def sampling_variances(workspace: Workspace, plans: Iterable[SweepPlan]) -> dict[str, dict[str, float]]:
    """All that the plans' findings take from the samples, at any step that they can be read at, by run id."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for plan in plans:
        tables = build_tables(_rows(workspace, plan))
        for step in (None, *sorted(set(tables.evaluations["step"].tolist()))):
            with suppress(InputError):  # No compared variant has this step.
                reader = _sample_reader(workspace, plan)
                results = Results(tables.runs, tables.evaluations, plan.all_comparisons, step, reader)
                compute_findings(results, compute_contrasts(results))
                for run_id, variances in results.variances.items():
                    found[run_id] |= variances
    return found


def read_searches(workspace: Workspace, plan: SweepPlan) -> dict[str, SearchCurve]:
    """The curves of a tuned plan's selected variants, without the rest of a summary."""
    runs = (run for run in plan.runs if run.tuning_for)
    tables = build_tables(read_run_rows(workspace, run, journal=False, samples=False) for run in runs)
    return search_curves(tables.runs, tables.evaluations)


def next_round(summary: Summary) -> Round | None:
    """The plan's next round: of its searches until they have ended, and then of its `until` rule. None at the end."""
    if added := next_search_round(summary.plan, summary.findings.searches):
        return added
    return rounds.describe_round(summary.findings, summary.progress) if summary.progress else None


def announcement(workspace: Workspace, grown_plan: SweepPlan, summary: Summary) -> str:
    """Says what the plan's last round adds and costs. `summary` is from before that round."""
    estimator = DurationEstimator(workspace)
    runs = distinct_runs([grown_plan])
    unfinished = [run for run in runs if run_status(run, workspace.find_run(run)).status not in ("done", "diverged")]
    seconds = sum(estimator.left(run).total for run in unfinished)
    return rounds.announce_last_round(grown_plan, summary.findings, summary.progress, unfinished, seconds)
