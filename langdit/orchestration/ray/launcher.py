"""Starts and stops the scheduler's process, from the sweep's own.

Ray has a process of its own so that its output stays off the terminal, and so that Ctrl-C does not reach it: the runs
can then be told to write a checkpoint before Ray goes down.
"""

import os
import queue
import secrets
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from langdit.config.settings import ResourceSettings
from langdit.errors import InputError, first_line
from langdit.files import PACKAGE
from langdit.orchestration.messages import STOP_GRACE_SECONDS, Event, Job, Setup
from langdit.orchestration.ray.stalls import ray_start_limit
from langdit.orchestration.ray.teardown import LOG_FILE, OUT_OF_TIME, keep_log, kill_session
from langdit.orchestration.signals import LeaseLost, StopRequests
from langdit.processes import Parent, Subprocess, SubprocessDiedError
from langdit.text import duration
from langdit.workspace.run_folders.folder import timestamp
from langdit.workspace.workspace import Workspace

_POLL_SECONDS = 0.1
_READER_SECONDS = 3.0
_SCHEDULER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
}
_EMBEDDED_ENVIRONMENT = {
    # Despite its name, this is what makes Ray use 127.0.0.1 on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}
_NETWORK_PREFIXES = ("NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "GLOO_", "OFI_NCCL_", "FI_", "UCX_")


def _environment(embedded: bool) -> dict[str, str]:
    environment = os.environ | _SCHEDULER_ENVIRONMENT
    if embedded:
        environment.pop("RAY_ADDRESS", None)
        # A token of our own, or Ray would write one to the user's home.
        environment |= _EMBEDDED_ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    else:
        # `--address auto` reads the cluster's address from there, and the scheduler has a TMPDIR of its own.
        environment.setdefault("RAY_TMPDIR", os.environ.get("TMPDIR", "/tmp"))
    home = PACKAGE.parent
    if home.name not in ("site-packages", "dist-packages"):
        # From a checkout, Ray's workers must import this very copy.
        inherited = os.environ.get("PYTHONPATH")
        environment["PYTHONPATH"] = f"{home}{os.pathsep}{inherited}" if inherited else str(home)
    return environment


def _run_scheduler(parent: Parent, setup: Setup) -> None:
    from langdit.orchestration.ray.scheduler import schedule  # Only the child process imports Ray.

    schedule(parent, setup)


class SchedulerProcess:
    """A `Scheduler` on Ray. Leaving its `with` block stops the runs at a checkpoint, and then ends Ray."""

    def __init__(
        self,
        workspace: Workspace,
        address: str | None,
        demands: Iterable[ResourceSettings],
        bfloat16: bool,
        note: Callable[[str], None],
    ) -> None:
        if address and "@" in address:
            shown = address.rpartition("@")[2]
            raise InputError(
                f"--address: Ray takes no user or password. Give {shown}, and any token as RAY_AUTH_TOKEN."
            )
        self._workspace = workspace
        self._note = note
        self._setup = Setup(
            workspace=workspace.location,
            address=address,
            demands=tuple(demands),
            bfloat16=bfloat16,
            session_id=uuid.uuid4().hex,
            log_path=f"logs/ray-{timestamp()}.log",
        )
        self.log_url = workspace.store.url(self._setup.log_path)
        self._stop_requests = StopRequests()
        self._signal_handlers = ExitStack()
        self._is_stopping = False
        self._grace: float | None = None
        """The seconds that the runs get to stop, once the scheduler has said."""
        self._silent_seconds: float | None = 0
        """How long its first event has been waited for. None once that has come."""
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read_events, daemon=True)

    def __enter__(self) -> Self:
        self._workspace.store.write_json(self._setup.marker_path, {})
        environment = _environment(embedded=self._setup.address is None)
        # Ray's socket paths must stay short, which the usual temporary folder may not be.
        scratch = tempfile.mkdtemp(prefix="langdit-", dir="/tmp")
        network = {name: value for name, value in environment.items() if name.startswith(_NETWORK_PREFIXES)}
        self._setup = self._setup.model_copy(update={"scratch": scratch, "network_settings": network})
        with Path(self._setup.scratch, LOG_FILE).open("wb") as log:
            self._child = Subprocess(_run_scheduler, self._setup, stops_itself=True, log=log, environment=environment)
        self._reader.start()
        self._signal_handlers.enter_context(self._stop_requests.counting(self._begins_to_stop))
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._is_stopping = True
        with self._signal_handlers:
            try:
                self._child.ask_to_stop()
                self._wait_for_exit(in_a_hurry=kind is LeaseLost)
            finally:
                kill_session(self._child.pid)
                self._reader.join(_READER_SECONDS)
                self._child.close()
                keep_log(self._workspace, self._setup)
        if kind is None and self._stop_requests.any:
            raise KeyboardInterrupt

    def send(self, job: Job) -> None:
        """Starts on the job's runs."""
        self._child.send(job.model_dump_json())

    def next_event(self, timeout: float) -> Event | None:
        """Gives the next event, or None after `timeout` seconds. Raises InputError if the cluster is refused."""
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            self._check_silence(timeout)
            return None
        self._silent_seconds = None
        if event.kind == "refused":
            raise InputError(event.message)
        return event

    def _check_silence(self, waited: float) -> None:
        """`ray.init` itself waits for ever if Ray's first workers do not start."""
        if self._silent_seconds is None:
            return
        self._silent_seconds += waited
        limit = ray_start_limit(self._setup.demands[0])
        if self._silent_seconds > limit:
            raise InputError(
                f"Ray did not start in {duration(limit)}. Check that Python starts here and imports ray, and see "
                f"{self.log_url}. To wait longer, raise resources.stall_after."
            )

    def _begins_to_stop(self) -> bool:
        """True only once, so that no later signal interrupts the stopping."""
        is_first = not self._is_stopping
        self._is_stopping = True
        return is_first

    def _read_events(self) -> None:
        """Runs in a thread, where Ctrl-C cannot cut a message in two."""
        try:
            self._child.result(self._on_event)
        except SubprocessDiedError:
            pass  # The scheduler always ends by exiting, so as not to wait for Ray's exit handlers.
        except Exception as error:  # Ray could not be imported.
            self._events.put(Event(kind="refused", message=f"Ray's scheduler did not start: {first_line(error)}"))
        finally:
            self._events.put(Event(kind="closed"))

    def _on_event(self, event: Event) -> None:
        if event.kind == "stopping":
            self._grace = event.seconds
        self._events.put(event)

    def _wait_for_exit(self, in_a_hurry: bool) -> None:
        began = time.monotonic()
        announced = False
        while self._child.exit_code is None and not self._stop_requests.insists:
            if self._grace is not None and not announced:
                announced = True
                self._note(f"Stopping: the runs have up to {duration(self._grace)} to write their checkpoints.")
            grace = STOP_GRACE_SECONDS if self._grace is None or in_a_hurry else self._grace
            if time.monotonic() - began > grace + 1:
                break
            if announced:
                self._stop_requests.answer_second_press(self._note)
            time.sleep(_POLL_SECONDS)
        if self._grace is not None and self._child.exit_code in (None, OUT_OF_TIME):
            message = "Some runs were ended before they had stopped. They go on from their last checkpoints."
            if not self._stop_requests.insists and not in_a_hurry:
                message += " To give them longer, set resources.stop_grace."
            self._note(message)
