"""Ending the processes that a scheduler started, and no others."""

import os
import time
from contextlib import suppress

import psutil

_PATIENCE_SECONDS = 3.0


def _members(session_id: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session_id and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return [process for process in members if process.pid != os.getpid()]


def end_session(session_id: int) -> None:
    """The scheduler leads a session of its own, which Ray's processes stay in even when their parents die."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (members := _members(session_id)) and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
