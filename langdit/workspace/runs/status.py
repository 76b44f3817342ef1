"""What the workspace holds of a run, against what is asked of it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langdit.sweep.run import Run, EvalKey, metric_key
from langdit.text import duration
from langdit.workspace.runs.folder import RunFolder, RunState, State

_QUIET_SECONDS = 60


@dataclass(frozen=True)
class RunStatus:
    status: State
    step: int = 0
    """The latest checkpoint."""
    eval_keys: frozenset[EvalKey] = frozenset()
    state: RunState = RunState()  # noqa: RUF009

    @property
    def cause(self) -> str:
        return self.state.cause if self.status in ("failed", "diverged") else ""


def run_status(run: Run, folder: RunFolder | None) -> RunStatus:
    if folder is None:
        return RunStatus("new")
    eval_keys, state = frozenset(folder.eval_keys()), folder.state()
    # An evaluation proves that its step was reached, even if the checkpoints have been deleted to save space.
    step = max([*folder.checkpoint_steps(), *(step for step, _ in eval_keys)], default=0)
    if step >= run.final_step and eval_keys.issuperset(run.required_evals) and not state.redo:
        return RunStatus("done", step, eval_keys, state)
    return RunStatus(state.fault or ("partial" if state.attempts or step else "new"), step, eval_keys, state)


def activity(progress: Mapping[str, Any]) -> str:
    """What a run that is going does. One that trains reports every few seconds."""
    phase, quiet = str(progress.get("phase", "starting")), time.time() - progress.get("time", 0)
    return f"no step for {duration(quiet)}" if phase == "training" and quiet > _QUIET_SECONDS else phase


def shown_slots(run: Run, now: RunStatus) -> list[EvalKey]:
    """The variant's own evaluations and their further metrics. Variants that share its folder may have others."""
    own = now.eval_keys & {*run.required_evals}
    further = {metric_key(eval_key, metric) for eval_key in own for metric in run.metrics}
    return sorted(own | (now.eval_keys & further))
