"""Watches the attempts. It kills one that hangs, so that the queue restarts it, and gives up if none can start."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from langdit.config.settings import ResourceSettings
from langdit.orchestration.messages import STOP_GRACE_SECONDS, Outcome, WorkerReport
from langdit.orchestration.ray.kv_store import KVStore
from langdit.orchestration.ray.stalls import StallDetector
from langdit.orchestration.ray.starts import StartWatch
from langdit.orchestration.worker.stacks import collect_stacks_and_kill
from langdit.text import duration

_POLL_SECONDS = 1.0
_KILL_SECONDS = 60.0


@dataclass
class _Watched:
    resources: ResourceSettings
    detector: StallDetector
    reports: Mapping[int, WorkerReport] = field(default_factory=dict)
    outcome: Outcome | None = None
    being_killed: threading.Lock = field(default_factory=threading.Lock)

    @property
    def stop_grace(self) -> float:
        return max((report.stop_grace for report in self.reports.values()), default=STOP_GRACE_SECONDS)


def _kill_workers(reports: Mapping[int, WorkerReport]) -> str:
    """Kills the workers on their nodes, and gives the stack traces that could be had."""
    ranks_by_node = defaultdict(list)
    for rank, report in reports.items():
        ranks_by_node[report.node].append(rank)
    task: Any = ray.remote(collect_stacks_and_kill)
    answers = {}
    for node, ranks in ranks_by_node.items():
        on_node = task.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
        answers[node] = on_node.remote([reports[rank].process for rank in ranks])
    stacks: dict[int, str] = {}
    for node, answer in answers.items():
        with suppress(ray.exceptions.RayError):  # Its node is lost, which ends the attempt too.
            stacks.update(zip(ranks_by_node[node], ray.get(answer, timeout=_KILL_SECONDS), strict=True))
    return "\n".join(f"Worker {rank}:\n{stacks.get(rank) or 'No stack could be had.'}" for rank in sorted(reports))


class Watchdog:
    """A thread in the scheduler that reads the workers' reports, and kills the attempts that have stalled."""

    def __init__(self, kv_store: KVStore, give_up: Callable[[str], None]) -> None:
        """`give_up` is called with the cause, when no attempt is at work and none can start."""
        self._kv_store = kv_store
        self._give_up = give_up
        self._watched: dict[str, _Watched] = {}

    def start(self, starts: StartWatch) -> None:
        """Starts the thread."""
        threading.Thread(target=self._check_for_ever, args=(starts,), daemon=True).start()

    def watch(self, trial_id: str, resources: ResourceSettings) -> None:
        """Starts watching an attempt."""
        self._watched[trial_id] = _Watched(resources, StallDetector(resources))

    def release(self, trial_id: str) -> Outcome | None:
        """Stops watching an attempt, and gives its outcome if it was killed here."""
        watched = self._watched.pop(trial_id)
        for rank in range(watched.resources.workers):
            self._kv_store.delete_report(trial_id, rank)
        with watched.being_killed:
            return watched.outcome

    def stop_grace(self) -> float:
        """The seconds that the running attempts need to stop. All write to one disk at once, so estimates add up."""
        watched = list(self._watched.values())
        given = [each.resources.stop_grace for each in watched if each.resources.stop_grace is not None]
        writing = [each.stop_grace - STOP_GRACE_SECONDS for each in watched if each.resources.stop_grace is None]
        estimated = STOP_GRACE_SECONDS + sum(writing) if writing or not given else 0
        return max([estimated, *given])

    def _check_for_ever(self, starts: StartWatch) -> None:
        checked_at = time.monotonic()
        while True:
            time.sleep(_POLL_SECONDS)
            elapsed = time.monotonic() - checked_at
            checked_at += elapsed
            for trial_id, watched in list(self._watched.items()):
                with suppress(Exception):  # Tried again in a moment.
                    self._check(trial_id, watched, elapsed)
            with suppress(Exception):
                self._check_starts(starts, elapsed)

    def _check_starts(self, starts: StartWatch, elapsed: float) -> None:
        watched = list(self._watched.values())
        at_work = {report.reservation for each in watched for report in each.reports.values()}
        if cause := starts.check([each.resources for each in watched if not each.reports], at_work, elapsed):
            self._give_up(cause)

    def _check(self, trial_id: str, watched: _Watched, elapsed: float) -> None:
        watched.reports = self._kv_store.reports(trial_id, watched.resources.workers)
        seconds = watched.detector.stalled_for(watched.reports, elapsed)
        if seconds is None:
            return
        cause = (
            f"it made no progress for {duration(seconds)}, so it was ended. Its log has the stacks. "
            "If it was only slow, raise resources.stall_after."
        )
        with watched.being_killed:
            stacks = _kill_workers(watched.reports)
            if watched.outcome is None:
                watched.outcome = Outcome(status="failed", cause=cause, trace=stacks, retry=True)
