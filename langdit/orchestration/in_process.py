"""`--debug`: the real queue and the real worker take the runs one after another, in this process and without Ray."""

import bdb
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import sleep

from langdit.config.settings import ResourceSettings
from langdit.orchestration.messages import Event, Job, Outcome, Setup
from langdit.orchestration.run_queue import RunQueue
from langdit.orchestration.signals import StopRequests, interrupt_on_stop_signals
from langdit.orchestration.worker.failures import outcome_of
from langdit.processes import python_command
from langdit.registry.plugin_code import has_run_others_than
from langdit.training.heartbeat import Heartbeat
from langdit.workspace.workspace import Workspace

_INTERRUPTED = 130
_POLL_SECONDS = 0.1


@contextmanager
def _stopping_at_a_checkpoint() -> Iterator[Callable[[], bool]]:
    """A signal asks the run to stop, and insisting interrupts it where it is."""
    requests = StopRequests()
    with requests.counted(lambda: requests.insists):
        yield lambda: requests.any
    if requests.any:
        raise KeyboardInterrupt


def _attempt_here(setup: Setup, plan: Job, told_to_stop: Callable[[], bool] = lambda: False) -> Outcome:
    import torch

    from langdit.orchestration.worker.attempt import attempt

    threads = torch.get_num_threads()
    try:
        with _stopping_at_a_checkpoint() as signalled:
            return attempt(setup, plan, 0, 1, lambda: signalled() or told_to_stop(), Heartbeat())
    except bdb.BdbQuit:
        raise KeyboardInterrupt from None
    finally:
        torch.set_num_threads(threads)


def _shown_failure(error: Exception, plan: Job) -> Outcome:
    traceback.print_exception(error)
    return outcome_of(error, plan).model_copy(update={"retry": False})


def _attempt_apart(setup: Setup, plan: Job) -> Outcome:
    """In a new Python on the same terminal. It is stopped by a file, since Ctrl-C may or may not have reached it."""
    with tempfile.TemporaryDirectory(prefix="langdit-") as name, _stopping_at_a_checkpoint() as signalled:
        folder = Path(name)
        (folder / "setup").write_text(setup.model_dump_json(), "utf-8")
        (folder / "plan").write_text(plan.model_dump_json(), "utf-8")
        child = subprocess.Popen([*python_command(__name__), name, str(os.getpid())])
        try:
            while child.poll() is None:
                if signalled():
                    (folder / "stop").touch()
                sleep(_POLL_SECONDS)
        finally:
            child.kill()
        if child.returncode == _INTERRUPTED:
            raise KeyboardInterrupt
        if child.returncode:
            return Outcome(status="failed", cause=f"its process ended with code {child.returncode}.")
        return Outcome.model_validate_json((folder / "outcome").read_bytes())


def main() -> None:
    folder, parent = Path(sys.argv[1]), int(sys.argv[2])
    interrupt_on_stop_signals()
    setup = Setup.model_validate_json((folder / "setup").read_bytes())
    plan = Job.model_validate_json((folder / "plan").read_bytes())
    try:
        outcome = _attempt_here(setup, plan, lambda: (folder / "stop").exists() or os.getppid() != parent)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception as error:
        outcome = _shown_failure(error, plan)
    (folder / "outcome").write_text(outcome.model_dump_json(), "utf-8")


class InProcessScheduler:
    log_url = ""

    def __init__(
        self, workspace: Workspace, address: None, demands: Iterable[ResourceSettings], bfloat16: bool
    ) -> None:
        self._setup = Setup(
            workspace=workspace.location, address=None, token="", scratch="", demands=tuple(demands), bfloat16=bfloat16
        )
        self._events: list[Event] = []

    def send(self, plan: Job) -> None:
        self._queue = RunQueue(Workspace(self._setup.workspace), plan, self._events.append)

    def needs_another_process(self, plan: Job) -> bool:
        """Planning loaded all of the sweep's plugins. What they patched must not reach a run that lacks them."""
        return has_run_others_than(plan.plugins)

    def attempt(self, plan: Job) -> Outcome:
        return (_attempt_apart if self.needs_another_process(plan) else _attempt_here)(self._setup, plan)

    def failed(self, error: Exception, plan: Job) -> Outcome:
        return _shown_failure(error, plan)

    def next_event(self, timeout: float) -> Event | None:
        if not self._events and (plan := self._queue.take()):
            try:
                outcome = self.attempt(plan)
            except Exception as error:
                outcome = self.failed(error, plan)
            self._queue.hand_back(plan, outcome)
        if self._events:
            return self._events.pop(0)
        if self._queue.is_empty:
            return Event(kind="closed")
        sleep(timeout)  # Another sweep holds what is left.
        return None
