"""Following the scheduler's events, and telling the observer how the runs are doing."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from langdit.orchestration.messages import Event, Outcome, Scheduler
from langdit.orchestration.observer import Observer
from langdit.sweep.run import Run
from langdit.workspace.runs.status import activity, run_status
from langdit.workspace.workspace import Workspace

POLL_SECONDS = 1.0


class RunMonitor:
    def __init__(self, workspace: Workspace, pending: Sequence[Run], reused: int, observer: Observer) -> None:
        self._workspace, self._observer, self._runs = workspace, observer, {run.run_id: run for run in pending}
        self.active: dict[str, float] = {}
        """When each run that is going now was started."""
        self.outcomes: dict[str, Outcome] = {}
        found = {run.run_id: run_status(run, workspace.find_run(run)) for run in pending}
        self._warnings_shown = {run_id: len(now.state.warnings) for run_id, now in found.items()}
        observer.planned(pending, {run.run_id: max(found[run.run_id].step, run.first_step) for run in pending}, reused)

    def follow(self, scheduler: Scheduler, check_lease: Callable[[], None]) -> None:
        """Until the scheduler ends."""
        polled = 0.0
        while (event := scheduler.next_event(POLL_SECONDS)) is None or event.kind != "closed":
            if event is not None:
                self._handle(event)
            check_lease()
            if time.monotonic() - polled >= POLL_SECONDS:
                polled = time.monotonic()
                for run_id in self.active:
                    with suppress(OSError):  # The view can wait for a store that is briefly away.
                        self._poll(run_id)

    def _handle(self, event: Event) -> None:
        if event.message:
            (self._observer.note if event.kind == "note" else self._observer.warn)(event.message)
        if event.kind == "started":
            self.active[event.run_id] = time.time()
        elif event.kind == "ended":
            with suppress(OSError):
                self._show_warnings(event.run_id)
            self.active.pop(event.run_id, None)
            if event.outcome is not None:
                self.outcomes[event.run_id] = event.outcome
            self._observer.ended(self._runs[event.run_id], event.outcome)

    def _poll(self, run_id: str) -> None:
        folder, run = self._workspace.find_run(self._runs[run_id]), self._runs[run_id]
        progress = folder.progress() if folder else {}
        fresh = progress.get("time", 0) >= self.active[run_id]
        self._observer.advanced(run, progress.get("step", run.first_step), activity(progress) if fresh else "starting")
        self._show_warnings(run_id)

    def _show_warnings(self, run_id: str) -> None:
        folder = self._workspace.find_run(self._runs[run_id])
        for warning in folder.state().warnings[self._warnings_shown[run_id] :] if folder else ():
            self._warnings_shown[run_id] += 1
            self._observer.warn(f"{self._runs[run_id].label}: {warning}")
