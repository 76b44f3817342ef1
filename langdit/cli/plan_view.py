"""What `sweep plan` and `sweep status` show."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from langdit.config.adaptive import Round, Until
from langdit.config.settings import RunSpec
from langdit.console import print_line, print_table, print_unbroken
from langdit.sweep import costs
from langdit.sweep.plan import SweepPlan, distinct_runs
from langdit.sweep.run import Run
from langdit.sweep.variants.variant import Sweep
from langdit.text import duration, file_size
from langdit.workspace.runs.status import activity, run_status
from langdit.workspace.workspace import Workspace

_ASSUMED_FLOPS = {"cuda": 400e12, "cpu": 45e9, "narrow": 12e9}
"""A GPU's is the target for an H100 at paper scale, and is not measured. A core's are, for wide and narrow models."""
_NARROW_WIDTH = 128
_ROLLING_CHECKPOINTS = 1
_RECENT_SECONDS = 120


def _flops_per_second(spec: RunSpec) -> float:
    """Of one worker."""
    if spec.resources.tokens_per_s is not None:
        return spec.resources.tokens_per_s * costs.training_flops_per_token(spec)
    if spec.resources.device == "cuda":
        return _ASSUMED_FLOPS["cuda"]
    return _ASSUMED_FLOPS["narrow" if spec.model.width < _NARROW_WIDTH else "cpu"] * spec.resources.threads


def _cost(spec: RunSpec, run: Run) -> dict[str, float]:
    flops = (spec.train.last_step - spec.train.first_step) * run.step_flops
    kept = len(run.kept_steps) + _ROLLING_CHECKPOINTS
    hours = flops / _flops_per_second(spec) / 3600
    return {"flops": flops, "disk_bytes": kept * costs.checkpoint_bytes(spec), "hours": hours}


def _entry(workspace: Workspace, run: Run, spec: RunSpec | None) -> dict[str, Any]:
    """A study that is read as it was recorded has no specs, and so no costs."""
    folder = workspace.find_run(run) if workspace.exists else None
    now, eval_keys = run_status(run, folder), run.required_evals
    progress = folder.progress() if folder and now.status != "done" else {}
    # On S3 a lock is visible only on its own node, so there a recent report of progress has to do.
    recent = "://" in workspace.location and time.time() - progress.get("time", 0) < _RECENT_SECONDS
    running = now.status == "partial" and (recent or workspace.is_locked(run.run_id))
    flops_left = max(run.last_step - max(now.step, run.first_step), 0) * run.step_flops
    return {
        "sweep": run.sweep,
        "variant": run.variant,
        "seed": run.seed,
        "run_id": run.run_id,
        "parameters": run.parameters,
        "status": now.status,
        "change": run.change,
        **(_cost(spec, run) | {"hours_left": flops_left / _flops_per_second(spec) / 3600} if spec else {}),
        "step": progress.get("step", now.step) if running else now.step,
        "last_step": run.last_step,
        "evaluations": f"{len(now.eval_keys.intersection(eval_keys))}/{len(eval_keys)}",
        "activity": activity(progress) if running else "",
        "cause": now.cause,
        "log": folder.log_url if folder else None,
    }


def entries(workspace: Workspace, sweeps: Sequence[SweepPlan]) -> list[dict[str, Any]]:
    found = []
    for sweep in sweeps:
        specs = {variant.name: variant.spec for variant in sweep.variants} if isinstance(sweep, Sweep) else {}
        found += [_entry(workspace, run, specs.get(run.variant)) for run in sweep.runs]
    return found


def _at_its_caps(sweep: Sweep, rule: Until) -> dict[str, Any]:
    """The most that `until` can add to a sweep as it stands."""
    names, most_seeds = [variant.name for variant in sweep.variants], max(rule.max_seeds, *sweep.seed_counts.values())
    samples = {name: max(sweep.sample_counts[name], rule.max_samples) for name in names}
    last = Round(within="", widest="", half_width="", seeds=dict.fromkeys(names, most_seeds), samples=samples)
    now, most = sweep, replace(sweep, rounds=(*sweep.rounds, last))
    specs, begun = {variant.name: variant.spec for variant in sweep.variants}, {run.run_id for run in now.runs}
    added = [_cost(specs[run.variant], run) for run in distinct_runs([most]) if run.run_id not in begun]
    drawn = [
        sum(
            due.evaluation.samples
            for run in distinct_runs([each])
            for due in run.required_evals.values()
            if not due.metric
        )
        for each in (now, most)
    ]
    totals = {key: sum(cost[key] for cost in added) for key in ("flops", "disk_bytes", "hours")}
    return {"sweep": sweep.name, **rule.model_dump(), "runs": len(added), "samples": drawn[1] - drawn[0], **totals}


def print_json(runs: list[dict[str, Any]], sweeps: Sequence[Sweep] = ()) -> None:
    caps = [_at_its_caps(sweep, sweep.until) for sweep in sweeps if sweep.until]
    print(json.dumps({"runs": runs} | ({"until": caps} if caps else {}), indent=1))


def print_plan(sweeps: Sequence[Sweep], runs: list[dict[str, Any]]) -> None:
    first_named: dict[str, tuple[str, str]] = {}
    for sweep in sweeps:
        rows = []
        for variant in sweep.variants:
            own = [run for run in runs if (run["sweep"], run["variant"]) == (sweep.name, variant.name)]
            statuses = [run["status"] for run in own]
            owner = first_named.setdefault(own[0]["run_id"], (sweep.name, variant.name))
            alias = "" if owner == (sweep.name, variant.name) else f" (the same run as {owner[0]}/{owner[1]})"
            rows.append(
                [
                    variant.name,
                    variant.change + alias,
                    f"{variant.parameters:,}",
                    f"{own[0]['flops']:.2e}",
                    file_size(own[0]["disk_bytes"]),
                    f"{own[0]['hours']:,.3g}" if own[0]["hours"] < 100 else f"{own[0]['hours']:,.0f}",
                    ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)),
                ]
            )
        print_table(
            f"{sweep.heading}; figures are for one run",
            ["Variant", "Change", "Parameters", "FLOPs", "Disk", "Hours", "Status"],
            rows,
            ["Variant", "Change", "Status"],
        )
        print_line()
    distinct = {
        run["run_id"]: run for run in sorted(runs, key=lambda run: (run["status"] != "done", run["last_step"]))
    }.values()
    spec = sweeps[0].variants[0].spec
    worker = "GPU" if spec.resources.device == "cuda" else "CPU worker"
    print_line(
        f"{len(distinct)} distinct run(s), {sum(run['status'] == 'done' for run in distinct)} done. "
        f"Training left: {duration(3600 * sum(run['hours_left'] for run in distinct))} of one {worker}. "
        f"Checkpoints: {file_size(sum(run['disk_bytes'] for run in distinct))}."
    )
    for most in (_at_its_caps(sweep, sweep.until) for sweep in sweeps if sweep.until):
        print_line(
            f"{most['sweep']} goes on until its intervals are within {most['within']}. At its caps of "
            f"{most['max_seeds']} seeds and {most['max_samples']:,} samples, that adds at most {most['runs']:,} "
            f"run(s), {duration(3600 * most['hours'])} of training, {file_size(most['disk_bytes'])} of checkpoints and "
            f"{most['samples']:,} samples."
        )
    rate = _flops_per_second(spec)
    basis = (
        "from resources.tokens_per_s"
        if spec.resources.tokens_per_s
        else "assumed; set resources.tokens_per_s from `langdit bench`"
    )
    print_line(f"Hours leave out evaluation, and rest on {rate / 1e9:,.0f} GFLOP/s a worker ({basis}).", "dim")


def print_status(sweeps: Sequence[SweepPlan], runs: list[dict[str, Any]]) -> None:
    for sweep in sweeps:
        own = [run for run in runs if run["sweep"] == sweep.name]
        rows = [
            [
                run["variant"],
                str(run["seed"]),
                run["run_id"],
                f"{run['status']} ({run['activity']})" if run["activity"] else run["status"],
                f"{run['step']:,}/{run['last_step']:,}",
                run["evaluations"],
            ]
            for run in own
        ]
        title = (
            f"{sweep.name}, at {sweep.scale} scale: {sum(run['status'] == 'done' for run in own)} of {len(own)} done"
        )
        print_table(
            title, ["Variant", "Seed", "Run", "Status", "Step", "Evaluations"], rows, ["Variant", "Run", "Status"]
        )
        for run in own:
            if run["cause"]:
                print_line(f"{run['variant']} seed {run['seed']} {run['status']}: {run['cause']}", "red")
                print_unbroken(f"  Log: {run['log']}")
        print_line()
