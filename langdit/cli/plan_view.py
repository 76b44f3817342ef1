"""What `sweep plan` and `status` show."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from langdit.cli.weights_view import print_starts, start_entry
from langdit.config.adaptive import Round, Until
from langdit.console import print_line, print_table, print_unbroken
from langdit.sweep.mixtures import variants_by_corpora
from langdit.sweep.plan import SweepPlan, distinct_runs
from langdit.sweep.run import Run
from langdit.text import duration, file_size, listed
from langdit.workspace.run_folders.status import activity, run_status
from langdit.workspace.workspace import Workspace

Entry = dict[str, Any]
"""One run's progress and cost, as `--json` prints it."""

_ASSUMED_FLOPS = {"cuda": 310e12, "cpu": 45e9, "narrow": 12e9}
"""Measured in training: on a Hopper GPU at the paper's scale, and on a core for wide and for narrow models."""
_NARROW_WIDTH = 128
_ROLLING_CHECKPOINTS = 1
_RECENT_SECONDS = 120
_MOST_NAMED = 8


def _flops_per_second(run: Run) -> float:
    """The training speed of one worker."""
    resources = run.resources
    if resources.tokens_per_s is not None:
        tokens_per_step: int = run.settings["train.batch"] * run.settings["data.length"]
        return resources.tokens_per_s * run.step_flops / tokens_per_step
    if resources.device == "cuda":
        return _ASSUMED_FLOPS["cuda"]
    return _ASSUMED_FLOPS["narrow" if run.settings["model.width"] < _NARROW_WIDTH else "cpu"] * resources.threads


def _hours(run: Run, steps: int) -> float:
    return steps * run.step_flops / _flops_per_second(run) / 3600


def _cost(run: Run) -> dict[str, float]:
    steps = run.last_step - run.first_step
    checkpoints = len(run.kept_steps) + _ROLLING_CHECKPOINTS
    return {
        "flops": steps * run.step_flops,
        "disk_bytes": checkpoints * run.checkpoint_bytes,
        "hours": _hours(run, steps),
    }


def _entry(workspace: Workspace, run: Run) -> Entry:
    folder = workspace.find_run(run) if workspace.exists else None
    now = run_status(run, folder)
    progress = folder.progress() if folder and now.status != "done" else {}
    # On S3 a lock is visible only on its own node, so there a recent report of progress has to do.
    is_recent = "://" in workspace.location and time.time() - progress.get("time", 0) < _RECENT_SECONDS
    is_running = now.status == "partial" and (is_recent or workspace.is_locked(run.run_id))
    step = progress.get("step", now.step) if is_running else now.step
    required = run.required_evals
    return {
        "sweep": run.sweep,
        "variant": run.variant,
        "seed": run.seed,
        "run_id": run.run_id,
        "parameters": run.parameters,
        "status": now.status,
        "change": run.change,
        "start": start_entry(run.start),
        **_cost(run),
        "hours_left": _hours(run, max(run.last_step - max(now.step, run.first_step), 0)),
        "step": min(step, run.last_step),
        "last_step": run.last_step,
        "evaluations": f"{len(now.eval_keys.intersection(required))}/{len(required)}",
        "missing_probes": len(now.missing_probes),
        "activity": activity(progress) if is_running else "",
        "cause": now.cause,
        "log": folder.log_url if folder else None,
    }


def run_entries(workspace: Workspace, plans: Sequence[SweepPlan]) -> list[Entry]:
    """The progress and cost of every selected run."""
    return [_entry(workspace, run) for plan in plans for run in plan.runs]


def _samples_drawn(plan: SweepPlan) -> int:
    required = [pending for run in distinct_runs([plan]) for pending in run.required_evals.values()]
    return sum(pending.evaluation.samples for pending in required if pending.metric is None)


def _at_its_caps(plan: SweepPlan, rule: Until) -> dict[str, Any]:
    """The most that `until` can add to a plan as it stands."""
    names = list(filter(plan.selects, plan.variants))
    seeds = {name: max(plan.seed_counts[name], rule.max_seeds) for name in names}
    samples = {name: max(plan.sample_counts[name], rule.max_samples) for name in names}
    last_round = Round(within="", widest="", half_width="", seeds=seeds, samples=samples)
    largest = replace(plan, rounds=(*plan.rounds, last_round))
    present = {run.run_id for run in plan.runs}
    added = [_cost(run) for run in distinct_runs([largest]) if run.run_id not in present]
    return {
        "sweep": plan.name,
        **rule.model_dump(),
        "runs": len(added),
        "samples": _samples_drawn(largest) - _samples_drawn(plan),
        **{key: sum(cost[key] for cost in added) for key in ("flops", "disk_bytes", "hours")},
    }


