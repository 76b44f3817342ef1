"""Follows the scheduler's events, and tells the observer how the runs are doing."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from langdit.orchestration.messages import Event, Outcome, Scheduler
from langdit.orchestration.observer import Observer
from langdit.sweep.run import Run
from langdit.workspace.run_folders.status import activity, run_status
from langdit.workspace.workspace import Workspace

POLL_SECONDS = 1.0


class RunMonitor:
    """Collects the outcomes of a command's runs, and passes their progress and warnings on to the observer."""

    def __init__(self, workspace: Workspace, pending: Sequence[Run], reused: int, observer: Observer) -> None:
        self.active: dict[str, float] = {}
        """By run id, when each run that is going now was started."""
        self.outcomes: dict[str, Outcome] = {}
        """By run id, how each finished run ended."""
        self._workspace = workspace
        self._observer = observer
        self._runs = {run.run_id: run for run in pending}
        self._warnings_shown: dict[str, int] = {}
        steps = {}
        for run in pending:
            status = run_status(run, workspace.find_run(run))
            self._warnings_shown[run.run_id] = len(status.state.warnings)
            steps[run.run_id] = max(status.step, run.first_step)
        observer.planned(pending, steps, reused)

    def follow(self, scheduler: Scheduler, check_lease: Callable[[], None]) -> str:
        """Handles the scheduler's events until it closes. If it gave up, this gives the cause."""
        polled_at = 0.0
        while True:
            event = scheduler.next_event(POLL_SECONDS)
            if event is not None:
                if event.kind == "closed":
                    return event.message
                self._handle(event)
            check_lease()
            if time.monotonic() - polled_at >= POLL_SECONDS:
                polled_at = time.monotonic()
                for run_id in self.active:
                    with suppress(OSError):  # The view can wait for a store that is briefly away.
                        self._show_progress(self._runs[run_id])

    def _handle(self, event: Event) -> None:
        if event.kind == "note":
            self._observer.note(event.message)
        elif event.message:
            self._observer.warn(event.message)
        if event.kind == "started":
            self.active[event.run_id] = time.time()
        elif event.kind == "ended":
            run = self._runs[event.run_id]
            with suppress(OSError):
                self._show_warnings(run)
            self.active.pop(run.run_id, None)
            if event.outcome is not None:
                self.outcomes[run.run_id] = event.outcome
            self._observer.ended(run, event.outcome)

    def _show_progress(self, run: Run) -> None:
        folder = self._workspace.find_run(run)
        progress = folder.progress() if folder else {}
        is_of_this_attempt = progress.get("time", 0) >= self.active[run.run_id]
        phase = activity(progress) if is_of_this_attempt else "starting"
        self._observer.advanced(run, progress.get("step", run.first_step), phase)
        self._show_warnings(run)

    def _show_warnings(self, run: Run) -> None:
        folder = self._workspace.find_run(run)
        if folder is None:
            return
        for warning in folder.state().warnings[self._warnings_shown[run.run_id] :]:
            self._warnings_shown[run.run_id] += 1
            self._observer.warn(f"{run.label}: {warning}")
