"""How long a run may take to start, how long it may go without progress, and how long it gets to stop."""

from collections.abc import Mapping

from langdit.config.settings import ResourceSettings
from langdit.orchestration.messages import STOP_GRACE_SECONDS, WorkerReport
from langdit.sweep.run import Run
from langdit.training.heartbeat import Heartbeat

_LEAST_SECONDS = 120.0
_LEAST_IF_COMPILED = 600.0
_LEAST_WITHOUT_A_PACE = 1800.0
_START_SECONDS = 600.0
_SLOW_STEPS = 20
_FACTOR_WITHOUT_A_PACE = 10
_CHECKPOINT_BYTES_PER_PARAMETER = 16
_SLOW_DISK_BYTES_PER_SECOND = 50e6
LONGEST_TICK_SECONDS = 5.0


def _stall_limit(resources: ResourceSettings, slowest_step: float, has_a_pace: bool) -> float:
    """The seconds allowed without progress. Starting, compiling, evaluating and writing have no pace, and get more."""
    factor = 1 if has_a_pace else _FACTOR_WITHOUT_A_PACE
    if resources.stall_after is not None:
        return factor * resources.stall_after
    # A compiled model may be compiled again at any step.
    least = _LEAST_IF_COMPILED if resources.compile else _LEAST_SECONDS
    return max(factor * _SLOW_STEPS * slowest_step, least if has_a_pace else _LEAST_WITHOUT_A_PACE)


def stop_grace(run: Run, heartbeat: Heartbeat) -> float:
    """The seconds that a run gets to stop: for the current step and write, one more write, and half as much again."""
    if run.resources.stop_grace is not None:
        return run.resources.stop_grace
    write = heartbeat.write_seconds
    if write is None:
        write = _CHECKPOINT_BYTES_PER_PARAMETER * run.parameters / _SLOW_DISK_BYTES_PER_SECOND
    return STOP_GRACE_SECONDS + 1.5 * (heartbeat.slowest_step + 2 * write)


class StallDetector:
    """Tells when one attempt has stalled. Time counts only while it is watched, so a suspended laptop is no stall."""

    def __init__(self, resources: ResourceSettings) -> None:
        self._resources = resources
        self._last: dict[int, WorkerReport] = {}
        self._silent: dict[int, float] = {}
        """By rank, the seconds without a new report."""
        self._idle: dict[int, float] = {}
        """By rank, the seconds without a new beat."""

    def stalled_for(self, reports: Mapping[int, WorkerReport], elapsed: float) -> float | None:
        """The seconds for which the attempt has stalled, or None. `elapsed` is the time since the last call."""
        tick = min(elapsed, LONGEST_TICK_SECONDS)
        frozen = []
        overdue = []
        for rank, report in reports.items():
            last = self._last.get(rank)
            self._silent[rank] = self._silent[rank] + tick if last and last.number == report.number else 0
            self._idle[rank] = self._idle[rank] + tick if last and last.beats == report.beats else 0
            self._last[rank] = report
            if self._silent[rank] > _stall_limit(self._resources, report.slowest_step, has_a_pace=True):
                frozen.append(self._silent[rank])
            if self._idle[rank] > _stall_limit(self._resources, report.slowest_step, report.has_a_pace):
                overdue.append(self._idle[rank])
        if frozen:
            return max(frozen)
        # A worker may wait for others that are busy, so it takes all of them to be idle.
        if overdue and len(overdue) == len(reports):
            return min(overdue)
        return None


def start_limit(resources: ResourceSettings) -> float:
    """The seconds that a run's workers get to connect to each other, and a node to answer its checks."""
    return _START_SECONDS if resources.stall_after is None else _FACTOR_WITHOUT_A_PACE * resources.stall_after


def ray_start_limit(resources: ResourceSettings) -> float:
    """The seconds that Ray gets to start itself, or any worker at all. Shorter limits can name a closer cause."""
    return 3 * start_limit(resources)
