"""MLflow's UI for a workspace, on loopback."""

import os
import shutil
import socket
import sys
from typing import NoReturn

from langdit.errors import InputError
from langdit.tracking.locations import connection_uri
from langdit.workspace.workspace import Workspace

HOST = "127.0.0.1"


def check_port(port: int) -> None:
    """Refuses a port on which the UI could not listen."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None


def serve(workspace: Workspace, port: int) -> NoReturn:
    """Replaces this process by MLflow's server, so that whatever ends the command ends the server."""
    # The server talks to Docker whenever it finds it.
    path = [folder for folder in os.get_exec_path() if not shutil.which("docker", path=folder)]
    environment = os.environ | {
        "PATH": os.pathsep.join(path),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_BACKEND_STORE_URI": connection_uri(workspace),  # Every user of the machine can read a command line.
    }
    options = {
        "--artifacts-destination": str(workspace.local_folder / "mlflow-artifacts"),
        "--app-name": "langdit",
        "--host": HOST,
        "--port": str(port),
        "--workers": "1",
        "--uvicorn-opts": "--log-level warning",
    }
    arguments = [part for option in options.items() for part in option]
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *arguments], environment)
