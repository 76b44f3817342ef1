"""Stores a run's logged values and progress in a background thread, so that a slow store holds up no step."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from langdit.workspace.run_folders.folder import RunFolder

_PUBLISH_SECONDS = 2.0


class ProgressWriter:
    """Makes the journal and the progress visible to other processes. Only rank 0 writes."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._published_at = 0.0

    def publish_if_due(self, step: int) -> None:
        """Starts a write if the last one is over and some seconds old. It does not wait."""
        is_idle = self._pending is None or self._pending.done()
        if is_idle and time.monotonic() - self._published_at > _PUBLISH_SECONDS:
            self._start(step, "training")

    def publish(self, step: int, phase: str) -> None:
        """Returns once everything that was logged is stored."""
        self._start(step, phase).result()

    def close(self) -> None:
        """Tries to store what a failing run logged last, and ends the thread."""
        self._thread.submit(self._folder.journal.flush)
        self._thread.shutdown()

    def _start(self, step: int, phase: str) -> Future[None]:
        if self._pending is not None:
            self._pending.result()  # Raises the last write's error.
        self._pending = self._thread.submit(self._write, step, phase)
        return self._pending

    def _write(self, step: int, phase: str) -> None:
        self._folder.journal.flush()
        self._folder.write_progress(step, phase)
        self._published_at = time.monotonic()
