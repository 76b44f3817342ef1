"""Watches the attempts whose workers have not reported yet, so that no start hangs for ever."""

from collections.abc import Collection, Sequence

from langdit.config.settings import ResourceSettings
from langdit.orchestration.ray import cluster
from langdit.orchestration.ray.stalls import LONGEST_TICK_SECONDS, ray_start_limit, start_limit
from langdit.text import duration

_AUTOSCALER_SECONDS = 24 * 3600.0
"""Spot machines may be out of reach for hours, in which only the head is paid for."""
_NO_WORKER = "Ray held cores for the runs and started no worker on them. Check that Python starts on the nodes."
_NO_NODES = "too few nodes were up to hold a run. They were lost or cannot be started, and `ray status` says why."


class StartWatch:
    """Times what is in the way of a start. Waiting for cores or GPUs that another sweep holds has no limit."""

    def __init__(self, is_autoscaled: bool) -> None:
        self._is_autoscaled = is_autoscaled
        self._silent: dict[str, float] = {}
        """By id, the seconds for which no worker has reported from a reservation of Ray Train's."""
        self._obstacle: str | None = None
        self._obstructed = 0.0

    def check(self, starting: Sequence[ResourceSettings], at_work: Collection[str], elapsed: float) -> str | None:
        """Ends a start that hangs, and gives a cause once the whole sweep should give up.

        `starting` has the resources of each attempt without a report, and `at_work` the others' reservations.
        """
        tick = min(elapsed, LONGEST_TICK_SECONDS)
        granted = cluster.granted_reservations() if starting else {}
        silent = [each for each, is_trains in granted.items() if is_trains and each not in at_work]
        self._silent = {each: self._silent.get(each, 0) + tick for each in silent}
        for reservation, seconds in self._silent.items():
            if seconds > 2 * max(map(start_limit, starting)):
                cluster.release_reservation(reservation)  # That kills its workers, and so fails the attempt.
        if not starting and not at_work:  # It is between two attempts.
            return None
        obstacle = None
        if granted and not at_work:
            obstacle = _NO_WORKER
        elif not at_work and not any(map(cluster.can_hold, starting)):
            obstacle = _NO_NODES
        self._obstructed = self._obstructed + tick if obstacle == self._obstacle else 0
        self._obstacle = obstacle
        if obstacle is None:
            return None
        may_get_nodes = obstacle == _NO_NODES and self._is_autoscaled
        limit = _AUTOSCALER_SECONDS if may_get_nodes else max(map(ray_start_limit, starting))
        return f"for {duration(limit)}, {obstacle}" if self._obstructed > limit else None
