"""A worker's side thread: it reports the worker's pulse, and listens for a reason to stop."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

import ray
from ray._private import state

from langdit.orchestration.messages import Process, Setup, WorkerReport
from langdit.orchestration.ray.kv_store import KVStore
from langdit.orchestration.ray.stalls import stop_grace
from langdit.orchestration.worker.stacks import answering_with_stacks
from langdit.sweep.run import Run
from langdit.training.heartbeat import Heartbeat

_POLL_SECONDS = 0.5
_BUSY_SHARE = 0.2


class Reporter:
    def __init__(self, setup: Setup, ticket: str, rank: int, run: Run) -> None:
        self._board, self._ticket, self._rank, self._run = KVStore(setup.token), ticket, rank, run
        self._node = ray.get_runtime_context().get_node_id()
        self._may_be_drained = setup.address is not None
        # One batch of an evaluation can take a CPU hours, and a CPU that hangs is idle. A GPU's host spins.
        self._work_is_progress = run.resources.device == "cpu" and run.resources.stall_after is None
        self._finished, self._stop = threading.Event(), threading.Event()
        self.heartbeat = Heartbeat()

    def should_stop(self) -> bool:
        """Cheap enough for every step."""
        return self._stop.is_set()

    def _is_drained(self) -> bool:
        """As a spot node is on its notice."""
        return self._may_be_drained and self._node in state.state.get_draining_nodes()

    def _report(self, process: Process) -> None:
        heartbeat, worked = self.heartbeat, time.process_time()
        for number in count():
            before, worked = worked, time.process_time()
            if self._work_is_progress and not heartbeat.has_a_pace and worked - before > _BUSY_SHARE * _POLL_SECONDS:
                heartbeat.beat()
            report = WorkerReport(
                node=self._node,
                process=process,
                number=number,
                beats=heartbeat.beats,
                has_a_pace=heartbeat.has_a_pace,
                slowest_step=heartbeat.slowest_step,
                stop_grace=stop_grace(self._run, heartbeat),
            )
            with suppress(Exception):  # Ray's store may be away for a moment.
                self._board.report(self._ticket, self._rank, report)
                if self._board.stop_ordered() or self._is_drained():
                    self._stop.set()
            if self._finished.wait(_POLL_SECONDS):
                self._board.withdraw(self._ticket, self._rank)
                return

    @contextmanager
    def reporting(self) -> Iterator[None]:
        with answering_with_stacks() as process:
            thread = threading.Thread(target=self._report, args=(process,), daemon=True)
            thread.start()
            try:
                yield
            finally:
                self._finished.set()
                thread.join(_POLL_SECONDS)
