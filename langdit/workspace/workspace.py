"""The workspace: finding, making and locking runs by their fingerprints."""

import fcntl
import re
import time
import unicodedata
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from langdit.errors import InputError, StoreError, is_disk_full
from langdit.files import cache_folder
from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import Run
from langdit.sweep.variants.variant import Sweep
from langdit.values import fingerprint
from langdit.workspace.records import SweepRecord, merged_runs, with_history
from langdit.workspace.runs.folder import RunFolder, timestamp
from langdit.workspace.runs.index import RunIndex, about_of, folder_ending
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.stores.documents import DamagedFileError, warn_of_damage
from langdit.workspace.stores.locations import open_store

_MARKER = "workspace.json"


def slug(name: str) -> str:
    """A name as a folder's label. Nothing is ever found by it."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.,=-]+", "_", plain).strip("._=-")[:80] or "unnamed"


class Workspace:
    def __init__(self, location: str | Path) -> None:
        self.store = open_store(location)
        self._index = RunIndex(self.store, self.recorded_runs)
        try:
            self.exists = self.store.find_json(_MARKER) is not None
        except DamagedFileError:
            warn_of_damage(self.store.url(_MARKER), "`langdit sweep run` writes it again.")
            self.exists = True

    @property
    def location(self) -> str:
        return self.store.root

    @property
    def local_folder(self) -> Path:
        """Holds what needs a file system: the workspace itself, or for S3 a folder in this machine's cache."""
        if isinstance(self.store, LocalStore):
            return self.store.folder
        return cache_folder() / "workspaces" / f"{slug(self.location)}-{fingerprint({'': self.location})[:8]}"

    def create(self) -> None:
        try:
            self.store.create_json(_MARKER, {"id": uuid.uuid4().hex})
            self.local_folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if isinstance(error, StoreError) or is_disk_full(error):
                raise
            raise InputError(f"cannot write to the workspace {self.location}: {error.strerror}.") from None
        self.exists = True

    def require(self) -> None:
        if not self.exists:
            raise InputError(f"there is no workspace at {self.location}. Run a sweep first, or give --workspace.")

    def lock(self, name: str) -> BaseFileLock:
        """An operating-system lock, which frees itself when its owner dies."""
        (self.local_folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.local_folder / "locks" / f"{name}.lock", thread_local=False)

    def is_locked(self, name: str) -> bool:
        """It opens the lock only to read, so it works in a colleague's workspace too."""
        try:
            with (self.local_folder / "locks" / f"{name}.lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (FileNotFoundError, PermissionError):
            return False
        return False

    @contextmanager
    def present(self, kind: str) -> Iterator[None]:
        """A lock that several commands can hold at once."""
        lock = self.lock(f"{kind}-{uuid.uuid4().hex}")
        with self.without_newcomers():
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)

    def without_newcomers(self) -> BaseFileLock:
        """While it is held, no command can become present."""
        return self.lock("door")

    def anyone_present(self, kind: str) -> bool:
        return any(self.is_locked(path.stem) for path in (self.local_folder / "locks").glob(f"{kind}-*.lock"))

    @property
    def id(self) -> str:
        """Tells this workspace's runs from a colleague's on a shared tracking server."""
        return str((self.store.read_json_if_valid(_MARKER) or {"id": fingerprint({"at": self.location})})["id"])

    def find_run(self, run: Run) -> RunFolder | None:
        return self._index.find(run.run_id)

    def find_parent(self, run: Run) -> RunFolder | None:
        return self._index.find(run.parent_run_id) if run.parent_run_id else None

    def run_folders(self) -> dict[str, RunFolder]:
        """Every run that the workspace holds now, by its id."""
        return {about["run_id"]: folder for about, folder in self._index.every()}

    def make_run(self, run: Run, retrained: bool = False) -> RunFolder:
        if (found := self.find_run(run)) and not found.rebuilt_about:
            return found
        with self.lock("trials"):
            if (found := self.find_run(run)) and not found.rebuilt_about:
                return found
            path = found.path if found else f"trials/{slug(run.variant)}{folder_ending(run)}"
            held = self.store.children(path)
            if held and not found and (retrained or not self._lost_only_its_label(path, held)):
                self.store.move(path, f"set-aside/{timestamp()}/{path.removeprefix('trials/')}")
            self.store.write_json(f"{path}/run.json", about_of(run, timestamp()), 1)
            self._index.forget(path)
        return RunFolder(self.store, path)

    def _lost_only_its_label(self, path: str, held: Sequence[str]) -> bool:
        """Otherwise it is another run, or half of one that was being removed."""
        return (
            bool({"run.json", "state.json"} & set(held)) and self.store.read_json_if_valid(f"{path}/run.json") is None
        )

    def descendants(self, run_ids: set[str]) -> set[str]:
        """These runs, and all that continue from them, in whichever sweep."""
        parents = {about["run_id"]: about["parent"] for about, _ in self._index.every()}
        family = set(run_ids)
        while children := {run for run, parent in parents.items() if parent in family} - family:
            family |= children
        return family

    def release(self, folder: RunFolder) -> None:
        """Before a run is set aside or removed, so that no backup of it is then taken for it."""
        with self.lock("trials"):
            self._index.release(folder)

    def set_aside(self, folder: RunFolder) -> str:
        """Moves a run out of the way without deleting it, and says where to."""
        target = f"set-aside/{timestamp()}/{folder.path.removeprefix('trials/')}"
        self.release(folder)
        self.store.move(folder.path, target)
        return self.store.url(target)

    def decision(self, name: str) -> dict[str, Any] | None:
        return self.store.read_json_if_valid(f"decisions/{name}.json", "It is decided again.")

    def decide_once(self, name: str, choice: Mapping[str, Any]) -> dict[str, Any]:
        """The first choice that anyone made under this name."""
        return self.decision(name) or self.store.create_json(f"decisions/{name}.json", choice)

    def record_sweep(self, sweep: Sweep, study_id: str | None = None) -> None:
        # One file for each distinct request, so that two commands at once need no lock.
        record = SweepRecord(
            name=sweep.name,
            scale=sweep.scale,
            time=time.time(),
            variant_keys={variant.name: variant.key for variant in sweep.all_variants},
            contents=dict(sweep.file_hashes),
            trials=tuple(sweep.runs),
            study_id=study_id,
        ).model_dump(mode="json")
        request = fingerprint(record | {"time": None})[:8]
        self.store.write_json(f"sweeps/{slug(sweep.name)}-{slug(sweep.scale)}-{request}.json", record)

    def sweep_record_files(self) -> dict[str, SweepRecord]:
        """By path, oldest first."""
        lost = "`langdit ui` and `analysis.load` leave out its runs until its `langdit sweep run` is given again."
        found = self.store.records("sweeps", r".+-[0-9a-f]{8}\.json", SweepRecord.model_validate, lost)
        return {f"sweeps/{name}": found[name] for name in sorted(found, key=lambda name: found[name].time)}

    def sweep_records(self) -> list[SweepRecord]:
        return list(self.sweep_record_files().values())

    def remembered_contents(self) -> dict[str, str]:
        return {path: pin for record in self.sweep_records() for path, pin in record.contents.items()}

    def recorded_runs(self) -> list[Run]:
        return merged_runs(self.sweep_records())

    def runs_of(self, sweep: SweepPlan) -> list[Run]:
        return with_history(sweep.runs, self.sweep_records())
