"""What MLflow should show, and whether it already does. This spares a finished sweep the seconds of importing it."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from langdit.sweep.run import EvalKey, Run
from langdit.tracking.locations import database_of, team_server
from langdit.values import fingerprint
from langdit.workspace.results import run_row
from langdit.workspace.runs.folder import RunFolder
from langdit.workspace.runs.journal import Row
from langdit.workspace.runs.status import run_status, shown_slots
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.workspace import Workspace

_STATUSES = {"new": "SCHEDULED", "partial": "KILLED", "done": "FINISHED", "failed": "FAILED", "diverged": "FAILED"}
_LAYOUT = 2
"""Raised when more is mirrored of a run, so that the finished ones are sent again."""
_RECEIPT = "mlflow-receipt.txt"


class Wanted(NamedTuple):
    """Of one run."""

    folder: RunFolder | None
    created: str
    row: dict[str, Any]
    eval_keys: list[EvalKey]
    status: str
    journal: list[Row]
    mark: str
    """Changes whenever more than the journal must be sent again."""


def wanted_of(workspace: Workspace, trial: Run, active: Collection[str]) -> Wanted:
    folder = workspace.find_run(trial)
    now = run_status(trial, folder)
    row, eval_keys = run_row(trial, folder, now), shown_slots(trial, now)
    running = now.status != "done" and (trial.run_id in active or workspace.is_locked(trial.run_id))
    status = "RUNNING" if running else _STATUSES[now.status]
    mark = fingerprint({"row": row, "slots": eval_keys, "status": status, "current": True, "layout": _LAYOUT})
    created, journal = (folder.about()["created"], folder.journal.read()) if folder else ("", [])
    return Wanted(folder, created, row, eval_keys, status, journal, mark)


def position(rows: Iterable[Row]) -> tuple[int, int]:
    """The last attempt and step."""
    return max(((row["attempt"], row["step"]) for row in rows), default=(0, 0))


class Receipt:
    """Says that the workspace's database, as it is now, holds the runs as they were when this was made.

    A team's server can change unseen, so it never has one.
    """

    def __init__(self, workspace: Workspace, trials: Iterable[Run], active: Collection[str]) -> None:
        self._workspace, self._store = workspace, LocalStore(workspace.local_folder)
        wanted = (wanted_of(workspace, trial, active) for trial in ([] if team_server() else trials))
        self._runs = [(each.mark, each.created, position(each.journal)) for each in wanted]

    def _text(self) -> bytes | None:
        database = database_of(self._workspace)
        if team_server() or not database.exists():
            return None
        found = database.stat()
        described = [str(database), found.st_size, found.st_mtime_ns, self._workspace.id]
        return fingerprint({"runs": self._runs, "database": described}).encode()

    def holds(self) -> bool:
        try:
            return self._store.read(_RECEIPT) == self._text()
        except FileNotFoundError:
            return False

    def write(self) -> None:
        if text := self._text():
            self._store.write(_RECEIPT, text)
