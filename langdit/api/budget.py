"""`--budget`: the time that one command may take, and whether some runs would end within it."""

import heapq
import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from langdit.api.durations import DurationEstimator
from langdit.config.settings import ResourceSettings
from langdit.console import say
from langdit.errors import InputError
from langdit.orchestration.capacity import runs_on_this_machine
from langdit.orchestration.session import Placement
from langdit.sweep.run import Run
from langdit.text import duration
from langdit.values import parse_duration
from langdit.workspace.workspace import Workspace

_RAY_START_SECONDS = 20
"""Starting Ray, and a worker's imports. A round pays it once, and each run under Ray Train again."""
_GRACE_SECONDS = 300
"""An assumed rate is rough, so it refuses a command's first runs only if they would end this much too late."""


class WallTime(NamedTuple):
    """How long some runs take, and how many of them go at once."""

    seconds: float
    at_once: int
    is_assumed: bool
    """Whether it rests on an assumed rate."""

    def __str__(self) -> str:
        return f"about {duration(self.seconds)}, with {self.at_once} run(s) at a time"


def finishing_time(seconds: Iterable[float], at_once: int) -> float:
    """When the last of some jobs ends, if each in turn takes the first place that is free."""
    free_at = [0.0] * at_once
    for each in seconds:
        heapq.heapreplace(free_at, free_at[0] + each)
    return max(free_at)


class Budget:
    """The wall time that a command may take, from now on. It knows costs alone, and never a result."""

    def __init__(self, written: str, workspace: Workspace, placement: Placement) -> None:
        try:
            self._deadline = time.monotonic() + parse_duration(written)
        except ValueError as error:
            raise InputError(f"--budget {written}: {error}.") from None
        self.written = written
        self._workspace = workspace
        self._placement = placement
        self.cluster_room: int | None = None
        """How many runs the cluster can hold at once. It is known once a session has joined it."""

    @property
    def seconds_left(self) -> float:
        """What has not been spent."""
        return max(self._deadline - time.monotonic(), 0)

    def _at_once(self, demands: Collection[ResourceSettings]) -> int:
        if self._placement.in_process:
            return 1
        if self._placement.address is None:
            return min(map(runs_on_this_machine, demands))
        return self.cluster_room or min(demand.parallel or 1 for demand in demands)

    def wall_time(self, runs: Sequence[Run]) -> WallTime:
        """The time until the last of the runs has all that it lacks."""
        estimator = DurationEstimator(self._workspace)
        start = 0 if self._placement.in_process else _RAY_START_SECONDS
        unfinished = []
        # A run that continues another waits for it, so the two count as one job.
        chains: dict[str, float] = {}
        first_of: dict[str | None, str] = {}
        for run in sorted(runs, key=lambda run: run.first_step):
            first = first_of[run.run_id] = first_of.get(run.parent_run_id, run.run_id)
            if seconds := estimator.left(run).total / run.resources.workers:
                unfinished.append(run)
                chains[first] = chains.get(first, 0) + seconds + (start if run.resources.uses_ray_train else 0)
        if not chains:
            return WallTime(0, 1, False)
        at_once = self._at_once({run.resources for run in unfinished})
        is_assumed = any(estimator.rate(run).is_assumed for run in unfinished)
        return WallTime(start + finishing_time(chains.values(), at_once), at_once, is_assumed)

    def check_first_runs(self, runs: Sequence[Run]) -> None:
        """Refuses a command whose runs would be over the budget before any round is added."""
        needed = self.wall_time(runs)
        if needed.seconds <= self.seconds_left:
            return
        cost = f"--budget {self.written}: the {len(runs)} run(s) that are planned already would take {needed}."
        if needed.is_assumed and needed.seconds <= self.seconds_left + _GRACE_SECONDS:
            say(f"Warning: {cost} That rests on an assumed rate and is only minutes over, so they start.", "yellow")
        else:
            raise InputError(
                f"{cost} Raise the budget, or ask for less with --only or --seeds. `langdit sweep plan` says what the "
                "hours rest on."
            )
