"""The scheduler's watch over the attempts that are going. It ends one that hangs, so that the queue restarts it."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from langdit.config.settings import ResourceSettings
from langdit.orchestration.messages import STOP_GRACE_SECONDS, Outcome, WorkerReport
from langdit.orchestration.ray.kv_store import KVStore
from langdit.orchestration.ray.stalls import StallWatch
from langdit.orchestration.worker.stacks import stacks_then_kill
from langdit.text import duration

_POLL_SECONDS = 1.0
_ENDING_SECONDS = 60.0


@dataclass
class _Watched:
    resources: ResourceSettings
    watch: StallWatch
    reports: Mapping[int, WorkerReport] = field(default_factory=dict)
    verdict: Outcome | None = None
    being_ended: threading.Lock = field(default_factory=threading.Lock)


def _end(reports: Mapping[int, WorkerReport]) -> str:
    """Gives the stacks that could be had."""
    ranks, pieces = defaultdict(list), dict[int, str]()
    for rank, report in reports.items():
        ranks[report.node].append(rank)
    task: Any = ray.remote(stacks_then_kill)
    asked = {
        node: task.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(
            [reports[rank].process for rank in own]
        )
        for node, own in ranks.items()
    }
    for node, answer in asked.items():
        with suppress(ray.exceptions.RayError):  # Its node is lost, which ends the attempt too.
            pieces |= dict(zip(ranks[node], ray.get(answer, timeout=_ENDING_SECONDS), strict=True))
    return "\n".join(f"Worker {rank}:\n{pieces.get(rank) or 'No stack could be had.'}" for rank in sorted(reports))


class Watchdog:
    def __init__(self, board: KVStore) -> None:
        self._board = board
        self._watched: dict[str, _Watched] = {}

    def start(self) -> None:
        threading.Thread(target=self._keep_watch, daemon=True).start()

    def watch(self, ticket: str, resources: ResourceSettings) -> None:
        self._watched[ticket] = _Watched(resources, StallWatch(resources))

    def release(self, ticket: str) -> Outcome | None:
        """The outcome of an attempt that was ended here."""
        watched = self._watched.pop(ticket)
        for rank in range(watched.resources.workers):
            self._board.withdraw(ticket, rank)
        with watched.being_ended:
            return watched.verdict

    def stop_grace(self) -> float:
        """The longest that any attempt asks for."""
        asked = [
            max((report.stop_grace for report in watched.reports.values()), default=watched.resources.stop_grace)
            for watched in list(self._watched.values())
        ]
        return max(
            (STOP_GRACE_SECONDS if seconds is None else seconds for seconds in asked), default=STOP_GRACE_SECONDS
        )

    def _keep_watch(self) -> None:
        looked = time.monotonic()
        while True:
            time.sleep(_POLL_SECONDS)
            before, looked = looked, time.monotonic()
            for ticket, watched in list(self._watched.items()):
                with suppress(Exception):  # Tried again in a moment.
                    self._look_at(ticket, watched, looked - before)

    def _look_at(self, ticket: str, watched: _Watched, elapsed: float) -> None:
        watched.reports = self._board.reports(ticket, watched.resources.workers)
        if (seconds := watched.watch.stalled_for(watched.reports, elapsed)) is not None:
            with watched.being_ended:
                cause = (
                    f"it made no progress for {duration(seconds)}, so it was ended. Its log has the stacks. "
                    "If it was only slow, raise resources.stall_after."
                )
                stacks = _end(watched.reports)
                watched.verdict = watched.verdict or Outcome(status="failed", cause=cause, trace=stacks, retry=True)
