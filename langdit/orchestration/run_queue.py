"""Decides which run goes next, and whether one that has ended is tried again.

Completion is read from the workspace, never from Tune, which counts a stopped trial as done.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from filelock import Timeout

from langdit.evaluation.stages import next_plugins
from langdit.orchestration.messages import Event, Job, Outcome
from langdit.sweep.run import Run
from langdit.workspace.run_folders.status import RunStatus, run_status
from langdit.workspace.workspace import Workspace

_RECHECK_SECONDS = 2.0
_LOCK_SECONDS = 5.0


class RunQueue:
    """A command's unfinished runs. A scheduler calls `take` for an attempt, and `hand_back` with its outcome."""

    def __init__(self, workspace: Workspace, job: Job, emit: Callable[[Event], None], retry_seconds: float = 0) -> None:
        self._workspace = workspace
        self._job = job
        self._emit = emit
        self._retry_seconds = retry_seconds
        self._order = {run.run_id: place for place, run in enumerate(job.runs)}
        self._waiting = list(job.runs)
        self._running: dict[str, RunStatus] = {}
        """For each running run, how far it had come when it started."""
        self._crashes: dict[str, list[str]] = {}
        """For each run that has crashed, the causes since it last made progress."""
        self._not_before: dict[str, float] = {}

    @property
    def is_empty(self) -> bool:
        """Whether no run is waiting or running."""
        return not self._waiting and not self._running

    def take(self) -> Job | None:
        """Gives the job of an attempt at the first run that can start now, if one can."""
        for run in list(self._waiting):
            if self._must_wait(run):
                continue
            folder = self._workspace.find_run(run)
            status = run_status(run, folder)
            outcome = self._outcome_without_attempt(run, status)
            plugin_ids = next_plugins(run, folder, status)
            self._waiting.remove(run)  # Only now, so that a read which fails loses no run.
            if outcome:
                self._finish(run, outcome)
                continue
            self._running[run.run_id] = status
            self._emit(Event(kind="started", run_id=run.run_id))
            return self._job.for_attempt(run, plugin_ids)
        return None

    def hand_back(self, job: Job, outcome: Outcome) -> None:
        """Takes the outcome of an attempt, and finishes its run or queues it again."""
        run = job.run
        folder = self._workspace.find_run(run)
        status = run_status(run, folder)
        needs_other_plugins = next_plugins(run, folder, status) != job.plugin_ids
        before = self._running.pop(run.run_id)
        # A plugin's probes wait until their run is done.
        has_more_to_do = needs_other_plugins or (status.status == "done" and before.status != "done")
        if status.needs_nothing:
            self._finish(run, Outcome(status="done"))
        elif (outcome.status == "partial" and outcome.retry) or (outcome.status == "done" and has_more_to_do):
            self._requeue(run, f"{run.label}: {outcome.cause}" if outcome.cause else "")
        elif outcome.retry:
            self._handle_crash(run, outcome, made_progress=status.step > before.step)
        elif outcome.status == "done":
            cause = "its worker finished, but the workspace lacks the results."
            self._finish(run, Outcome(status="failed", cause=cause))
        else:
            self._finish(run, outcome)

    def _must_wait(self, run: Run) -> bool:
        if run.parent_run_id in self._running or any(other.run_id == run.parent_run_id for other in self._waiting):
            return True
        if self._not_before.get(run.run_id, 0) > time.monotonic():
            return True
        if not self._workspace.is_locked(run.run_id):
            return False
        if run.run_id not in self._not_before and run.run_id not in self._crashes:
            self._emit(Event(kind="note", message=f"{run.label} is held by another process; it is left for later."))
        self._not_before[run.run_id] = time.monotonic() + _RECHECK_SECONDS
        return True

    def _outcome_without_attempt(self, run: Run, status: RunStatus) -> Outcome | None:
        """The outcome of a run that another sweep has ended, or that has nothing to start from."""
        if status.needs_nothing:
            return Outcome(status="done")
        if status.status == "diverged":
            return Outcome(status="diverged", cause=status.cause)
        parent = self._workspace.find_parent(run)
        if parent is not None and not status.step and run.first_step not in parent.checkpoint_steps():
            cause = f"the run that it continues has no checkpoint at step {run.first_step}."
            return Outcome(status="failed", cause=cause)
        return None

    def _handle_crash(self, run: Run, outcome: Outcome, made_progress: bool) -> None:
        causes = self._crashes.setdefault(run.run_id, [])
        if made_progress:  # A week on spot machines may see many crashes that do no harm.
            causes.clear()
        is_a_bug = outcome.may_be_a_bug and causes[-1:] == [outcome.cause]
        causes.append(outcome.cause)
        if is_a_bug or len(causes) > run.resources.retries:
            self._finish(run, outcome.model_copy(update={"retry": False}))
            return
        self._log_failure(run, outcome)
        self._not_before[run.run_id] = time.monotonic() + len(causes) * self._retry_seconds
        self._requeue(run, f"{run.label} is tried again ({len(causes)} of {run.resources.retries}): {outcome.cause}")

    def _requeue(self, run: Run, message: str) -> None:
        self._waiting = sorted([*self._waiting, run], key=lambda waiting: self._order[waiting.run_id])
        self._emit(Event(kind="ended", run_id=run.run_id, message=message))

    def _finish(self, run: Run, outcome: Outcome) -> None:
        if outcome.status == "failed":
            self._log_failure(run, outcome)
        self._emit(Event(kind="ended", run_id=run.run_id, outcome=outcome))

    def _log_failure(self, run: Run, outcome: Outcome) -> None:
        # The disk may be full, or a dying worker may still hold the lock. The event carries the cause all the same.
        with suppress(OSError, Timeout), self._workspace.lock(run.run_id).acquire(timeout=_LOCK_SECONDS):
            folder = self._workspace.find_run(run)
            if folder is None:
                return
            if not outcome.retry:
                folder.update_state(fault="failed", cause=outcome.cause)
            folder.log(f"{'Crashed' if outcome.retry else 'Failed'}: {outcome.cause}\n{outcome.trace}".rstrip())
