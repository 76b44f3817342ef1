"""Where a workspace's MLflow is: its own database, or the server that MLFLOW_TRACKING_URI names."""

import os
import re
from pathlib import Path

from langdit.credentials import with_escaped_credentials, without_credentials
from langdit.errors import InputError
from langdit.sweep.run import Run
from langdit.workspace.workspace import Workspace


def team_server() -> str | None:
    """The address that MLFLOW_TRACKING_URI names, with its credentials, if it is set."""
    address = os.environ.get("MLFLOW_TRACKING_URI", "")
    if re.match(r"[^/]*:(?!/).*@", address):  # Without a scheme, no message would know the password for one.
        raise InputError("MLFLOW_TRACKING_URI has no scheme. Start it with one, such as https://.")
    return with_escaped_credentials(address) or None


def experiment_name(run: Run) -> str:
    """The experiment that MLFLOW_EXPERIMENT_NAME names, or else that of the run's sweep and scale."""
    return os.environ.get("MLFLOW_EXPERIMENT_NAME", "").strip() or f"{run.sweep}/{run.scale}"


def database_of(workspace: Workspace) -> Path:
    """The file of the workspace's own database."""
    return workspace.local_folder / "mlflow.db"


def connection_uri(workspace: Workspace) -> str:
    """The address of the MLflow that mirrors the workspace, with its credentials. It is only for MLflow itself."""
    return team_server() or f"sqlite:///{database_of(workspace)}"


def tracking_uri(workspace: Workspace) -> str:
    """The address of the MLflow that mirrors the workspace, to show."""
    return without_credentials(connection_uri(workspace))


def has_database(workspace: Workspace) -> bool:
    """Whether there is an MLflow to update, without making one."""
    return team_server() is not None or database_of(workspace).exists()


def artifact_root(workspace: Workspace) -> str | None:
    """Where MLflow keeps the runs' files. None leaves it to the server."""
    served = tracking_uri(workspace).startswith(("http", "databricks"))
    return None if served else (workspace.local_folder / "mlflow-artifacts").as_uri()
