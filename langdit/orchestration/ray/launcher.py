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
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from langdit.config.settings import ResourceSettings
from langdit.errors import InputError
from langdit.files import PACKAGE
from langdit.orchestration.messages import STOP_GRACE_SECONDS, Event, Setup
from langdit.orchestration.ray.process_group import end_session
from langdit.orchestration.signals import LeaseLost, StopRequests
from langdit.text import duration
from langdit.values import Settings
from langdit.workspace.runs.folder import timestamp
from langdit.workspace.workspace import Workspace

OUT_OF_TIME = 3
"""The scheduler's exit code when the runs did not stop within their grace."""
_POLL_SECONDS = 0.1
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
    package = PACKAGE.parent
    if package.name not in ("site-packages", "dist-packages"):
        # From a checkout, the workers must import this very copy.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(package), os.environ.get("PYTHONPATH")]))
    return environment


def keep_log(workspace: Workspace, setup: Setup) -> None:
    """Moves Ray's log into the workspace, and clears up. Whichever of the two processes ends last does it."""
    with suppress(OSError):  # A full disk has been reported already.
        workspace.store.delete(setup.token_path)
        workspace.store.upload(setup.log_path, Path(setup.scratch, "ray.log"))
    shutil.rmtree(setup.scratch, ignore_errors=True)


class SchedulerProcess:
    def __init__(
        self,
        workspace: Workspace,
        address: str | None,
        demands: Iterable[ResourceSettings],
        bfloat16: bool,
        note: Callable[[str], None],
    ) -> None:
        self._workspace, self._note = workspace, note
        # Ray's socket paths must stay short, which the usual temporary folder may not be.
        self._scratch = Path(tempfile.mkdtemp(prefix="langdit-", dir="/tmp"))
        self._setup = Setup(
            workspace=workspace.location,
            address=address,
            token=uuid.uuid4().hex,
            scratch=str(self._scratch),
            demands=tuple(demands),
            bfloat16=bfloat16,
            log_path=f"logs/ray-{timestamp()}.log",
        )
        self.log_url = workspace.store.url(self._setup.log_path)
        self._requests, self._signals, self._is_stopping = StopRequests(), ExitStack(), False
        self._grace: float | None = None
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def __enter__(self) -> "SchedulerProcess":
        self._workspace.store.write_json(self._setup.token_path, {})
        with (self._scratch / "ray.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "langdit.orchestration.ray.scheduler"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=_environment(self._setup.address is None),
                start_new_session=True,
            )
        threading.Thread(target=self._read_events, daemon=True).start()
        self._signals.enter_context(self._requests.counted(self._begins_to_stop))
        self.send(self._setup)
        return self

    def _begins_to_stop(self) -> bool:
        """True once, so that no later signal breaks into the stopping."""
        was_stopping, self._is_stopping = self._is_stopping, True
        return not was_stopping

    def _read_events(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                event = Event.model_validate_json(line)
                if event.kind == "stopping":
                    self._grace = event.seconds
                self._events.put(event)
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

    def _await_the_end(self, in_a_hurry: bool) -> None:
        began, announced = time.monotonic(), False
        while self._process.poll() is None and not self._requests.insists:
            if self._grace is not None and not announced:
                announced = True
                self._note(f"Stopping: the runs have up to {duration(self._grace)} to write their checkpoints.")
            grace = STOP_GRACE_SECONDS if self._grace is None or in_a_hurry else self._grace
            if time.monotonic() - began > grace + 1:
                break
            if announced:
                self._requests.answer(self._note)
            time.sleep(_POLL_SECONDS)
        if self._grace is not None and self._process.poll() in (None, OUT_OF_TIME):
            fix = "" if self._requests.insists or in_a_hurry else " To give them longer, set resources.stop_grace."
            self._note(f"Some runs were ended before they had stopped. They go on from their last checkpoints.{fix}")

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        assert self._process.stdin is not None
        self._is_stopping = True
        with self._signals:
            try:
                # The end of its input tells the scheduler to stop. It sees the same if this process is killed.
                with suppress(BrokenPipeError):
                    self._process.stdin.close()
                self._await_the_end(kind is LeaseLost)
            finally:
                end_session(self._process.pid)
                self._process.wait()
                keep_log(self._workspace, self._setup)
        if kind is None and self._requests.any:
            raise KeyboardInterrupt
