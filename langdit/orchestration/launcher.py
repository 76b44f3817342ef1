"""The scheduler's process, seen from the sweep's own.

Ray lives apart so that its output stays off the terminal, and so that a signal to the terminal's process group
reaches us alone, and runs can be told to checkpoint before Ray goes down.
"""

import os
import queue
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import langdit
from langdit.errors import InputError
from langdit.orchestration.messages import STOP_GRACE_SECONDS, Event, Setup
from langdit.orchestration.processes import end_session
from langdit.spec.settings import ResourceSettings
from langdit.spec.values import Settings
from langdit.workspace.run import timestamp
from langdit.workspace.workspace import Workspace

SCHEDULER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
}
EMBEDDED_ENVIRONMENT = {
    # Despite its name, this is what makes Ray use 127.0.0.1 on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}


def _environment(embedded: bool) -> dict[str, str]:
    environment = os.environ | SCHEDULER_ENVIRONMENT
    if embedded:
        environment.pop("RAY_ADDRESS", None)
        # A token of our own, or Ray would write one to the user's home.
        environment |= EMBEDDED_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    package = Path(langdit.__file__).parents[1]
    if package.name not in ("site-packages", "dist-packages"):
        # From a checkout, the workers must import this very copy.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")]))
    return environment


class SchedulerProcess:
    def __init__(
        self, workspace: Workspace, address: str | None, demands: Iterable[ResourceSettings], bfloat16: bool
    ) -> None:
        self._workspace = workspace
        # Ray's socket paths must stay short, which the usual temporary folder may not be.
        self._scratch = Path(tempfile.mkdtemp(prefix="langdit-", dir="/tmp"))
        self._log_path = f"logs/ray-{timestamp()}.log"
        self.log_url = workspace.store.url(self._log_path)
        self._setup = Setup(
            workspace=workspace.location,
            address=address,
            token=uuid.uuid4().hex,
            scratch=str(self._scratch),
            demands=tuple(demands),
            bfloat16=bfloat16,
        )
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def __enter__(self) -> "SchedulerProcess":
        self._workspace.store.write_json(self._setup.token_path, {})
        with (self._scratch / "ray.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "langdit.orchestration.on_ray.scheduler"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=_environment(self._setup.address is None),
                start_new_session=True,
            )
        threading.Thread(target=self._read_events, daemon=True).start()
        self.send(self._setup)
        return self

    def _read_events(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                self._events.put(Event.model_validate_json(line))
        self._events.put(Event(kind="closed"))

    def send(self, message: Settings) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # Its death arrives as the `closed` event.
            self._process.stdin.write(message.model_dump_json().encode() + b"\n")
            self._process.stdin.flush()

    def next_event(self, timeout: float) -> Event | None:
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return None
        if event.kind == "refused":
            raise InputError(event.message)
        return event

    def __exit__(self, *exception: object) -> None:
        assert self._process.stdin is not None
        try:
            # The end of its input tells the scheduler to stop. It sees the same if this process is killed.
            with suppress(BrokenPipeError):
                self._process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_GRACE_SECONDS + 1)
        finally:
            end_session(self._process.pid)
            self._process.wait()
            with suppress(OSError):  # A full disk has been reported already.
                self._workspace.store.delete(self._setup.token_path)
                self._workspace.store.upload(self._log_path, self._scratch / "ray.log")
            shutil.rmtree(self._scratch, ignore_errors=True)
