"""Opening MLflow, and searching it."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import RestException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from langdit.tracking.locations import artifact_root, connection_uri, database_of, team_server
from langdit.workspace.run_folders.folder import timestamp
from langdit.workspace.workspace import Workspace

RUN_ARTIFACT = "run.json"
EVALUATION_ARTIFACTS = "evaluations"
EVALUATION_PREFIX = "eval/"
WORKSPACE_TAG = "langdit.workspace"
CURRENT_TAG = "langdit.current"
HEADLINE_KEYS_TAG = "langdit.headline_keys"
_EXPERIMENTS_AT_ONCE = 100


def _was_moved(database: Path, root: str) -> bool:
    """MLflow stores where its artifacts are as absolute paths, so a moved workspace needs a new database."""
    query = f"""
        SELECT artifact_location FROM experiments WHERE artifact_location LIKE 'file:%' AND (name LIKE '%/%'
        OR experiment_id IN (SELECT experiment_id FROM runs JOIN tags USING (run_uuid) WHERE key = '{WORKSPACE_TAG}'))
    """
    with closing(sqlite3.connect(database, timeout=30)) as connection:
        return any(not location.startswith(root) for (location,) in connection.execute(query))


def connect(workspace: Workspace) -> MlflowClient:
    """Opens the workspace's MLflow. Call it under the `mlflow` lock, since creating the database races."""
    database = database_of(workspace)
    if team_server() is None and database.exists() and _was_moved(database, str(artifact_root(workspace))):
        database.rename(database.with_name(f"mlflow-before-move-{timestamp()}.db"))
    if team_server() is None and not database.exists():
        # Built aside and renamed, since a kill during its migrations would leave a database that never opens.
        unfinished = database.with_name(".mlflow.db.partial")
        for leftover in database.parent.glob(f"{unfinished.name}*"):
            leftover.unlink()
        SqlAlchemyStore(f"sqlite:///{unfinished}", artifact_root(workspace)).engine.dispose()
        unfinished.rename(database)
    return MlflowClient(connection_uri(workspace))


def _every_page(search: Callable[..., Any]) -> Iterator[Any]:
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


def active_experiments(client: MlflowClient) -> list[str]:
    """The ids of all experiments that are not deleted."""
    return [experiment.experiment_id for experiment in _every_page(client.search_experiments)]


def open_experiment(client: MlflowClient, name: str, artifacts: str | None) -> str:
    """The id of an experiment, which is made or restored if need be.

    A team's server may refuse to restore a deleted one, whose name stays taken. Then the name gets a number.
    """
    for candidate in chain([name], (f"{name} ({number})" for number in count(2))):
        found = client.get_experiment_by_name(candidate)
        if found is None:
            break
        with suppress(RestException):
            if found.lifecycle_stage == "deleted":
                client.restore_experiment(found.experiment_id)
            return str(found.experiment_id)
    kind = {"mlflow.experimentKind": "custom_model_development"}  # Opens on the runs, not on GenAI traces.
    return client.create_experiment(candidate, artifacts, kind)


def search_runs(client: MlflowClient, experiment_ids: list[str], tags: Mapping[str, str]) -> Iterator[Run]:
    """Every run of the experiments that has all of these tags."""
    wanted = " and ".join(f"tags.`{tag}` = '{value}'" for tag, value in tags.items())
    for start in range(0, len(experiment_ids), _EXPERIMENTS_AT_ONCE):
        some = experiment_ids[start : start + _EXPERIMENTS_AT_ONCE]
        yield from _every_page(partial(client.search_runs, some, wanted))
