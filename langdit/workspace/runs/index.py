"""Which folder holds which run. A name says where to look first, and run.json decides."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from langdit.sweep.run import Run
from langdit.workspace.stores.documents import warn_of_damage
from langdit.workspace.runs.folder import RunFolder
from langdit.workspace.stores.base import Store

_ENDING = re.compile(r"-seed\d+-([0-9a-f]{8})$")
_COPIES = "decisions/copies.json"
"""The folders that users copied from runs which were then retrained or removed."""


def folder_ending(run: Run) -> str:
    return f"-seed{run.seed}-{run.run_id[:8]}"


def about_of(run: Run, created: str) -> dict[str, Any]:
    named = {"run_id": run.run_id, "seed": run.seed, "identity": run.identity}
    return named | {"parent": run.parent_run_id, "created": created}


def _short_id(name: str) -> str | None:
    return found[1] if (found := _ENDING.search(name)) else None


def _preference(name: str) -> tuple[bool, int, str]:
    """A copy's name has lost the usual ending, or is longer than its original's."""
    return _short_id(name) is None, len(name), name


class RunIndex:
    def __init__(self, store: Store, recorded_runs: Callable[[], list[Run]]) -> None:
        self._store, self._recorded_runs = store, recorded_runs
        self._names: list[str] = []
        self._copies: list[list[str]] = []
        self._read: dict[str, tuple[dict[str, Any], RunFolder]] = {}

    def refresh(self) -> None:
        self._names = sorted(self._store.children("trials"), key=_preference)
        self._read = {name: self._read[name] for name in self._names if name in self._read}
        copies = self._store.read_json_if_valid(_COPIES, "A copy of a run that was retrained may be taken for that run.")
        self._copies = copies["folders"] if copies else []

    def _rebuilt(self, name: str) -> dict[str, Any] | None:
        """From the records. A removal that was cut short has neither run.json nor state.json, and stays removed."""
        if not {"run.json", "state.json"} & set(self._store.children(f"trials/{name}")):
            return None
        run = next((run for run in self._recorded_runs() if name.endswith(folder_ending(run))), None)
        warn_of_damage(self._store.url(f"trials/{name}/run.json"), "`langdit sweep run` writes it again.")
        return about_of(run, "rebuilt") if run else None

    def _entry(self, name: str) -> tuple[dict[str, Any], RunFolder] | None:
        if name not in self._read:
            stored = self._store.read_json_if_valid(f"trials/{name}/run.json")
            about = stored or (self._rebuilt(name) if _short_id(name) else None)
            if about is None:
                return None
            self._read[name] = about, RunFolder(self._store, f"trials/{name}", None if stored else about)
        return self._read[name]

    def _holders(self, run_id: str | None) -> Iterator[tuple[dict[str, Any], RunFolder]]:
        """Of one run, or of any. Only the folders that could hold it are read."""
        for name in self._names:
            could_hold = run_id is None or _short_id(name) in (None, run_id[:8])
            if could_hold and (entry := self._entry(name)):
                about = entry[0]
                if run_id in (None, about["run_id"]) and [entry[1].path, about["created"]] not in self._copies:
                    yield entry

    def find(self, run_id: str) -> RunFolder | None:
        if (found := next(self._holders(run_id), None)) is None:
            self.refresh()
            found = next(self._holders(run_id), None)
        return found[1] if found else None

    def every(self) -> list[tuple[dict[str, Any], RunFolder]]:
        """What run.json says of each run, and its folder."""
        self._read = {}
        self.refresh()
        return list(
            {about["run_id"]: (about, folder) for about, folder in reversed(list(self._holders(None)))}.values()
        )

    def release(self, folder: RunFolder) -> None:
        """Before a run's folder goes. No copy of it may then stand in for it."""
        self.refresh()
        holders = self._holders(folder.about()["run_id"])
        if copies := [[other.path, about["created"]] for about, other in holders if other.path != folder.path]:
            self._copies += copies
            self._store.write_json(_COPIES, {"folders": self._copies})
        self.forget(folder.path)

    def forget(self, path: str) -> None:
        self._read.pop(path.removeprefix("trials/"), None)
