"""Which job runs next. Completion is read from the workspace, never from Tune, which counts a stopped trial as done."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from filelock import Timeout

from langdit.orchestration.jobs import Event, Job, Outcome
from langdit.workspace.results import Standing, standing
from langdit.workspace.workspace import Workspace

_RECHECK_SECONDS = 2.0
_LOCK_SECONDS = 5.0


class JobQueue:
    def __init__(
        self, workspace: Workspace, jobs: Sequence[Job], emit: Callable[[Event], None], retry_seconds: float = 0
    ) -> None:
        self._workspace, self._emit, self._retry_seconds = workspace, emit, retry_seconds
        self._order = {job.run_id: place for place, job in enumerate(jobs)}
        self._waiting = list(jobs)
        self._running: dict[str, int] = {}
        """For each running job, the step of its latest checkpoint when it started."""
        self._crashes: dict[str, int] = {}
        self._busy_until: dict[str, float] = {}

    @property
    def is_empty(self) -> bool:
        return not self._waiting and not self._running

    def _standing(self, job: Job) -> Standing:
        return standing(self._workspace.find_run(job.run_id), job.last_step, job.slots)

    def _must_wait(self, job: Job) -> bool:
        if job.parent_run_id in self._running or any(other.run_id == job.parent_run_id for other in self._waiting):
            return True
        if self._busy_until.get(job.run_id, 0) > time.monotonic():
            return True
        if not self._workspace.is_locked(job.run_id):
            return False
        if job.run_id not in self._busy_until and job.run_id not in self._crashes:
            self._emit(Event(kind="note", message=f"{job.label} is held by another process; it is left for later."))
        self._busy_until[job.run_id] = time.monotonic() + _RECHECK_SECONDS
        return True

    def _settled(self, job: Job, now: Standing) -> Outcome | None:
        """The outcome of a job that needs no attempt: another sweep ended it, or it has nothing to start from."""
        if now.status == "done":
            return Outcome(status="done")
        if now.status == "diverged":
            return Outcome(status="diverged", cause=now.cause)
        parent = self._workspace.find_run(job.parent_run_id) if job.parent_run_id else None
        if parent is not None and not now.step and job.first_step not in parent.checkpoint_steps():
            return Outcome(
                status="failed", cause=f"the run that it continues has no checkpoint at step {job.first_step}."
            )
        return None

    def take(self) -> Job | None:
        """The first job that can start now."""
        for job in list(self._waiting):
            if self._must_wait(job):
                continue
            now = self._standing(job)
            outcome = self._settled(job, now)
            self._waiting.remove(job)  # Only now, so that a read which fails loses no job.
            if outcome:
                self._finish(job, outcome)
                continue
            self._running[job.run_id] = now.step
            self._emit(Event(kind="started", run_id=job.run_id))
            return job
        return None

    def hand_back(self, job: Job, outcome: Outcome) -> None:
        now = self._standing(job)
        started_at = self._running.pop(job.run_id)
        if now.status == "done":
            self._finish(job, Outcome(status="done"))
        elif outcome.status == "busy":
            self._requeue(job, "")
        elif outcome.status == "crashed":
            # Only crashes without progress count: a week on spot machines may see many that do no harm.
            crashes = self._crashes[job.run_id] = 1 + (0 if now.step > started_at else self._crashes.get(job.run_id, 0))
            if crashes > job.resources.retries:
                self._finish(job, outcome.model_copy(update={"status": "failed"}))
            else:
                self._record(job, outcome)
                self._busy_until[job.run_id] = time.monotonic() + crashes * self._retry_seconds
                self._requeue(
                    job, f"{job.label} is tried again ({crashes} of {job.resources.retries}): {outcome.cause}"
                )
        elif outcome.status == "done":
            self._finish(
                job, Outcome(status="failed", cause="its worker finished, but the workspace lacks the results.")
            )
        else:
            self._finish(job, outcome)

    def _requeue(self, job: Job, message: str) -> None:
        self._waiting = sorted([*self._waiting, job], key=lambda waiting: self._order[waiting.run_id])
        self._emit(Event(kind="requeued", run_id=job.run_id, message=message))

    def _finish(self, job: Job, outcome: Outcome) -> None:
        if outcome.status == "failed":
            self._record(job, outcome)
        self._emit(Event(kind="finished", run_id=job.run_id, outcome=outcome))

    def _record(self, job: Job, outcome: Outcome) -> None:
        # The disk may be full, or a dying worker may still hold the lock. The event carries the cause all the same.
        with suppress(OSError, Timeout), self._workspace.lock(job.run_id).acquire(timeout=_LOCK_SECONDS):
            if folder := self._workspace.find_run(job.run_id):
                if outcome.status == "failed":
                    folder.update_state(fault="failed", cause=outcome.cause)
                folder.log(f"{outcome.status.capitalize()}: {outcome.cause}\n{outcome.trace}".rstrip())
