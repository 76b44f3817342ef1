"""Clears up after a scheduler: ends the processes that it started, and no others, and keeps Ray's log."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import psutil

from langdit.credentials import log_without_credentials
from langdit.orchestration.messages import Setup
from langdit.workspace.workspace import Workspace

OUT_OF_TIME = 3
"""The scheduler's exit code when the runs did not stop within their grace."""
LOG_FILE = "ray.log"
_TIMEOUT_SECONDS = 3.0


def _others_in_session(leader: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return [process for process in members if process.pid != os.getpid()]


def kill_session(leader: int) -> None:
    """Kills the scheduler's Unix session, except the caller. Ray's processes stay in it even when their parents die."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    members = _others_in_session(leader)
    while members and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
        members = _others_in_session(leader)


def keep_log(workspace: Workspace, setup: Setup) -> None:
    """Moves Ray's log into the workspace, and deletes the temporary files. The process that ends last calls it."""
    with suppress(OSError):  # A full disk has been reported already.
        workspace.store.delete(setup.marker_path)
        workspace.store.write(setup.log_path, log_without_credentials(Path(setup.scratch, LOG_FILE).read_bytes()))
    shutil.rmtree(setup.scratch, ignore_errors=True)
