"""The process that holds Ray: it connects to a cluster, runs a Tuner over a job's runs, and sends events."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray import tune
from ray.tune.search import Searcher

from langdit.errors import InputError, StoreError
from langdit.orchestration.capacity import runs_at_once
from langdit.orchestration.messages import Event, Job, Outcome, Setup
from langdit.orchestration.ray import cluster
from langdit.orchestration.ray.kv_store import KVStore
from langdit.orchestration.ray.starts import StartWatch
from langdit.orchestration.ray.teardown import OUT_OF_TIME, keep_log, kill_session
from langdit.orchestration.ray.trial import run_trial, trial_resources
from langdit.orchestration.ray.trial_worker import TrialConfig
from langdit.orchestration.ray.watchdog import Watchdog
from langdit.orchestration.run_queue import RunQueue
from langdit.processes import Parent
from langdit.workspace.workspace import Workspace

_ORPHAN_CHECK_SECONDS = 2.0
_CLUSTER_RETRY_SECONDS = 30.0
"""Ray takes about this long to notice a lost node. A quicker retry would be placed on it, and wasted."""
_DIED = "its process died: it was killed, its node was lost, or memory ran out (then lower resources.micro_batch)."
Emit = Callable[[Event], None]


class QueueSearcher(Searcher):
    """Hands Tune one attempt at a time, so that retries, parents and other sweeps' locks need no second Tuner."""

    def __init__(self, setup: Setup, job: Job, emit: Emit, stopping: threading.Event, watchdog: Watchdog) -> None:
        super().__init__()
        self._setup = setup
        self._stopping = stopping
        self._watchdog = watchdog
        retry_seconds = _CLUSTER_RETRY_SECONDS if setup.address else 0
        self._queue = RunQueue(Workspace(setup.workspace), job, emit, retry_seconds)
        self._running: dict[str, Job] = {}
        self._ended: list[tuple[Job, Outcome]] = []
        """Attempts that the queue has yet to take back, because the store was away."""

    def suggest(self, trial_id: str) -> Any:
        try:
            self._hand_back()
            job = None if self._stopping.is_set() else self._queue.take()
        except StoreError:
            job = None  # Tune asks again, and the runs go on meanwhile.
        if job is None:
            return Searcher.FINISHED if self._stopping.is_set() or self._queue.is_empty else None
        self._running[trial_id] = job
        self._watchdog.watch(trial_id, job.run.resources)
        return TrialConfig(trial_id, self._setup, job).to_dict()

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        posted = KVStore(self._setup.session_id).pop_outcome(trial_id)
        stalled = self._watchdog.release(trial_id)
        outcome = stalled or posted or Outcome(status="failed", cause=_DIED, retry=True)
        if self._stopping.is_set() and outcome.retry:
            outcome = Outcome(status="partial")
        self._ended.append((self._running.pop(trial_id), outcome))
        with suppress(StoreError):
            self._hand_back()

    def _hand_back(self) -> None:
        while self._ended:
            self._queue.hand_back(*self._ended[0])
            del self._ended[0]

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune saves its searcher, but a new command starts a fresh Tuner over whatever the workspace lacks.

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


def _release_orphans() -> None:
    while True:
        time.sleep(_ORPHAN_CHECK_SECONDS)
        with suppress(Exception):  # Tried again in a moment.
            cluster.release_orphaned_reservations()


def _connect(setup: Setup, emit: Emit) -> tuple[Event, bool]:
    """Starts or joins the cluster, and checks it. Gives the `ready` event, and whether there is an autoscaler."""
    if setup.address is None:
        cluster.start_embedded(Path(setup.scratch))
    else:
        cluster.join(setup.address)
    of_autoscaler = cluster.autoscaler_groups(setup)
    groups = cluster.node_groups(of_autoscaler)
    where = "the cluster" if setup.address else "this machine"
    limits = [runs_at_once(groups, demand, where) for demand in setup.demands]
    if setup.address is not None:
        if not all(map(cluster.has_node_for, setup.demands)):
            emit(Event(kind="note", message="Waiting for the autoscaler to start a worker node."))
        cluster.check_nodes(setup)
    asked = [demand.parallel for demand in setup.demands if demand.parallel]
    return Event(kind="ready", runs_at_once=min([max(limits), *asked]), nodes=tuple(groups)), bool(of_autoscaler)


def _tune(setup: Setup, job: Job, parallel: int, emit: Emit, stopping: threading.Event, watchdog: Watchdog) -> None:
    if any(run.resources.uses_ray_train for run in job.runs):
        threading.Thread(target=_release_orphans, daemon=True).start()
    # No Tune scheduler: stopping trials early would bias the comparison.
    tune.Tuner(
        tune.with_resources(run_trial, trial_resources),
        tune_config=tune.TuneConfig(
            search_alg=QueueSearcher(setup, job, emit, stopping, watchdog),
            num_samples=-1,
            max_concurrent_trials=parallel,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: str(trial.trial_id),
        ),
        run_config=tune.RunConfig(name="tune", storage_path=setup.scratch, verbose=0),
    ).fit()


def _exit(setup: Setup, code: int, parent: Parent) -> NoReturn:
    """Kills the embedded cluster and exits. Everything is in the workspace by now, so nothing is lost."""
    sys.stderr.flush()
    kill_session(os.getpid())
    if os.getppid() != parent.pid:
        parent.delete_temporary_folder()
        with suppress(Exception):  # There is nobody left to tell.
            keep_log(Workspace(setup.workspace), setup)
    os._exit(code)


def schedule(parent: Parent, setup: Setup) -> NoReturn:
    """Connects to Ray, waits for the parent's job and runs it. If the parent asks or dies, it stops the runs."""
    kv_store = KVStore(setup.session_id)
    tuning = threading.Event()

    def give_up(cause: str) -> None:
        parent.send(Event(kind="closed", message=cause))
        _exit(setup, 1, parent)

    watchdog = Watchdog(kv_store, give_up)

    def stop_when_asked() -> None:
        parent.wants_stop.wait()
        if not tuning.is_set():
            _exit(setup, 1, parent)
        threading.Thread(target=kv_store.order_stop, daemon=True).start()  # It blocks if Ray's store has gone.
        grace = watchdog.stop_grace()
        parent.send(Event(kind="stopping", seconds=grace))
        time.sleep(grace)
        _exit(setup, OUT_OF_TIME, parent)

    threading.Thread(target=stop_when_asked, daemon=True).start()
    code = 0
    try:
        ready, is_autoscaled = _connect(setup, parent.send)
        # `ray job stop` signals this process too. The sweep's own process then orders the stop, as for Ctrl-C.
        signal.signal(signal.SIGTERM, lambda *_: None)
        parent.send(ready)
        job = Job.model_validate_json(parent.receive())
        tuning.set()
        watchdog.start(StartWatch(is_autoscaled))
        _tune(setup, job, ready.runs_at_once, parent.send, parent.wants_stop, watchdog)
        if setup.address is not None:
            ray.shutdown()
    except InputError as error:
        parent.send(Event(kind="refused", message=str(error)))
    except BaseException:
        traceback.print_exc()
        code = 1
    _exit(setup, code, parent)
