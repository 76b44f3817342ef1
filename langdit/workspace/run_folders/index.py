"""Which folder holds which run. A folder's name says where to look first, and its run.json decides."""

import re
from collections.abc import Callable, Iterator

from langdit.sweep.run import FIRST_GENERATION, Run
from langdit.text import slug
from langdit.workspace.run_folders.folder import RUN_FILE, STATE_FILE, RunFolder, RunLabel
from langdit.workspace.stores.base import Store
from langdit.workspace.stores.documents import warn_of_damage

_ENDING = re.compile(r"-seed\d+-([0-9a-f]{8})(-\d{8}T[\d.]{10})?$")
_COPIES = "decisions/copies.json"
"""Lists the folders that users copied from runs which were then set aside or removed."""


def folder_ending(run: Run) -> str:
    """How the name of a run's folder ends, unless the user has renamed it."""
    ending = f"-seed{run.seed}-{run.run_id[:8]}"
    return ending if run.generation == FIRST_GENERATION else f"{ending}-{run.generation}"


def folder_path(run: Run) -> str:
    """Where a new folder for the run is made."""
    return f"trials/{slug(run.variant)}{folder_ending(run)}"


def _short_id(name: str) -> str | None:
    found = _ENDING.search(name)
    return found[1] if found else None


def _preference(name: str) -> tuple[bool, int, str]:
    """Sorts an original before its copies, whose names have lost the usual ending or are longer."""
    return _short_id(name) is None, len(name), name


class RunIndex:
    """Finds run folders, and reads only those that could hold the run that is wanted."""

    def __init__(self, store: Store, recorded_runs: Callable[[], list[Run]]) -> None:
        """`recorded_runs` gives the studies' runs, from which a damaged run.json is rebuilt."""
        self._store = store
        self._recorded_runs = recorded_runs
        self._names: list[str] = []
        self._copies: list[list[str]] = []
        self._labels: dict[str, RunLabel] = {}

    def refresh(self) -> None:
        """Lists the folders again."""
        self._names = sorted(self._store.children("trials"), key=_preference)
        self._labels = {name: self._labels[name] for name in self._names if name in self._labels}
        copies = self._store.read_json_if_valid(_COPIES, "A copy of a run that was removed may be taken for that run.")
        self._copies = copies["folders"] if copies else []

    def has_lost_its_label(self, path: str) -> bool:
        """Whether a folder holds a run without a valid run.json. One that is half removed has no state.json either."""
        if self._store.read_json_if_valid(f"{path}/{RUN_FILE}") is not None:
            return False
        return bool({RUN_FILE, STATE_FILE} & set(self._store.children(path)))

    def _read_label(self, name: str) -> RunLabel | None:
        path = f"trials/{name}"
        if stored := self._store.read_json_if_valid(f"{path}/{RUN_FILE}"):
            return RunLabel.model_validate(stored)
        if _short_id(name) is None or not self.has_lost_its_label(path):
            return None
        warn_of_damage(self._store.url(f"{path}/{RUN_FILE}"), "`langdit sweep run` writes it again.")
        run = next((run for run in self._recorded_runs() if name.endswith(folder_ending(run))), None)
        return RunLabel.of(run, created="rebuilt") if run else None

    def _folders(self, run_id: str | None) -> Iterator[RunFolder]:
        """The folders of one run id, or for None of any, with originals first."""
        for name in self._names:
            if run_id is not None and _short_id(name) not in (None, run_id[:8]):
                continue
            label = self._labels.get(name) or self._read_label(name)
            if label is None:
                continue
            self._labels[name] = label
            path = f"trials/{name}"
            if run_id in (None, label.run_id) and [path, label.created] not in self._copies:
                yield RunFolder(self._store, path, label)

    def find(self, run_id: str, generation: str) -> RunFolder | None:
        """The folder of one generation of a run."""

        def known() -> RunFolder | None:
            return next((each for each in self._folders(run_id) if each.label.generation == generation), None)

        if found := known():
            return found
        self.refresh()
        return known()

    def generations(self, run_id: str) -> list[RunLabel]:
        """The labels of a run's generations, as of the last `refresh`."""
        return [folder.label for folder in self._folders(run_id)]

    def all(self) -> list[RunFolder]:
        """The folder of every run that the workspace holds now."""
        self._labels = {}
        self.refresh()
        originals: dict[tuple[str, str], RunFolder] = {}
        for folder in self._folders(None):
            originals.setdefault(folder.label.key, folder)
        return list(originals.values())

    def disown_copies(self, folder: RunFolder) -> None:
        """Keeps the user's copies of a folder from standing in for it once it is gone."""
        self.refresh()
        same_run = [other for other in self._folders(folder.label.run_id) if other.label.key == folder.label.key]
        if copies := [[other.path, other.label.created] for other in same_run if other.path != folder.path]:
            self._copies += copies
            self._store.write_json(_COPIES, {"folders": self._copies})
        self.forget(folder.path)

    def forget(self, path: str) -> None:
        """Drops what was read from a folder that is about to change."""
        self._labels.pop(path.removeprefix("trials/"), None)
