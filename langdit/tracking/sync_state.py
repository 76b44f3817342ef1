"""What MLflow should show of a run, and whether it already does. This spares a finished sweep the import of MLflow."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from langdit.sweep.run import Run
from langdit.tracking.locations import database_of, experiment_name, team_server
from langdit.values import fingerprint
from langdit.workspace.results import StoredRun
from langdit.workspace.run_folders.journal import JournalEntry
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.workspace import Workspace

_STATUSES = {"new": "SCHEDULED", "partial": "KILLED", "done": "FINISHED", "failed": "FAILED", "diverged": "FAILED"}
_LAYOUT = 2
"""Raised when more is mirrored of a run, so that the finished ones are sent again."""
_RECEIPT = "mlflow-receipt.txt"


@dataclass(frozen=True)
class MirroredRun:
    """A run as MLflow should show it."""

    stored: StoredRun
    is_current: bool
    status: str
    """In MLflow's words."""
    journal: list[JournalEntry]

    @classmethod
    def read(cls, workspace: Workspace, run: Run, is_current: bool, active: Collection[str]) -> "MirroredRun":
        """Reads the run's folder. `active` holds the ids of the runs that are known to be training now."""
        stored = StoredRun.read(workspace, run)
        is_running = stored.status != "done" and (run.run_id in active or workspace.is_locked(run.run_id))
        return cls(stored, is_current, "RUNNING" if is_running else _STATUSES[stored.status], stored.journal())

    @property
    def folder_created(self) -> str:
        """Changes when the run's folder is made anew."""
        return self.stored.folder.label.created if self.stored.folder else ""

    @property
    def digest(self) -> str:
        """Changes whenever more than the journal must be sent again."""
        return fingerprint({"of": [self.stored.row, self.stored.eval_keys, self.status, self.is_current, _LAYOUT]})


def mirrored_runs(
    workspace: Workspace, active: Collection[str], among: Collection[str] | None = None
) -> list[MirroredRun]:
    """The runs of all studies as MLflow should show them, or only those whose ids are `among` these."""
    recorded = workspace.recorded_runs()
    runs = [*((run, False) for run in recorded.superseded), *((run, True) for run in recorded.current)]
    return [
        MirroredRun.read(workspace, run, is_current, active)
        for run, is_current in runs
        if among is None or run.run_id in among
    ]


def journal_position(entries: Iterable[JournalEntry]) -> tuple[int, int]:
    """The last attempt and step of a journal."""
    return max(((entry["attempt"], entry["step"]) for entry in entries), default=(0, 0))


class Receipt:
    """A file which says that the workspace's database, as it is now, holds these runs.

    A team's server can change unseen, so it never has one.
    """

    def __init__(self, workspace: Workspace, runs: Iterable[MirroredRun]) -> None:
        self._workspace = workspace
        self._store = LocalStore(workspace.local_folder)
        self._runs = [
            (run.digest, run.folder_created, journal_position(run.journal), experiment_name(run.stored.run))
            for run in runs
        ]

    def _text(self) -> bytes | None:
        database = database_of(self._workspace)
        if team_server() or not database.exists():
            return None
        found = database.stat()
        described = [str(database), found.st_size, found.st_mtime_ns, self._workspace.id]
        return fingerprint({"runs": self._runs, "database": described}).encode()

    def is_valid(self) -> bool:
        """Whether the stored receipt is for these runs and this database."""
        try:
            return self._store.read(_RECEIPT) == self._text()
        except FileNotFoundError:
            return False

    def write(self) -> None:
        """Stores the receipt, once the database has been brought up to date."""
        if text := self._text():
            self._store.write(_RECEIPT, text)
