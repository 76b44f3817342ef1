"""Opening MLflow, and searching it."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from langdit.tracking.locations import artifact_root, connection_uri, database_of, team_server
from langdit.workspace.run_folders.folder import timestamp
from langdit.workspace.workspace import Workspace

RUN_ARTIFACT = "run.json"
EVALUATION_ARTIFACTS = "evaluations"
EVALUATION_PREFIX = "eval/"
CURRENT_TAG = "langdit.current"
HEADLINE_KEYS_TAG = "langdit.headline_keys"


def _was_moved(database: Path, root: str) -> bool:
    """MLflow stores where its artifacts are as absolute paths, so a moved workspace needs a new database."""
    query = "SELECT artifact_location FROM experiments WHERE name LIKE '%/%' AND artifact_location LIKE 'file:%'"
    with closing(sqlite3.connect(database, timeout=30)) as connection:
        return any(not location.startswith(root) for (location,) in connection.execute(query))


def connect(workspace: Workspace) -> MlflowClient:
    """Opens the workspace's MLflow. Call it under the `mlflow` lock, since creating the database races."""
    database = database_of(workspace)
    if team_server() is None and database.exists() and _was_moved(database, str(artifact_root(workspace))):
        database.rename(database.with_name(f"mlflow-before-move-{timestamp()}.db"))
    if team_server() is None and not database.exists():
        # Built aside and renamed, since a kill during its migrations would leave a database that never opens.
        partial = database.with_name(".mlflow.db.partial")
        for leftover in database.parent.glob(f"{partial.name}*"):
            leftover.unlink()
        SqlAlchemyStore(f"sqlite:///{partial}", artifact_root(workspace)).engine.dispose()
        partial.rename(database)
    return MlflowClient(connection_uri(workspace))


def search_runs(client: MlflowClient, experiment_ids: list[str], tags: Mapping[str, str]) -> Iterator[Run]:
    """Every run of the experiments that has all of these tags."""
    token = None
    wanted = " and ".join(f"tags.`{tag}` = '{value}'" for tag, value in tags.items())
    while experiment_ids:
        page = client.search_runs(experiment_ids, wanted, page_token=token)
        yield from page
        if not (token := page.token):
            return
