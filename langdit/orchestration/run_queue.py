"""Which run goes next. Completion is read from the workspace, never from Tune, which counts a stopped trial as done."""

import time
from collections.abc import Callable
from contextlib import suppress

from filelock import Timeout

from langdit.evaluation.stages import next_plugins
from langdit.orchestration.messages import Event, Job, Outcome
from langdit.sweep.run import Run
from langdit.workspace.runs.status import RunStatus, run_status
from langdit.workspace.workspace import Workspace

_RECHECK_SECONDS = 2.0
_LOCK_SECONDS = 5.0


class RunQueue:
    def __init__(
        self, workspace: Workspace, plan: Job, emit: Callable[[Event], None], retry_seconds: float = 0
    ) -> None:
        self._workspace, self._emit, self._retry_seconds = workspace, emit, retry_seconds
        self._plan = plan
        self._order = {run.run_id: place for place, run in enumerate(plan.runs)}
        self._waiting = list(plan.runs)
        self._running: dict[str, int] = {}
        """For each running run, the step of its latest checkpoint when it started."""
        self._crashes: dict[str, int] = {}
        self._causes: dict[str, str] = {}
        self._busy_until: dict[str, float] = {}

    @property
    def is_empty(self) -> bool:
        return not self._waiting and not self._running

    def _standing(self, run: Run) -> RunStatus:
        return run_status(run, self._workspace.find_run(run))

    def _next_plugins(self, run: Run, now: RunStatus) -> tuple[str, ...]:
        return next_plugins(run, self._workspace.find_run(run), now)

    def _must_wait(self, run: Run) -> bool:
        if run.parent_run_id in self._running or any(other.run_id == run.parent_run_id for other in self._waiting):
            return True
        if self._busy_until.get(run.run_id, 0) > time.monotonic():
            return True
        if not self._workspace.is_locked(run.run_id):
            return False
        if run.run_id not in self._busy_until and run.run_id not in self._crashes:
            self._emit(Event(kind="note", message=f"{run.label} is held by another process; it is left for later."))
        self._busy_until[run.run_id] = time.monotonic() + _RECHECK_SECONDS
        return True

    def _settled(self, run: Run, now: RunStatus) -> Outcome | None:
        """The outcome of a run that needs no attempt: another sweep ended it, or it has nothing to start from."""
        if now.status == "done":
            return Outcome(status="done")
        if now.status == "diverged":
            return Outcome(status="diverged", cause=now.cause)
        parent = self._workspace.find_parent(run)
        if parent is not None and not now.step and run.first_step not in parent.checkpoint_steps():
            return Outcome(
                status="failed", cause=f"the run that it continues has no checkpoint at step {run.first_step}."
            )
        return None

    def take(self) -> Job | None:
        """The plan of an attempt at the first run that can start now."""
        for run in list(self._waiting):
            if self._must_wait(run):
                continue
            now = self._standing(run)
            outcome, plugin_ids = self._settled(run, now), self._next_plugins(run, now)
            self._waiting.remove(run)  # Only now, so that a read which fails loses no run.
            if outcome:
                self._finish(run, outcome)
                continue
            self._running[run.run_id] = now.step
            self._emit(Event(kind="started", run_id=run.run_id))
            return self._plan.narrowed(run, plugin_ids)
        return None

    def hand_back(self, attempt: Job, outcome: Outcome) -> None:
        (run,) = attempt.runs
        now = self._standing(run)
        needs_other_plugins = self._next_plugins(run, now) != attempt.plugin_ids
        started_at = self._running.pop(run.run_id)
        if now.status == "done":
            self._finish(run, Outcome(status="done"))
        elif (outcome.status == "partial" and outcome.retry) or (outcome.status == "done" and needs_other_plugins):
            self._requeue(run, outcome.cause and f"{run.label}: {outcome.cause}")
        elif outcome.retry:
            # Only crashes without progress count: a week on spot machines may see many that do no harm.
            crashes = self._crashes[run.run_id] = 1 + (0 if now.step > started_at else self._crashes.get(run.run_id, 0))
            repeats = crashes > 1 and outcome.may_be_a_bug and outcome.cause == self._causes[run.run_id]
            self._causes[run.run_id] = outcome.cause
            if repeats or crashes > run.resources.retries:
                self._finish(run, outcome.model_copy(update={"retry": False}))
            else:
                self._record(run, outcome)
                self._busy_until[run.run_id] = time.monotonic() + crashes * self._retry_seconds
                self._requeue(
                    run, f"{run.label} is tried again ({crashes} of {run.resources.retries}): {outcome.cause}"
                )
        elif outcome.status == "done":
            self._finish(
                run, Outcome(status="failed", cause="its worker finished, but the workspace lacks the results.")
            )
        else:
            self._finish(run, outcome)

    def _requeue(self, run: Run, message: str) -> None:
        self._waiting = sorted([*self._waiting, run], key=lambda waiting: self._order[waiting.run_id])
        self._emit(Event(kind="ended", run_id=run.run_id, message=message))

    def _finish(self, run: Run, outcome: Outcome) -> None:
        if outcome.status == "failed":
            self._record(run, outcome)
        self._emit(Event(kind="ended", run_id=run.run_id, outcome=outcome))

    def _record(self, run: Run, outcome: Outcome) -> None:
        # The disk may be full, or a dying worker may still hold the lock. The event carries the cause all the same.
        with suppress(OSError, Timeout), self._workspace.lock(run.run_id).acquire(timeout=_LOCK_SECONDS):
            if folder := self._workspace.find_run(run):
                if not outcome.retry:
                    folder.update_state(fault="failed", cause=outcome.cause)
                folder.log(f"{'Crashed' if outcome.retry else 'Failed'}: {outcome.cause}\n{outcome.trace}".rstrip())
