"""Sweeps whose results are from workspace format 1 or 2.

Those formats had the first NELBO estimator, and fewer samples and rows at the laptop scale. So the same sweep file now
asks for other evaluations, and the two kinds never meet in a table.
"""

from collections.abc import Collection
from dataclasses import replace

from langdit.config.sweep_file import SCALES
from langdit.evaluation.stages import StoredStages
from langdit.sweep.variants.variant import Sweep, Variant
from langdit.workspace.runs.status import run_status
from langdit.workspace.workspace import Workspace

_FORMER_LAPTOP = {"samples": 128, "early_samples": None, "nelbo_rows": 1024}


def _former_variant(variant: Variant) -> Variant:
    laptop = f"{SCALES / 'laptop.yaml'}:"
    changes = {
        name: value
        for name, value in _FORMER_LAPTOP.items()
        if variant.written_at.get(f"eval.{name}", "").startswith(laptop)
    }
    if "eval.nelbo_estimator" not in variant.written_at:
        changes["nelbo_estimator"] = 1
    return variant.with_eval(**changes)


def _former(sweep: Sweep) -> Sweep | None:
    """The sweep as those formats' releases read it. None if it asks for today's estimator by name."""
    former = replace(sweep, all_variants=tuple(map(_former_variant, sweep.all_variants)))
    return former if all(each.spec.eval.nelbo_estimator == 1 for each in former.variants) else None


def _has_former_runs(workspace: Workspace) -> bool:
    runs = (run for record in workspace.sweep_records() for run in record.trials) if workspace.exists else ()
    return any(run.evaluations[0].nelbo_estimator == 1 for run in runs)


def _stored(workspace: Workspace, sweep: Sweep) -> int:
    folders = ((run, workspace.find_run(run)) for run in sweep.runs)
    return sum(len(folder.eval_keys() & run.required_evals.keys()) for run, folder in folders if folder)


def as_stored(workspace: Workspace, sweep: Sweep) -> Sweep:
    """For reading results: the former sweep, while it has more of them."""
    former = _former(sweep) if _has_former_runs(workspace) else None
    return former if former and _stored(workspace, former) > _stored(workspace, sweep) else sweep


def as_begun(workspace: Workspace, sweep: Sweep) -> Sweep:
    """For showing progress: the former sweep, until its update has a first result."""
    stored = as_stored(workspace, sweep)
    return stored if stored is not sweep and not _stored(workspace, sweep) else sweep


def _steps_without_weights(workspace: Workspace, sweep: Sweep) -> set[tuple[str, int]]:
    """The runs and steps whose missing evaluations need a checkpoint that was there and is gone."""
    found = set()
    for run in sweep.runs:
        if folder := workspace.find_run(run):
            now, kept = run_status(run, folder), folder.checkpoint_steps()
            gone = (
                due
                for eval_key, due in run.required_evals.items()
                if eval_key not in now.eval_keys and now.step >= due.step not in kept
            )
            found |= {(run.run_id, due.step) for due in gone if StoredStages(folder, due.step).needs_checkpoint(due)}
    return found


def as_possible(workspace: Workspace, sweep: Sweep, retrained: Collection[str]) -> Sweep:
    """For running: the former sweep, if only that can do without the checkpoints that were deleted."""
    former = _former(sweep) if _has_former_runs(workspace) else None
    if former is None:
        return sweep
    lacking = _steps_without_weights(workspace, sweep) - _steps_without_weights(workspace, former)
    return former if any(run_id not in retrained for run_id, _ in lacking) else sweep
