"""The process that holds Ray: it reads a setup and a plan, runs a Tuner over the runs, and writes events."""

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
from langdit.orchestration.ray.attempt import packed
from langdit.orchestration.ray.kv_store import KVStore
from langdit.orchestration.ray.launcher import OUT_OF_TIME, keep_log
from langdit.orchestration.ray.process_group import end_session
from langdit.orchestration.ray.trial import run_trial, trial_resources
from langdit.orchestration.ray.watchdog import Watchdog
from langdit.orchestration.run_queue import RunQueue
from langdit.workspace.workspace import Workspace

_ORPHAN_CHECK_SECONDS = 2.0
_CLUSTER_RETRY_SECONDS = 30.0
"""Ray takes about this long to notice a lost node. A quicker retry would be placed on it, and wasted."""
_DIED = "its process died: it was killed, its node was lost, or memory ran out (then lower resources.micro_batch)."
Emit = Callable[[Event], None]


class QueueSearcher(Searcher):
    """Hands Tune one attempt at a time, so that retries, parents and other sweeps' locks need no second Tuner."""

    def __init__(self, setup: Setup, plan: Job, emit: Emit, stopping: threading.Event, watchdog: Watchdog) -> None:
        super().__init__()
        self._setup, self._stopping, self._watchdog = setup, stopping, watchdog
        self._queue = RunQueue(Workspace(setup.workspace), plan, emit, _CLUSTER_RETRY_SECONDS if setup.address else 0)
        self._attempts: dict[str, Job] = {}
        self._ended: list[tuple[Job, Outcome]] = []

    def suggest(self, trial_id: str) -> Any:
        try:
            self._hand_back()
            attempt = None if self._stopping.is_set() else self._queue.take()
        except StoreError:
            attempt = None  # Tune asks again, and the runs go on meanwhile.
        if attempt is None:
            return Searcher.FINISHED if self._stopping.is_set() or self._queue.is_empty else None
        self._attempts[trial_id] = attempt
        self._watchdog.watch(trial_id, attempt.runs[0].resources)
        return packed(trial_id, self._setup, attempt)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        posted = KVStore(self._setup.token).collect(trial_id)
        outcome = self._watchdog.release(trial_id) or posted or Outcome(status="failed", cause=_DIED, retry=True)
        stopped = self._stopping.is_set() and outcome.retry
        self._ended.append((self._attempts.pop(trial_id), Outcome(status="partial") if stopped else outcome))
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


def _connect(setup: Setup, emit: Emit) -> int:
    """Gives the number of runs that can go at once."""
    if setup.address is None:
        cluster.start_embedded(Path(setup.scratch))
    else:
        cluster.join(setup.address)
    groups, where = cluster.node_groups(setup.address is None), "the cluster" if setup.address else "this machine"
    limits = [runs_at_once(groups, demand, where) for demand in setup.demands]
    if setup.address is not None:
        if not all(map(cluster.has_node_for, setup.demands)):
            emit(Event(kind="note", message="Waiting for the autoscaler to start a worker node."))
        cluster.check_nodes(setup)
    return min([max(limits), *(demand.parallel for demand in setup.demands if demand.parallel)])


def _tune(setup: Setup, plan: Job, parallel: int, emit: Emit, stopping: threading.Event, watchdog: Watchdog) -> None:
    watchdog.start()
    if any(run.resources.uses_ray_train for run in plan.runs):
        threading.Thread(target=_release_orphans, daemon=True).start()
    # No scheduler: stopping trials early would bias the comparison.
    tune.Tuner(
        tune.with_resources(run_trial, trial_resources),
        tune_config=tune.TuneConfig(
            search_alg=QueueSearcher(setup, plan, emit, stopping, watchdog),
            num_samples=-1,
            max_concurrent_trials=parallel,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: str(trial.trial_id),
        ),
        run_config=tune.RunConfig(name="tune", storage_path=setup.scratch, verbose=0),
    ).fit()


def _leave(setup: Setup, code: int, parent: int) -> NoReturn:
    """Everything is in the workspace by now, so the embedded cluster is ended without ceremony."""
    sys.stderr.flush()
    end_session(os.getpid())
    if os.getppid() != parent:
        with suppress(Exception):  # There is nobody left to tell.
            keep_log(Workspace(setup.workspace), setup)
    os._exit(code)


def main() -> None:
    parent = os.getppid()
    # Ray and its children print freely, so events get the real output to themselves. The same goes for input.
    events, orders = os.fdopen(os.dup(1), "w"), os.fdopen(os.dup(0), "rb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    setup = Setup.model_validate_json(orders.readline())
    plans: list[Job] = []
    watchdog = Watchdog(KVStore(setup.token))
    planned, tuning, stopping = threading.Event(), threading.Event(), threading.Event()

    def emit(event: Event) -> None:
        with suppress(BrokenPipeError):
            print(event.model_dump_json(), file=events, flush=True)

    def follow_orders() -> None:
        for line in orders:
            plans.append(Job.model_validate_json(line))
            planned.set()
        stopping.set()
        if tuning.is_set():
            threading.Thread(target=KVStore(setup.token).order_stop, daemon=True).start()
            emit(Event(kind="stopping", seconds=(grace := watchdog.stop_grace())))
            time.sleep(grace)
            _leave(setup, OUT_OF_TIME, parent)
        _leave(setup, 1, parent)

    threading.Thread(target=follow_orders, daemon=True).start()
    code = 0
    try:
        parallel = _connect(setup, emit)
        # `ray job stop` signals this process too. The sweep's own process then orders the stop, as for Ctrl-C.
        signal.signal(signal.SIGTERM, lambda *_: None)
        emit(Event(kind="ready"))
        planned.wait()
        tuning.set()
        _tune(setup, plans[0], parallel, emit, stopping, watchdog)
        if setup.address is not None:
            ray.shutdown()
    except InputError as error:
        emit(Event(kind="refused", message=str(error)))
    except BaseException:
        traceback.print_exc()
        code = 1
    _leave(setup, code, parent)


if __name__ == "__main__":
    main()
