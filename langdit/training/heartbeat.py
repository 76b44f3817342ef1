"""A worker's signs of progress. Another thread reads them, to tell a slow run from one that hangs."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_RECENT_STEPS = 200


class Heartbeat:
    """Counts a worker's progress, and times its recent training steps."""

    def __init__(self) -> None:
        self.beats = 0
        self.slowest_step = 0.0
        self.write_seconds: float | None = None
        """How long the last checkpoint took to write."""
        self._steps: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._stepped_at: float | None = None
        self._pauses = 0

    @property
    def has_a_pace(self) -> bool:
        """Whether `slowest_step` bounds the wait for a beat: a step was timed, and no longer work is under way."""
        return bool(self._steps) and not self._pauses

    def beat(self) -> None:
        """Records that some work was done."""
        self.beats += 1

    def stepped(self) -> None:
        """Records a training step and its time. The first is not timed, since it compiles."""
        now = time.monotonic()
        if self._stepped_at is not None:
            self._steps.append(now - self._stepped_at)
            self.slowest_step = max(self._steps)
        self._stepped_at = now
        self.beat()

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Marks work, such as an evaluation, whose time does not count towards a step's."""
        self._pauses += 1
        try:
            yield
        finally:
            self.beat()
            if self._stepped_at is not None:
                self._stepped_at = time.monotonic()
            self._pauses -= 1
