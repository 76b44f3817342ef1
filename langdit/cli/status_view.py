"""Each run's progress and cost, and how `status` shows them."""

import time
from collections.abc import Sequence
from typing import Any

from langdit.api.durations import DurationEstimator
from langdit.cli.weights_view import start_entry
from langdit.console import print_line, print_table, print_unbroken
from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import Run
from langdit.text import MISSING
from langdit.workspace.run_folders.status import activity, run_status
from langdit.workspace.workspace import Workspace

Entry = dict[str, Any]
"""One run's progress and cost, as `--json` prints it."""

_RECENT_SECONDS = 120


def _entry(workspace: Workspace, run: Run, is_awaited: bool, estimator: DurationEstimator) -> Entry:
    folder = workspace.find_run(run) if workspace.exists else None
    now = run_status(run, folder)
    progress = folder.progress() if folder and now.status != "done" else {}
    # On S3 a lock is visible only on its own node, so there a recent report of progress has to do.
    is_recent = "://" in workspace.location and time.time() - progress.get("time", 0) < _RECENT_SECONDS
    is_running = now.status == "partial" and (is_recent or workspace.is_locked(run.run_id))
    step = progress.get("step", now.step) if is_running else now.step
    required = run.required_evals
    whole = estimator.whole(run)
    rate = estimator.rate(run)
    return {
        "sweep": run.sweep,
        "variant": run.variant,
        "seed": run.seed,
        "run_id": None if is_awaited else run.run_id,
        "tuning_for": run.tuning_for or None,
        "parameters": run.parameters,
        "status": now.status,
        "change": run.change,
        "start": start_entry(run.start),
        "flops": run.training_flops,
        "disk_bytes": run.disk_bytes,
        "hours": whole.training / 3600,
        "hours_left": estimator.still_lacking(run, now).training / 3600,
        "evaluation_hours": None if whole.evaluation is None else whole.evaluation / 3600,
        "flops_per_s": rate.flops_per_second,
        "rate_source": rate.source,
        "step": min(step, run.last_step),
        "last_step": run.last_step,
        "evaluations": f"{len(now.eval_keys.intersection(required))}/{len(required)}",
        "missing_probes": len(now.missing_probes),
        "activity": activity(progress) if is_running else "waits for its search" if is_awaited else "",
        "cause": now.cause,
        "log": folder.log_url if folder else None,
    }


def run_entries(workspace: Workspace, plans: Sequence[SweepPlan], estimator: DurationEstimator) -> list[Entry]:
    """The progress and cost of every selected run. One that waits for a search has no id yet."""
    return [_entry(workspace, run, plan.awaits(run), estimator) for plan in plans for run in plan.runs_with_awaited]


def print_status(plans: Sequence[SweepPlan], entries: list[Entry]) -> None:
    """Prints each run's progress, and the cause of each failure."""
    for plan in plans:
        own = [entry for entry in entries if entry["sweep"] == plan.name]
        rows = [
            [
                entry["variant"],
                str(entry["seed"]),
                entry["run_id"] or MISSING,
                f"{entry['status']} ({entry['activity']})" if entry["activity"] else entry["status"],
                f"{entry['step']:,}/{entry['last_step']:,}",
                entry["evaluations"],
            ]
            for entry in own
        ]
        done = sum(entry["status"] == "done" for entry in own)
        columns = ["Variant", "Seed", "Run", "Status", "Step", "Evaluations"]
        title = f"{plan.name}, at {plan.scale} scale: {done} of {len(own)} done"
        print_table(title, columns, rows, ["Variant", "Run", "Status"])
        for entry in own:
            if entry["cause"]:
                print_line(f"{entry['variant']} seed {entry['seed']} {entry['status']}: {entry['cause']}", "red")
                print_unbroken(f"  Log: {entry['log']}")
        print_line()
