"""Keeps MLflow up to date while a sweep runs, without ever holding the sweep up."""

import threading
from collections.abc import Callable, Collection
from functools import cached_property
from typing import TYPE_CHECKING

from langdit.errors import first_line
from langdit.tracking.sync_state import Receipt, mirrored_runs
from langdit.workspace.workspace import Workspace

if TYPE_CHECKING:
    from langdit.tracking.mirror import Mirror

_INTERVAL_SECONDS = 10.0
_HURRIED_SECONDS = 2.0
"""How long an interrupted sweep waits for the last update."""


class BackgroundMirror:
    """Updates MLflow from a thread during a `with` block. `active` gives the ids of the runs that are training."""

    def __init__(
        self, workspace: Workspace, active: Callable[[], Collection[str]], warn: Callable[[str], None]
    ) -> None:
        # A workspace object of its own, because its index of folders is not shared between threads.
        self._workspace = Workspace(workspace.location)
        self._active = active
        self._warn = warn
        self._closing = threading.Event()
        self._behind = False
        self._thread = threading.Thread(target=self._follow, daemon=True)

    @cached_property
    def _mirror(self) -> "Mirror":
        from langdit.tracking.mirror import Mirror  # Seconds of imports, which overlap Ray's start.

        return Mirror(self._workspace)

    def _sync_all(self, active: Collection[str]) -> None:
        runs = mirrored_runs(self._workspace, active)
        receipt = Receipt(self._workspace, runs)
        if not receipt.is_valid():
            self._mirror.sync(runs)
            receipt.write()

    def _follow(self) -> None:
        watched: set[str] | None = None
        while True:
            last = self._closing.is_set()
            active = set(self._active())
            try:
                if watched is None or last:
                    self._sync_all(active)
                else:
                    self._mirror.sync_few(mirrored_runs(self._workspace, active, among=watched | active))
            except Exception as error:  # Whatever is wrong with the mirror, the runs must go on.
                if not self._behind:
                    self._warn(
                        f"MLflow cannot be updated: {first_line(error)[:300]}\n"
                        "Nothing is lost: the run folders hold everything."
                    )
                self._behind = True
                watched = None
            else:
                self._behind = False
                watched = active
            if last:
                return
            self._closing.wait(_INTERVAL_SECONDS)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._closing.set()
        self._thread.join(_HURRIED_SECONDS if kind else None)
        if self._behind or self._thread.is_alive():
            self._warn("MLflow is behind. The next `langdit sweep run` or `langdit ui` catches it up.")
