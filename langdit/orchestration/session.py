"""One `sweep run`: check everything, prepare what is missing, then follow the scheduler to the end."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from filelock import Timeout

from langdit.data.assets import check_preparable, publish_model
from langdit.errors import InputError
from langdit.evaluation.scorer_files import fetch_scorer
from langdit.orchestration.capacity import check_this_machine
from langdit.orchestration.jobs import Event, Job, Outcome, Plan
from langdit.orchestration.launcher import SchedulerProcess
from langdit.orchestration.observer import Observer
from langdit.orchestration.planning import make_jobs, milestones, trials_by_run
from langdit.orchestration.preparation import prepare_data, sole_writer
from langdit.spec.sweep import Sweep
from langdit.tracking.background import BackgroundMirror
from langdit.training.checkpoint import Checkpoint, newest_sound_step, require_checkpoint
from langdit.workspace.results import standing
from langdit.workspace.run import RunFolder
from langdit.workspace.store import DamagedFileError
from langdit.workspace.workspace import Workspace

_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Failure:
    label: str
    status: str
    cause: str
    log: str


class Session:
    def __init__(
        self,
        workspace: Workspace,
        sweeps: Sequence[Sweep],
        observer: Observer,
        address: str | None,
        retrain: Collection[str],
    ) -> None:
        """`retrain` holds the ids of runs to redo."""
        self._workspace, self._sweeps, self._observer, self._address = workspace, sweeps, observer, address
        self._trials = trials_by_run(sweeps)
        self._jobs = {job.run_id: job for job in make_jobs(sweeps)}
        self._retrained = workspace.descendants(set(retrain)) if retrain else set()
        self._active: dict[str, float] = {}
        self._warnings_shown: dict[str, int] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._cut_short: list[Failure] = []
        self._lease_lost: Callable[[], bool] = lambda: False

    def run(self) -> list[Failure]:
        """Raises InputError before anything has trained, and KeyboardInterrupt once the runs have stopped."""
        with ExitStack() as stack:
            if self._workspace.exists:
                self._take_lease(stack)
                self._repair_parents()
            pending = self._pending()
            demands = list(dict.fromkeys(job.resources for job in pending))
            if self._address is None:
                self._check_machine(pending)
            scorers = self._fetch_scorers(pending)
            if not self._workspace.exists:
                self._workspace.create()
                self._take_lease(stack)
            with ExitStack() as ray:
                scheduler = None
                variants = [trial.variant for job in pending for _, trial in self._trials[job.run_id]]
                if pending and self._address is not None:
                    # Quick checks come before a GPU node is started, and the cluster's before hours of tokenising.
                    for variant in {variant.data_key: variant for variant in variants}.values():
                        with variant.blamed("data.source"):
                            check_preparable(self._workspace, variant)
                    scheduler = ray.enter_context(SchedulerProcess(self._workspace, self._address, demands))
                    self._await_cluster(scheduler)
                prepare_data(self._workspace, variants, self._observer)
                self._check_lease()
                steps = self._register(pending)
                stack.enter_context(BackgroundMirror(self._workspace, lambda: list(self._active), self._observer.warn))
                stack.callback(self._active.clear)
                self._observer.planned(pending, steps, len(self._jobs) - len(pending) - len(self._outcomes))
                if pending:
                    scheduler = scheduler or ray.enter_context(SchedulerProcess(self._workspace, None, demands))
                    self._follow(scheduler, pending, scorers)
        return self._failures() + self._cut_short

    def _take_lease(self, stack: ExitStack) -> None:
        self._lease_lost = stack.enter_context(sole_writer(self._workspace, self._observer))

    def _check_lease(self) -> None:
        if self._lease_lost():
            self._observer.warn("The lease on the workspace could not be renewed.")
            raise KeyboardInterrupt

    @property
    def has_yet_to_set_aside(self) -> bool:
        return bool(self._retrained)

    def _folder(self, run_id: str | None) -> RunFolder | None:
        return None if run_id is None or run_id in self._retrained else self._workspace.find_run(run_id)

    def _repair_parents(self) -> None:
        """A damaged checkpoint that a new run would start from is set aside now, so that its parent redoes it."""
        for job in self._jobs.values():
            parent, own = self._folder(job.parent_run_id), self._folder(job.run_id)
            if parent is None or parent.checkpoint_steps()[-1:] != [job.first_step] or (own and own.checkpoint_steps()):
                continue
            try:
                with self._workspace.lock(str(job.parent_run_id)).acquire(timeout=0):
                    if newest_sound_step(parent) != job.first_step:
                        self._observer.warn(parent.state().warnings[-1])
            except Timeout:
                continue  # Another sweep is writing it.

    def _pending(self) -> list[Job]:
        pending = []
        for job in self._jobs.values():
            folder = self._folder(job.run_id)
            now = standing(folder, job.last_step, job.slots)
            if now.status == "diverged":
                self._outcomes[job.run_id] = Outcome(status="diverged", cause=now.cause)
            elif now.status != "done":
                pending.append(job)
                self._check_checkpoints(job, folder, now.slots)
        return pending

    def _check_checkpoints(self, job: Job, folder: RunFolder | None, evaluated: Collection[tuple[int, str]]) -> None:
        reached = max(folder.checkpoint_steps(), default=0) if folder else 0
        if folder is not None and reached:
            with suppress(DamagedFileError):  # The worker mends damage. A newer format is refused here.
                Checkpoint.of(folder, reached).manifest()
        for slot in job.slots:
            if folder is not None and slot[0] <= reached and slot not in evaluated:
                require_checkpoint(folder, slot[0], "eval.steps")
        parent = self._folder(job.parent_run_id)
        if parent is not None and not reached and max(parent.checkpoint_steps(), default=0) > job.first_step:
            require_checkpoint(parent, job.first_step, "train.continue_from")

    def _check_machine(self, pending: Sequence[Job]) -> None:
        for demand, job in {job.resources: job for job in pending}.items():
            with self._trials[job.run_id][0][1].variant.blamed("resources.workers", "resources.device"):
                check_this_machine([demand])

    def _fetch_scorers(self, pending: Sequence[Job]) -> dict[str, str]:
        variants = [trial.variant for job in pending if job.due for _, trial in self._trials[job.run_id]]
        folders = {}
        for pin, variant in {variant.pins["eval.scorer"]: variant for variant in variants}.items():
            with variant.blamed("eval.scorer"):
                folders[pin] = str(fetch_scorer(variant.spec.eval.scorer))
        return folders

    def _await_cluster(self, scheduler: SchedulerProcess) -> None:
        while (event := scheduler.next_event(_POLL_SECONDS)) is None or event.kind != "ready":
            if event is not None and event.kind == "closed":
                raise InputError(f"could not join the cluster at {self._address}. Ray's log is {scheduler.log_url}")
            if event is not None:
                self._observer.note(event.message)

    def _register(self, pending: Sequence[Job]) -> dict[str, int]:
        """Makes the folders and the sweeps' records. Gives the step that each pending job has reached."""
        # Other sweeps may evaluate or continue a retrained run at the steps that the old one kept.
        kept_before = {
            run_id: folder.protected_steps()
            for run_id in self._retrained
            if (folder := self._workspace.find_run(run_id))
        }
        self._set_aside()
        for run_id, kept in milestones(self._sweeps).items():
            self._workspace.make_run(self._trials[run_id][0][1]).protect(kept | kept_before.get(run_id, set()))
        for sweep in self._sweeps:
            self._workspace.record_sweep(sweep)
        self._retrained = set()
        steps = {}
        for job in pending:
            now = standing(self._folder(job.run_id), job.last_step, job.slots)
            steps[job.run_id], self._warnings_shown[job.run_id] = max(now.step, job.first_step), len(now.state.warnings)
        return steps

    def _set_aside(self) -> None:
        folders = {run_id: folder for run_id in self._retrained if (folder := self._workspace.find_run(run_id))}
        with ExitStack() as locks:
            for run_id, folder in folders.items():
                try:
                    locks.enter_context(self._workspace.lock(run_id).acquire(timeout=_POLL_SECONDS))
                except Timeout:
                    raise InputError(f"--retrain: another sweep is training {folder.path}. Stop it first.") from None
            # Children first: were this killed halfway, none may be left that continues a parent which is gone.
            for folder in sorted(
                folders.values(),
                key=lambda folder: folder.about()["identity"].get("train.continue_from.step", 0),
                reverse=True,
            ):
                self._observer.note(f"Set aside: {self._workspace.set_aside(folder)}")

    def _follow(self, scheduler: SchedulerProcess, pending: Sequence[Job], scorers: dict[str, str]) -> None:
        if self._address is not None:
            scorers = {pin: publish_model(self._workspace, folder) for pin, folder in scorers.items()}
        plugins = {(plugin.digest, plugin.module): plugin for sweep in self._sweeps for plugin in sweep.plugins}
        scheduler.send(Plan(jobs=tuple(pending), plugins=tuple(plugins.values()), scorers=scorers))
        polled = 0.0
        try:
            while (event := scheduler.next_event(_POLL_SECONDS)) is None or event.kind != "closed":
                if event is not None:
                    self._handle(event)
                self._check_lease()
                if time.monotonic() - polled >= _POLL_SECONDS:
                    polled = time.monotonic()
                    for run_id in self._active:
                        with suppress(OSError):  # The view can wait for a store that is briefly away.
                            self._poll(run_id)
        except KeyboardInterrupt:
            self._observer.note("Stopping: the runs are writing their checkpoints.")
            raise
        if left := sum(job.run_id not in self._outcomes for job in pending):
            cause = "Ray ended before they did. Run the same command again."
            self._cut_short = [Failure(f"{left} run(s)", "stopped", cause, scheduler.log_url)]

    def _handle(self, event: Event) -> None:
        if event.message:
            (self._observer.note if event.kind == "note" else self._observer.warn)(event.message)
        if event.kind == "started":
            self._active[event.run_id] = time.time()
        elif event.kind in ("requeued", "finished"):
            with suppress(OSError):
                self._show_warnings(event.run_id)
            self._active.pop(event.run_id, None)
            if event.outcome is not None:
                self._outcomes[event.run_id] = event.outcome
            self._observer.ended(self._jobs[event.run_id], event.outcome)

    def _poll(self, run_id: str) -> None:
        folder, job = self._folder(run_id), self._jobs[run_id]
        progress = folder.progress() if folder else {}
        fresh = progress.get("time", 0) >= self._active[run_id]
        self._observer.advanced(job, progress.get("step", job.first_step), progress["phase"] if fresh else "starting")
        self._show_warnings(run_id)

    def _show_warnings(self, run_id: str) -> None:
        folder = self._folder(run_id)
        for warning in folder.state().warnings[self._warnings_shown[run_id] :] if folder else ():
            self._warnings_shown[run_id] += 1
            self._observer.warn(f"{self._jobs[run_id].label}: {warning}")

    def _failures(self) -> list[Failure]:
        return [
            Failure(
                self._jobs[run_id].label,
                outcome.status,
                outcome.cause,
                folder.log_url if (folder := self._folder(run_id)) else "",
            )
            for run_id, outcome in self._outcomes.items()
            if outcome.status != "done"
        ]
