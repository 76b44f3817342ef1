"""One `sweep run`: check everything, prepare what is missing, then follow the scheduler to the end."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from langdit.data.assets import check_preparable, publish_model
from langdit.errors import InputError
from langdit.orchestration import preflight as checks
from langdit.orchestration.in_process import InProcessScheduler
from langdit.orchestration.messages import Job, Outcome, Scheduler
from langdit.orchestration.monitor import POLL_SECONDS, RunMonitor
from langdit.orchestration.observer import Observer
from langdit.orchestration.preparation import STARTING, prepare_data, sole_writer
from langdit.orchestration.ray.launcher import SchedulerProcess
from langdit.orchestration.registration import register
from langdit.orchestration.signals import LeaseLost
from langdit.sweep.plan import SweepPlan, distinct_runs
from langdit.sweep.run import Run
from langdit.tracking.background import BackgroundMirror
from langdit.workspace.runs.folder import RunFolder
from langdit.workspace.runs.status import run_status
from langdit.workspace.studies import StudyRecord
from langdit.workspace.workspace import Workspace


@dataclass(frozen=True)
class Failure:
    label: str
    status: str
    cause: str
    log: str


@dataclass(frozen=True)
class Placement:
    """Where the runs go. By default Ray starts embedded."""

    address: str | None = None
    in_process: bool = False


class Session:
    def __init__(
        self,
        workspace: Workspace,
        sweeps: Sequence[SweepPlan],
        studies: Sequence[StudyRecord],
        observer: Observer,
        placement: Placement,
        retrain: Collection[str],
    ) -> None:
        """`retrain` holds the ids of runs to redo. The last of `studies` is this command's own."""
        self._workspace, self._sweeps, self._studies, self._observer = workspace, sweeps, studies, observer
        self._address, self._in_process = placement.address, placement.in_process
        self._starting = ExitStack()
        self._runs = distinct_runs(sweeps)
        self._retrained = workspace.descendants(set(retrain)) if retrain else set()
        self._outcomes: dict[str, Outcome] = {}
        self._lease_lost: Callable[[], bool] = lambda: False

    def run(self) -> list[Failure]:
        """Raises InputError before anything has trained, and KeyboardInterrupt once the runs have stopped."""
        workspace, observer, cut_short = self._workspace, self._observer, []
        checks.warn_of_idle_plugins(self._sweeps, observer)
        with ExitStack() as stack:
            if workspace.exists:
                workspace.create()  # It mends a damaged marker, and finds out if nothing can be written.
                self._take_lease(stack)
                checks.repair_parents(workspace, self._runs, self._folder, observer)
            pending = self._pending()
            variants, demands = pending, list(dict.fromkeys(run.resources for run in pending))
            bfloat16 = any(map(checks.uses_bfloat16, variants))
            if self._address is None:
                checks.check_machine(variants, self._in_process)
            scorers = checks.fetch_scorers(variants)
            if not workspace.exists:
                workspace.create()
                self._take_lease(stack)
            with ExitStack() as ray:
                scheduler: Scheduler | None = None
                if pending and self._address is not None:
                    # Quick checks come before a GPU node is started, and the cluster's before hours of tokenising.
                    for variant in {variant.data_key: variant for variant in variants}.values():
                        with variant.blamed("data.source"):
                            check_preparable(workspace, variant.data_key, variant.spec().data)
                    scheduler = ray.enter_context(
                        SchedulerProcess(workspace, self._address, demands, bfloat16, observer.note)
                    )
                    self._await_cluster(scheduler)
                begun = {run.data_key for run in self._runs if self._folder(run.run_id)}
                prepare_data(workspace, variants, observer, begun)
                self._check_lease()
                register(workspace, self._sweeps, self._studies, self._runs, self._retrained, observer)
                self._starting.close()
                self._retrained = set()
                follower = RunMonitor(
                    workspace, pending, len(self._runs) - len(pending) - len(self._outcomes), observer
                )
                stack.enter_context(BackgroundMirror(workspace, lambda: list(follower.active), observer.warn))
                stack.callback(follower.active.clear)
                if pending:
                    if self._in_process:
                        scheduler = InProcessScheduler(workspace, None, demands, bfloat16)
                    scheduler = scheduler or ray.enter_context(
                        SchedulerProcess(workspace, None, demands, bfloat16, observer.note)
                    )
                    scheduler.send(self._plan(pending, scorers))
                    follower.follow(scheduler, self._check_lease)
                    self._outcomes |= follower.outcomes
                    if left := len(pending) - len(follower.outcomes):
                        cause = "Ray ended before they did. Run the same command again."
                        cut_short = [Failure(f"{left} run(s)", "stopped", cause, scheduler.log_url)]
        return self._failures() + cut_short

    @property
    def has_yet_to_set_aside(self) -> bool:
        return bool(self._retrained)

    def _take_lease(self, stack: ExitStack) -> None:
        self._lease_lost = stack.enter_context(sole_writer(self._workspace, self._observer))
        stack.enter_context(self._starting).enter_context(self._workspace.present(STARTING))
        stack.enter_context(self._workspace.present(self._studies[-1].id))

    def _check_lease(self) -> None:
        if self._lease_lost():
            self._observer.warn("The lease on the workspace could not be renewed.")
            raise LeaseLost

    def _folder(self, run_id: str | None) -> RunFolder | None:
        return None if run_id is None or run_id in self._retrained else self._workspace._index.find(run_id)

    def _pending(self) -> list[Run]:
        pending = []
        for run in self._runs:
            now = run_status(run, self._folder(run.run_id))
            if now.status == "diverged":
                self._outcomes[run.run_id] = Outcome(status="diverged", cause=now.cause)
            elif now.status != "done":
                pending.append(run)
                checks.check_checkpoints(run, now, self._folder)
        return pending

    def _await_cluster(self, scheduler: Scheduler) -> None:
        while (event := scheduler.next_event(POLL_SECONDS)) is None or event.kind != "ready":
            if event is not None and event.kind == "closed":
                raise InputError(f"could not join the cluster at {self._address}. Ray's log is {scheduler.log_url}")
            if event is not None:
                self._observer.note(event.message)

    def _plan(self, pending: Sequence[Run], scorers: dict[str, str]) -> Job:
        if self._address is not None:
            scorers = {pin: publish_model(self._workspace, folder) for pin, folder in scorers.items()}
        plugins = {plugin.id: plugin for sweep in self._sweeps for plugin in sweep.plugins}
        return Job(runs=tuple(pending), plugins=tuple(plugins.values()), scorers=scorers)

    def _failures(self) -> list[Failure]:
        return [
            Failure(
                run.label, outcome.status, outcome.cause, folder.log_url if (folder := self._folder(run.run_id)) else ""
            )
            for run in self._runs
            if (outcome := self._outcomes.get(run.run_id)) and outcome.status != "done"
        ]
