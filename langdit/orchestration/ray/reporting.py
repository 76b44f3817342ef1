"""A worker's side thread: it reports the worker's heartbeat, and listens for a reason to stop."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

import ray
from ray._private import state

from langdit.orchestration.messages import Setup, WorkerProcess, WorkerReport
from langdit.orchestration.ray.kv_store import KVStore
from langdit.orchestration.ray.stalls import stop_grace
from langdit.orchestration.worker.stacks import dumping_stacks_on_signal
from langdit.sweep.run import Run
from langdit.training.heartbeat import Heartbeat

_POLL_SECONDS = 0.5
_BUSY_SHARE = 0.2


class Reporter:
    """Sends one worker's heartbeat to the watchdog, and finds out when the worker should stop."""

    def __init__(self, setup: Setup, trial_id: str, rank: int, run: Run) -> None:
        self._kv_store = KVStore(setup.session_id)
        self._trial_id = trial_id
        self._rank = rank
        self._run = run
        self._node = ray.get_runtime_context().get_node_id()
        self._reservation = ray.get_runtime_context().get_placement_group_id() or ""
        self._may_be_drained = setup.address is not None
        # One batch of an evaluation can take a CPU hours, and a CPU that hangs is idle. A GPU's host spins.
        self._cpu_time_is_progress = run.resources.device == "cpu" and run.resources.stall_after is None
        self._finished = threading.Event()
        self._stop = threading.Event()
        self.heartbeat = Heartbeat()

    def should_stop(self) -> bool:
        """Whether to stop at a checkpoint. It is cheap enough for every step."""
        return self._stop.is_set()

    def _is_drained(self) -> bool:
        """Whether Ray is draining this node, as it does after a spot notice."""
        return self._may_be_drained and self._node in state.state.get_draining_nodes()

    def _report(self, process: WorkerProcess) -> None:
        heartbeat = self.heartbeat
        cpu_seconds = time.process_time()
        for number in count():
            is_busy = time.process_time() - cpu_seconds > _BUSY_SHARE * _POLL_SECONDS
            cpu_seconds = time.process_time()
            if is_busy and self._cpu_time_is_progress and not heartbeat.has_a_pace:
                heartbeat.beat()
            report = WorkerReport(
                node=self._node,
                reservation=self._reservation,
                process=process,
                number=number,
                beats=heartbeat.beats,
                has_a_pace=heartbeat.has_a_pace,
                slowest_step=heartbeat.slowest_step,
                stop_grace=stop_grace(self._run, heartbeat),
            )
            with suppress(Exception):  # Ray's store may be away for a moment.
                self._kv_store.post_report(self._trial_id, self._rank, report)
                if self._kv_store.stop_ordered() or self._is_drained():
                    self._stop.set()
            if self._finished.wait(_POLL_SECONDS):
                self._kv_store.delete_report(self._trial_id, self._rank)
                return

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Reports from a thread for as long as the block runs."""
        with dumping_stacks_on_signal() as process:
            thread = threading.Thread(target=self._report, args=(process,), daemon=True)
            thread.start()
            try:
                yield
            finally:
                self._finished.set()
                thread.join(_POLL_SECONDS)