def print_json(entries: list[Entry], plans: Sequence[SweepPlan] = (), weights: Sequence[Entry] = ()) -> None:
    """Prints the entries and any weights, and for each of the plans that has an `until` the most that it can add."""
    document: dict[str, Any] = {"runs": entries}
    if caps := [_at_its_caps(plan, plan.until) for plan in plans if plan.until]:
        document["until"] = caps
    if weights:
        document["weights"] = weights
    print(json.dumps(document, indent=1))


def _print_corpora(plan: SweepPlan) -> None:
    for corpora, alike in variants_by_corpora(plan).items():
        print_line(f"The data of {listed(alike, _MOST_NAMED)}", "bold")
        for share, source in corpora.shares:
            print_line(f"  {share} of the rows: {source}")
        print_line(f"  Evaluated on: {corpora.held_out}")
        print_line()


def _print_variants(plans: Sequence[SweepPlan], entries: list[Entry]) -> None:
    first_names: dict[str, str] = {}
    for plan in plans:
        rows = []
        for variant in filter(plan.selects, plan.variants):
            own = [entry for entry in entries if (entry["sweep"], entry["variant"]) == (plan.name, variant)]
            first = own[0]
            first_name = first_names.setdefault(first["run_id"], f"{plan.name}/{variant}")
            alias = "" if first_name == f"{plan.name}/{variant}" else f" (the same run as {first_name})"
            statuses = Counter(entry["status"] for entry in own)
            rows.append(
                [
                    variant,
                    first["change"] + alias,
                    f"{first['parameters']:,}",
                    f"{first['flops']:.2e}",
                    file_size(first["disk_bytes"]),
                    f"{first['hours']:,.3g}" if first["hours"] < 100 else f"{first['hours']:,.0f}",
                    ", ".join(f"{count} {status}" for status, count in statuses.items()),
                ]
            )
        columns = ["Variant", "Change", "Parameters", "FLOPs", "Disk", "Hours", "Status"]
        print_table(f"{plan.heading}; figures are for one run", columns, rows, ["Variant", "Change", "Status"])
        print_line()
        _print_corpora(plan)
        print_starts(plan)


def print_plan(plans: Sequence[SweepPlan], entries: list[Entry]) -> None:
    """Prints each variant's change, size, cost and status, and then the totals."""
    _print_variants(plans, entries)
    # Of the entries that share a run, the one that asks the most counts.
    by_need = sorted(entries, key=lambda entry: (entry["status"] != "done", entry["last_step"]))
    distinct = {entry["run_id"]: entry for entry in by_need}.values()
    first = plans[0].runs[0]
    worker = "GPU" if first.resources.device == "cuda" else "CPU worker"
    print_line(
        f"{len(distinct)} distinct run(s), {sum(entry['status'] == 'done' for entry in distinct)} done. "
        f"Training left: {duration(3600 * sum(entry['hours_left'] for entry in distinct))} of one {worker}. "
        f"Checkpoints: {file_size(sum(entry['disk_bytes'] for entry in distinct))}."
    )
    if unprobed := {entry["run_id"] for entry in entries if entry["status"] == "done" and entry["missing_probes"]}:
        print_line(f"Probes left: those of {len(unprobed)} finished run(s), which read checkpoints and train nothing.")
    for most in (_at_its_caps(plan, plan.until) for plan in plans if plan.until):
        print_line(
            f"{most['sweep']} goes on until its intervals are within {most['within']}. At its caps of "
            f"{most['max_seeds']} seeds and {most['max_samples']:,} samples, that adds at most {most['runs']:,} "
            f"run(s), {duration(3600 * most['hours'])} of training, {file_size(most['disk_bytes'])} of checkpoints and "
            f"{most['samples']:,} samples."
        )
    basis = "assumed; set resources.tokens_per_s from `langdit bench`"
    if first.resources.tokens_per_s:
        basis = "from resources.tokens_per_s"
    rate = _flops_per_second(first)
    print_line(f"Hours leave out evaluation, and rest on {rate / 1e9:,.0f} GFLOP/s a worker ({basis}).", "dim")


def print_status(plans: Sequence[SweepPlan], entries: list[Entry]) -> None:
    """Prints each run's progress, and the cause of each failure."""
    for plan in plans:
        own = [entry for entry in entries if entry["sweep"] == plan.name]
        rows = [
            [
                entry["variant"],
                str(entry["seed"]),
                entry["run_id"],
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
