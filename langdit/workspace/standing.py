"""What the workspace holds of a run, against what is asked of it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langdit.spec.run import Run, Slot, metric_slot
from langdit.text import duration
from langdit.workspace.run import RunFolder, RunState, State

_QUIET_SECONDS = 60


@dataclass(frozen=True)
class Standing:
    status: State
    step: int = 0
    """The latest checkpoint."""
    slots: frozenset[Slot] = frozenset()
    state: RunState = RunState()  # noqa: RUF009

    @property
    def cause(self) -> str:
        return self.state.cause if self.status in ("failed", "diverged") else ""


def standing(run: Run, folder: RunFolder | None) -> Standing:
    if folder is None:
        return Standing("new")
    slots, state = frozenset(folder.slots()), folder.state()
    # An evaluation proves that its step was reached, even if the checkpoints have been deleted to save space.
    step = max([*folder.checkpoint_steps(), *(step for step, _ in slots)], default=0)
    if step >= run.final_step and slots.issuperset(run.due) and not state.redo:
        return Standing("done", step, slots, state)
    return Standing(state.fault or ("partial" if state.attempts or step else "new"), step, slots, state)


def activity(progress: Mapping[str, Any]) -> str:
    """What a run that is going does. One that trains reports every few seconds."""
    phase, quiet = str(progress.get("phase", "starting")), time.time() - progress.get("time", 0)
    return f"no step for {duration(quiet)}" if phase == "training" and quiet > _QUIET_SECONDS else phase


def shown_slots(run: Run, now: Standing) -> list[Slot]:
    """The variant's own evaluations and their further metrics. Variants that share its folder may have others."""
    own = now.slots & {*run.due, *run.earlier_slots}
    further = {metric_slot(slot, metric) for slot in own for metric in (*run.metrics, *run.earlier_metrics)}
    return sorted(own | (now.slots & further))
