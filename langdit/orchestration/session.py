"""One pass over the runs of some plans: check everything, prepare what is missing, and follow the scheduler."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from langdit.data.assets import publish_scorer
from langdit.errors import InputError
from langdit.orchestration import preflight
from langdit.orchestration.capacity import NodeGroup, idle_gpus, this_machine
from langdit.orchestration.in_process import InProcessScheduler
from langdit.orchestration.messages import Event, Job, Outcome, Scheduler
from langdit.orchestration.monitor import POLL_SECONDS, RunMonitor
from langdit.orchestration.observer import Observer
from langdit.orchestration.outside import OutsideScorer
from langdit.orchestration.preparation import make_run_folders, note_lost_probes, prepare_data, store_starting_weights
from langdit.orchestration.ray.launcher import SchedulerProcess
from langdit.orchestration.signals import LeaseLost
from langdit.sweep.inputs import local_inputs
from langdit.sweep.plan import SweepPlan, distinct_runs
from langdit.sweep.run import Run
from langdit.text import listed
from langdit.tracking.background import BackgroundMirror
from langdit.workspace.run_folders.status import run_status
from langdit.workspace.workspace import Workspace

_MOST_NAMED = 4
LeaseCheck = Callable[[], bool]
"""Says whether the lease on a workspace on S3 has been lost."""
TimeCheck = Callable[[Sequence[Run], int | None], None]
"""May refuse the unfinished runs. It is told how many of them a cluster can hold at once, if one was joined."""


@dataclass(frozen=True)
class Failure:
    """A run that did not get done, with its cause and the location of its log."""

    label: str
    status: str
    cause: str
    log: str


@dataclass(frozen=True)
class Placement:
    """Where the runs go: to a Ray cluster's address, to this process, or by default to an embedded Ray."""

    address: str | None = None
    in_process: bool = False


