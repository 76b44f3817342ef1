"""The workspace: the folder or S3 prefix that holds studies, runs and token files."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from langdit.errors import InputError, StoreError, is_disk_full
from langdit.files import cache_folder
from langdit.sweep.run import Run
from langdit.text import slug
from langdit.values import fingerprint
from langdit.workspace import migrations
from langdit.workspace.locks import Locks
from langdit.workspace.run_folders.folder import RUN_FILE, RunFolder, RunLabel, timestamp
from langdit.workspace.run_folders.index import RunIndex, folder_path
from langdit.workspace.sharing import announce_links
from langdit.workspace.stores.base import LocalStore, Store
from langdit.workspace.stores.documents import MARKER, DamagedFileError, warn_of_damage
from langdit.workspace.stores.locations import open_store, sole_writer
from langdit.workspace.studies.merging import RecordedRuns
from langdit.workspace.studies.record import Studies


class Workspace:
    """Finds and makes the folders of runs, and gives access to the `studies`, the `store` and the `locks`."""

    def __init__(self, location: str | Path | Store, *, read_only: bool = False) -> None:
        """With `read_only`, opening it changes nothing in it, since it may be someone else's."""
        self._real_store = location if isinstance(location, Store) else open_store(location)
        self.location = self._real_store.root
        self.locks = Locks(self.local_folder / "locks")
        try:
            self.exists = self._real_store.find_json(MARKER) is not None
        except DamagedFileError:
            warn_of_damage(self._real_store.url(MARKER), "`langdit sweep run` writes it again.")
            self.exists = True
        store = self._real_store
        self._use(migrations.readable(store, self.locks, in_place=not read_only) if self.exists else store)
        if self.exists and not read_only:
            with suppress(OSError):  # It may be read-only.
                announce_links(self._real_store)

    def _use(self, store: Store) -> None:
        self.store = store
        self.studies = Studies(store)
        self.index = RunIndex(store, self._runs_of_all_studies)

    def _runs_of_all_studies(self) -> list[Run]:
        return [run for study in self.studies.all() for run in study.needed_runs]

    @property
    def local_folder(self) -> Path:
        """The folder for what needs a file system: the workspace itself, or for S3 one in this machine's cache."""
        if isinstance(self._real_store, LocalStore):
            return self._real_store.folder
        return cache_folder() / "workspaces" / f"{slug(self.location)}-{fingerprint({'': self.location})[:8]}"

    @property
    def id(self) -> str:
        """What tells this workspace's runs from a colleague's on a shared tracking server."""
        marker = self.store.read_json_if_valid(MARKER)
        return str(marker["id"]) if marker else fingerprint({"at": self.location})

    def require(self) -> None:
        """Refuses a location that holds no workspace."""
        if not self.exists:
            raise InputError(f"there is no workspace at {self.location}. Run a sweep first, or give --workspace.")

    def create(self) -> None:
        """Makes the workspace if it is not there, and repairs its marker. Refuses one that cannot be written."""
        try:
            self._real_store.create_json(MARKER, {"id": uuid.uuid4().hex})
            self.local_folder.mkdir(parents=True, exist_ok=True)
            announce_links(self._real_store)
        except OSError as error:
            if isinstance(error, StoreError) or is_disk_full(error):
                raise
            raise InputError(f"cannot write to the workspace {self.location}: {error.strerror}.") from None
        self.exists = True

    @contextmanager
    def writable(self, notify: Callable[[str], None]) -> Iterator[Callable[[], bool]]:
        """Makes the workspace ready to be changed, and on S3 holds its lease. Gives a check for a lost lease."""
        self.create()
        with sole_writer(self._real_store, notify) as is_lost:
            if self.store is not self._real_store:
                migrations.migrate_in_place(self._real_store, self.locks)
                self._use(self._real_store)
            yield is_lost

    def lock(self, name: str) -> BaseFileLock:
        """An exclusive lock. The process that writes a run holds the one that is named by the run's id."""
        return self.locks.exclusive(name)

    def is_locked(self, name: str) -> bool:
        """Whether anyone holds that exclusive lock."""
        return self.locks.is_held(name)

    def find_run(self, run: Run) -> RunFolder | None:
        """The folder of a run, if it has one."""
        return None if run.generation is None else self.index.find(run.run_id, run.generation)

    def find_parent(self, run: Run) -> RunFolder | None:
        """The folder of the run that this one continues, if there is one."""
        if run.parent_run_id is None or run.parent_generation is None:
            return None
        return self.index.find(run.parent_run_id, run.parent_generation)

    def make_run(self, run: Run) -> RunFolder:
        """The folder of a run, which is made if it has none. A damaged run.json is written again."""
        found = self.find_run(run)
        if found and not self.index.has_lost_its_label(found.path):
            return found
        with self.lock("trials"):
            found = self.find_run(run)
            path = found.path if found else folder_path(run)
            if not self.index.has_lost_its_label(path):
                if found:
                    return found  # Another command has just made it.
                if self.store.children(path):  # It is another run, or what is left of one that was removed.
                    self.store.move(path, f"set-aside/{timestamp()}/{path.removeprefix('trials/')}")
            self.store.write_json(f"{path}/{RUN_FILE}", RunLabel.of(run, timestamp()).model_dump(), indent=1)
            self.index.forget(path)
        return RunFolder(self.store, path)

    def recorded_runs(self) -> RecordedRuns:
        """The runs of all studies together."""
        return RecordedRuns.of(self.studies.all())

    def decision(self, name: str) -> dict[str, Any] | None:
        """The choice that was stored under this name, if any."""
        return self.store.read_json_if_valid(f"decisions/{name}.json", "It is decided again.")

    def decide_once(self, name: str, choice: Mapping[str, Any]) -> dict[str, Any]:
        """Stores a choice unless one has been made under this name, and gives the first."""
        return self.decision(name) or self.store.create_json(f"decisions/{name}.json", choice)
