"""A worker's signs of progress. Another thread reads them, to tell a slow run from one that hangs."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_RECENT_STEPS = 200


class Heartbeat:
    def __init__(self) -> None:
        self.beats = 0
        self.slowest_step = 0.0
        self.write_seconds: float | None = None
        """Of the last checkpoint."""
        self._steps: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._stepped_at: float | None = None
        self._pauses = 0

    @property
    def has_a_pace(self) -> bool:
        """Not before a step has been timed, nor during work that takes longer."""
        return bool(self._steps) and not self._pauses

    def beat(self) -> None:
        self.beats += 1

    def stepped(self) -> None:
        """The first step is not timed, since it compiles."""
        now = time.monotonic()
        if self._stepped_at is not None:
            self._steps.append(now - self._stepped_at)
            self.slowest_step = max(self._steps)
        self._stepped_at = now
        self.beat()

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self.beat()
            self._stepped_at = self._stepped_at and time.monotonic()
            self._pauses -= 1
