"""How far a trial has come, and its results as rows."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from langdit.workspace.records import TrialRecord
from langdit.workspace.run import RunFolder, RunState, Slot
from langdit.workspace.workspace import Workspace

Status = Literal["new", "partial", "done", "failed", "diverged"]


@dataclass(frozen=True)
class Standing:
    status: Status
    step: int = 0
    """The latest checkpoint."""
    slots: frozenset[Slot] = frozenset()
    state: RunState = RunState()  # noqa: RUF009

    @property
    def cause(self) -> str:
        return self.state.cause if self.status in ("failed", "diverged") else ""


def standing(folder: RunFolder | None, last_step: int, wanted: Collection[Slot]) -> Standing:
    if folder is None:
        return Standing("new")
    slots, state = frozenset(folder.slots()), folder.state()
    # An evaluation proves that its step was reached, even if the checkpoints have been deleted to save space.
    step = max([*folder.checkpoint_steps(), *(step for step, _ in slots)], default=0)
    if step >= last_step and slots.issuperset(wanted):
        return Standing("done", step, slots, state)
    return Standing(state.fault or ("partial" if state.attempts else "new"), step, slots, state)


def shown_slots(trial: TrialRecord, now: Standing) -> list[Slot]:
    """The trial's own evaluations. The run may hold others, for variants that share it."""
    return sorted(now.slots & {*trial.slots, *trial.earlier_slots})


@dataclass(frozen=True)
class TrialResults:
    """All that is known of a trial, whether read from its folder or from MLflow."""

    row: dict[str, Any]
    metrics: list[tuple[int, str, float]]
    """(step, metric, value)"""
    evaluations: list[tuple[dict[str, Any], list[dict[str, Any]]]]
    """Each record with its samples."""


def read_results(
    workspace: Workspace, trial: TrialRecord, *, metrics: bool = True, samples: bool = True
) -> TrialResults:
    folder = workspace.find_run(trial.run_id)
    now = standing(folder, trial.last_step, trial.slots)
    if folder is None:
        return TrialResults(run_row(trial, None, now), [], [])
    journal = folder.journal.read() if metrics else []
    return TrialResults(
        run_row(trial, folder, now),
        [(row["step"], name, value) for row in journal for name, value in row["values"].items()],
        [(folder.evaluation(slot), folder.samples(slot) if samples else []) for slot in shown_slots(trial, now)],
    )


def run_row(trial: TrialRecord, folder: RunFolder | None, now: Standing) -> dict[str, Any]:
    """The trial as a row of the runs table."""
    described = trial.model_dump(exclude={"settings", "pins", "evaluations", "earlier_slots", "variant_key", "current"})
    attempts = now.state.attempts
    trained = [attempt for attempt in attempts if attempt["trains"]] or list(attempts)
    provenance = {key: value for key, value in trained[-1].items() if key not in ("trains", "time")} if trained else {}
    # A run that was resumed under other code rests on both.
    for key in ("code_digest", "code_revision") if trained else ():
        provenance[key] = ",".join(dict.fromkeys(attempt[key] for attempt in trained))
    return {
        **{key: described.pop(key) for key in ("sweep", "variant", "seed", "run_id")},
        "status": now.status,
        "parameters": described.pop("parameters"),
        **described,
        "evaluated_steps": list(trial.evaluated_steps),
        "evaluation_ids": [evaluation.id for evaluation in trial.evaluations],
        "step": now.step,
        "cause": now.cause,
        **trial.settings,
        "data_pin": trial.pins["data.source"],
        "folder": folder.path if folder else None,
        "attempts": len(attempts),
        **provenance,
    }
