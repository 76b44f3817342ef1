"""The workspace: finding, making and locking runs by their fingerprints."""

import re
import time
import unicodedata
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from langdit.errors import InputError
from langdit.spec.layout import Layout
from langdit.spec.run import Run
from langdit.spec.sweep import Sweep
from langdit.spec.values import fingerprint
from langdit.workspace.locations import open_store
from langdit.workspace.records import SweepRecord, merged_runs, with_history
from langdit.workspace.run import RunFolder, timestamp
from langdit.workspace.store import LocalStore, cache_folder, encode_json

_MARKER = "workspace.json"


def slug(name: str) -> str:
    """A name as a folder's label. Nothing is ever found by it."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.,=-]+", "_", plain).strip("._=-")[:80] or "unnamed"


def folder_ending(run: Run) -> str:
    return f"-seed{run.seed}-{run.run_id[:8]}"


class Workspace:
    def __init__(self, location: str | Path) -> None:
        self.store = open_store(location)
        self.exists = self.store.find_json(_MARKER) is not None
        self._run_ids: dict[str, str] = {}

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
            self.store.create(_MARKER, encode_json({"id": uuid.uuid4().hex}))
            self.local_folder.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"cannot make the workspace {self.location}: {error.strerror}.") from None
        self.exists = True

    def require(self) -> None:
        if not self.exists:
            raise InputError(f"there is no workspace at {self.location}. Run a sweep first, or give --workspace.")

    def lock(self, name: str) -> BaseFileLock:
        """An operating-system lock, which frees itself when its owner dies."""
        (self.local_folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.local_folder / "locks" / f"{name}.lock", thread_local=False)

    def is_locked(self, name: str) -> bool:
        if not (self.local_folder / "locks" / f"{name}.lock").exists():
            return False
        try:
            with self.lock(name).acquire(timeout=0):
                return False
        except Timeout:
            return True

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
        return str(self.store.read_json(_MARKER)["id"])

    def find_run(self, run_id: str) -> RunFolder | None:
        if run_id not in self._run_ids.values():
            self._index_runs()
        names = (name for name, found in self._run_ids.items() if found == run_id)
        return next((RunFolder(self.store, f"trials/{name}") for name in names), None)

    def run_folders(self) -> dict[str, RunFolder]:
        """Every run that the workspace holds now, by its id."""
        self._run_ids = {}
        self._index_runs()
        return {run_id: RunFolder(self.store, f"trials/{name}") for name, run_id in reversed(self._run_ids.items())}

    def _index_runs(self) -> None:
        names = self.store.children("trials")
        known = {name: self._run_ids[name] for name in names if name in self._run_ids}
        for name in names:
            if name not in known and (about := self.store.find_json(f"trials/{name}/run.json")):
                known[name] = about["run_id"]
        self._run_ids = known

    def make_run(self, run: Run) -> RunFolder:
        if found := self.find_run(run.run_id):
            return found
        with self.lock("trials"):
            if found := self.find_run(run.run_id):
                return found
            name = slug(run.variant) + folder_ending(run)
            if self.store.files(f"trials/{name}"):
                # Without run.json nothing vouches for these files, so they must not be taken for this run's.
                self.store.move(f"trials/{name}", f"set-aside/{timestamp()}/{name}")
            about = {"run_id": run.run_id, "seed": run.seed, "identity": run.identity}
            self.store.write_json(
                f"trials/{name}/run.json", about | {"parent": run.parent_run_id, "created": timestamp()}, 1
            )
            self._run_ids[name] = run.run_id
        return RunFolder(self.store, f"trials/{name}")

    def descendants(self, run_ids: set[str]) -> set[str]:
        """These runs, and all that continue from them, in whichever sweep."""
        self._index_runs()
        parents = {
            run: RunFolder(self.store, f"trials/{name}").about()["parent"] for name, run in self._run_ids.items()
        }
        family = set(run_ids)
        while children := {run for run, parent in parents.items() if parent in family} - family:
            family |= children
        return family

    def set_aside(self, folder: RunFolder) -> str:
        """Moves a run out of the way without deleting it, and says where to."""
        name = folder.path.removeprefix("trials/")
        target = f"set-aside/{timestamp()}/{name}"
        self.store.move(folder.path, target)
        self._run_ids.pop(name, None)
        return self.store.url(target)

    def decide_once(self, name: str, choice: Mapping[str, Any]) -> dict[str, Any]:
        """The first choice that anyone made under this name."""
        path = f"decisions/{name}.json"
        self.store.create(path, encode_json(choice))
        return self.store.read_json(path)

    def record_sweep(self, sweep: Sweep, study_id: str | None = None) -> None:
        # One file for each distinct request, so that two commands at once need no lock.
        record = SweepRecord(
            name=sweep.name,
            scale=sweep.scale,
            time=time.time(),
            variant_keys={variant.name: variant.key for variant in sweep.all_variants},
            contents=dict(sweep.contents),
            trials=tuple(sweep.runs),
            study_id=study_id,
        ).model_dump(mode="json")
        request = fingerprint(record | {"time": None})[:8]
        self.store.write_json(f"sweeps/{slug(sweep.name)}-{slug(sweep.scale)}-{request}.json", record)

    def sweep_record_files(self) -> dict[str, SweepRecord]:
        """By path, oldest first."""
        found = (
            (path, self.store.find_json(path)) for path in (f"sweeps/{name}" for name in self.store.files("sweeps"))
        )
        records = [(path, SweepRecord.model_validate(stored)) for path, stored in found if stored is not None]
        return dict(sorted(records, key=lambda entry: entry[1].time))

    def sweep_records(self) -> list[SweepRecord]:
        return list(self.sweep_record_files().values())

    def remembered_contents(self) -> dict[str, str]:
        return {path: pin for record in self.sweep_records() for path, pin in record.contents.items()}

    def recorded_runs(self) -> list[Run]:
        return merged_runs(self.sweep_records())

    def runs_of(self, sweep: Layout) -> list[Run]:
        return with_history(sweep.runs, self.sweep_records())