class Session:
    """Does whatever is missing of the plans' runs. A command has one session, and one more for each round."""

    def __init__(self, workspace: Workspace, plans: Sequence[SweepPlan], observer: Observer, placement: Placement):
        self._workspace = workspace
        self._observer = observer
        self._placement = placement
        self._plans = plans
        self._runs = distinct_runs(plans)
        self._plugins = tuple({plugin.id: plugin for plan in plans for plugin in plan.plugins}.values())
        self._outcomes: dict[str, Outcome] = {}

    def run(
        self, lock_workspace: Callable[[], LeaseCheck], check_time: TimeCheck, record_study: Callable[[], None]
    ) -> list[Failure]:
        """Gives the runs that failed or diverged. A search expects some values to diverge, so those are left out.

        The functions are methods of `SweepRunner`. `lock_workspace` is called before anything is written,
        `check_time` before the data is prepared, and `record_study` once the input is known to be good.
        """
        workspace = self._workspace
        observer = self._observer
        preflight.warn_of_idle_plugins(self._plugins, observer)
        preflight.repair_parents(workspace, self._runs, observer)
        preflight.find_restored_checkpoints(workspace, self._runs)
        unfinished, unprobed = self._pending_runs()
        self._check_machine(unfinished)
        preflight.require_inputs(workspace, local_inputs(unfinished))
        outside = OutsideScorer(workspace, self._plans, observer)
        scorers = preflight.fetch_scorers(unfinished)
        pending = unfinished + self._probed_here(unprobed)
        self._lease_is_lost = lock_workspace()
        preflight.check_stored_corpora(workspace, self._runs)
        store_starting_weights(workspace, unfinished, observer)

        # The mirror is closed last, so that its final update sees the runs as they ended.
        with ExitStack() as mirroring, ExitStack() as scheduling:
            scheduler = None
            cluster_room = None
            if pending and self._placement.address is not None:
                # Quick checks come before a GPU node is started, and the cluster's before hours of tokenising.
                preflight.check_corpora(workspace, pending)
                scheduler = self._start_scheduler(pending, scheduling)
                ready = self._await_cluster(scheduler)
                cluster_room = ready.runs_at_once
                self._warn_of_idle_gpus(ready.nodes, pending)
                scorers = {key: publish_scorer(workspace, folder) for key, folder in scorers.items()}
            elif not self._placement.in_process and any(run.resources.device == "cuda" for run in unfinished):
                self._warn_of_idle_gpus(this_machine("cuda"), pending)
            check_time(unfinished, cluster_room)
            already_shown = {key for run in self._runs if workspace.find_run(run) for key in run.data_shares}
            prepare_data(workspace, pending, observer, already_shown)
            outside.score()
            self._check_lease()
            record_study()
            make_run_folders(workspace, self._runs, self._plugins)
            note_lost_probes(workspace, self._runs, observer)

            done = len(self._runs) - len(pending) - len(self._outcomes)
            monitor = RunMonitor(workspace, pending, done, observer)
            mirroring.enter_context(BackgroundMirror(workspace, lambda: list(monitor.active), observer.warn))
            mirroring.callback(monitor.active.clear)
            if not pending:
                return self._failures()
            scheduler = scheduler or self._start_scheduler(pending, scheduling)
            scheduler.send(Job(runs=tuple(pending), plugins=self._plugins, scorers=scorers))
            gave_up = monitor.follow(scheduler, self._check_lease)

        self._outcomes |= monitor.outcomes
        failures = self._failures()
        if left := len(pending) - len(monitor.outcomes):
            cause = gave_up or "Ray ended before they did. Run the same command again."
            failures.append(Failure(f"{left} run(s)", "stopped", cause, scheduler.log_url))
        return failures

    def _pending_runs(self) -> tuple[list[Run], list[Run]]:
        """The unfinished runs, and those that lack only probes. One that diverged is a result, and is never retried."""
        unfinished = []
        unprobed = []
        for run in self._runs:
            now = run_status(run, self._workspace.find_run(run))
            if now.status == "diverged":
                self._outcomes[run.run_id] = Outcome(status="diverged", cause=now.cause)
            elif now.status != "done":
                preflight.check_checkpoints(self._workspace, run, now)
                unfinished.append(run)
            elif now.missing_probes:
                unprobed.append(run)
        return unfinished, unprobed

    def _check_machine(self, runs: Sequence[Run]) -> None:
        if self._placement.address is None:
            preflight.check_machine(runs, one_worker=self._placement.in_process)

    def _probed_here(self, finished: list[Run]) -> list[Run]:
        """The runs, unless their device or corpus is not at hand. Their results need neither, and are still shown."""
        try:
            self._check_machine(finished)
            preflight.check_corpora(self._workspace, finished)
        except InputError as error:
            labels = [run.label for run in finished]
            self._observer.warn(f"Probes are left out of {listed(labels, _MOST_NAMED)}: {error}")
            return []
        return finished

    def _start_scheduler(self, pending: Sequence[Run], stack: ExitStack) -> Scheduler:
        demands = list(dict.fromkeys(run.resources for run in pending))
        bfloat16 = any(map(preflight.uses_bfloat16, pending))
        if self._placement.in_process:
            return InProcessScheduler(self._workspace, None, demands, bfloat16)
        address = self._placement.address
        return stack.enter_context(SchedulerProcess(self._workspace, address, demands, bfloat16, self._observer.note))

    def _await_cluster(self, scheduler: Scheduler) -> Event:
        """Gives the scheduler's `ready` event, once it has checked the cluster."""
        while True:
            event = scheduler.next_event(POLL_SECONDS)
            if event is None:
                continue
            if event.kind == "ready":
                return event
            if event.kind == "closed":
                address = self._placement.address
                raise InputError(f"could not join the cluster at {address}. Ray's log is {scheduler.log_url}")
            self._observer.note(event.message)

    def _warn_of_idle_gpus(self, nodes: Sequence[NodeGroup], pending: Sequence[Run]) -> None:
        if warning := idle_gpus(nodes, [run.resources for run in pending]):
            self._observer.warn(warning)

    def _check_lease(self) -> None:
        if self._lease_is_lost():
            self._observer.warn("The lease on the workspace could not be renewed.")
            raise LeaseLost

    def _failures(self) -> list[Failure]:
        failures = []
        for run in self._runs:
            outcome = self._outcomes.get(run.run_id)
            only_tunes = all(request.tuning_for for request in (run, *run.others))
            if outcome and outcome.status != "done" and not (outcome.status == "diverged" and only_tunes):
                folder = self._workspace.find_run(run)
                failures.append(Failure(run.label, outcome.status, outcome.cause, folder.log_url if folder else ""))
        return failures
