"""How far a run has come: what its folder holds, against what is asked of it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from langdit.sweep.run import EvalKey, PendingProbe, Run
from langdit.text import duration
from langdit.workspace.run_folders.folder import RunFolder, RunState, State

_QUIET_SECONDS = 60


@dataclass(frozen=True)
class RunStatus:
    """A run's folder at one moment. Only `status` and the probes depend on what was asked."""

    status: State
    step: int = 0
    """The furthest step that was reached."""
    evaluation_times: Mapping[EvalKey, float] = field(default_factory=dict)
    state: RunState = field(default_factory=RunState)
    missing_probes: tuple[PendingProbe, ...] = ()
    """The probes that can be made now. A run is done without them, so none of its figures waits for one."""
    lost_probes: tuple[PendingProbe, ...] = ()
    """The probes whose checkpoints were pruned or deleted before they were made."""

    @property
    def needs_nothing(self) -> bool:
        """Whether the run is done, and has every probe that can be made."""
        return self.status == "done" and not self.missing_probes

    @property
    def eval_keys(self) -> frozenset[EvalKey]:
        """The evaluations that the folder holds."""
        return frozenset(self.evaluation_times)

    @property
    def cause(self) -> str:
        """Why the run failed or diverged, if it did."""
        if self.status == "diverged" and self.state.diverged_at:
            return divergence_cause(self.state.diverged_at)
        return self.state.cause if self.status == self.state.fault else ""


def divergence_cause(step: int) -> str:
    """What a user is told of a run that diverged at this step."""
    return f"the loss or its gradient became NaN or infinite at step {step}. Try a lower train.lr."


def run_status(run: Run, folder: RunFolder | None) -> RunStatus:
    """Reads how far a run has come. `folder` is None for a run that has none yet."""
    if folder is None:
        return RunStatus("new")
    times = folder.evaluation_times()
    state = folder.state()
    checkpoints = folder.checkpoint_steps()
    # An evaluation proves that its step was reached, even if the checkpoints have been deleted to save space.
    step = max([state.reached or 0, *checkpoints, *(step for step, _ in times)])
    needs_repair = any(damaged <= run.furthest_step for damaged in state.redo)
    status: State = "new"
    if step >= run.furthest_step and times.keys() >= run.required_evals.keys() and not needs_repair:
        status = "done"
    elif state.diverged_at is not None and state.diverged_at <= run.furthest_step:
        status = "diverged"
    elif state.fault:
        status = state.fault
    elif state.attempts or step:
        status = "partial"
    lacking = [each for eval_key, each in run.wanted_probes.items() if eval_key not in times and each.step <= step]
    missing = tuple(each for each in lacking if each.step in checkpoints and each.step not in state.unprobed)
    lost = tuple(each for each in lacking if each.step not in (*checkpoints, *state.redo))
    return RunStatus(status, step, times, state, missing, lost)


def is_stranded(run: Run, folder: RunFolder | None) -> bool:
    """Whether the run has results from another machine, and must train on without a checkpoint to start from."""
    reached = folder.state().reached if folder else None
    if folder is None or reached is None or reached >= run.furthest_step or folder.checkpoint_steps():
        return False
    now = run_status(run, folder)
    return now.status in ("partial", "failed") and bool(now.eval_keys)


def activity(progress: Mapping[str, Any]) -> str:
    """What a running run is doing, from its last report. One that trains reports every few seconds."""
    phase = str(progress.get("phase", "starting"))
    quiet = time.time() - progress.get("time", 0)
    return f"no step for {duration(quiet)}" if phase == "training" and quiet > _QUIET_SECONDS else phase
