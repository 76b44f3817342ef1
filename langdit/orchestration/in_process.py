"""The scheduler of `--debug`: the usual queue and worker take the runs one after another, without Ray."""

import bdb
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from langdit.config.settings import ResourceSettings
from langdit.orchestration.messages import Event, Job, Outcome, Setup
from langdit.orchestration.run_queue import RunQueue
from langdit.orchestration.signals import StopRequests, interrupt_on_stop_signals
from langdit.orchestration.worker.failures import outcome_of
from langdit.processes import Parent, Subprocess, SubprocessDiedError
from langdit.registry.plugin_code import has_run_others_than
from langdit.training.heartbeat import Heartbeat
from langdit.workspace.workspace import Workspace

_POLL_SECONDS = 0.1


class InProcessScheduler:
    """A `Scheduler` that makes each attempt itself, on the user's terminal, when it is asked for the next event."""

    log_url = ""

    def __init__(
        self, workspace: Workspace, address: None, demands: Iterable[ResourceSettings], bfloat16: bool
    ) -> None:
        self.setup = Setup(workspace=workspace.location, address=None, demands=tuple(demands), bfloat16=bfloat16)
        self._events: list[Event] = []

    def send(self, job: Job) -> None:
        """Queues the job's runs."""
        self._queue = RunQueue(Workspace(self.setup.workspace), job, self._events.append)

    def next_event(self, timeout: float) -> Event | None:
        """Gives the next event. If none is waiting, it first makes a whole attempt."""
        if not self._events:
            self._attempt_next_run()
        if self._events:
            return self._events.pop(0)
        if self._queue.is_empty:
            return Event(kind="closed")
        time.sleep(timeout)  # Another sweep holds what is left.
        return None

    def _attempt_next_run(self) -> None:
        job = self._queue.take()
        if job is None:
            return
        try:
            outcome = self.attempt(job)
        except Exception as error:
            outcome = self.failed(error, job)
        self._queue.hand_back(job, outcome)

    def attempt(self, job: Job) -> Outcome:
        """Makes one attempt at the job's run."""
        if self.needs_another_process(job):
            return _attempt_in_subprocess(self.setup, job)
        return _attempt_here(self.setup, job)

    def needs_another_process(self, job: Job) -> bool:
        """Whether this process has loaded plugins that the job lacks, whose patches must not reach it."""
        return has_run_others_than(job.plugins)

    def failed(self, error: Exception, job: Job) -> Outcome:
        """The outcome of an attempt that raised. Its traceback is shown, and it is not tried again."""
        return _show_failure(error, job)


def _show_failure(error: Exception, job: Job) -> Outcome:
    traceback.print_exception(error)
    return outcome_of(error, job).model_copy(update={"retry": False})


@contextmanager
def _deferred_interrupt() -> Iterator[StopRequests]:
    """Holds Ctrl-C back until the block ends, so that the run can write a checkpoint, unless the user insists."""
    requests = StopRequests()
    with requests.counting(should_interrupt=lambda: requests.insists):
        yield requests
    if requests.any:
        raise KeyboardInterrupt


def _attempt_here(setup: Setup, job: Job, told_to_stop: Callable[[], bool] = lambda: False) -> Outcome:
    import torch

    from langdit.orchestration.worker.attempt import attempt

    threads = torch.get_num_threads()
    try:
        with _deferred_interrupt() as requests:
            return attempt(setup, job, 0, 1, lambda: requests.any or told_to_stop(), Heartbeat())
    except bdb.BdbQuit:
        raise KeyboardInterrupt from None
    finally:
        torch.set_num_threads(threads)


def _attempt_in_subprocess(setup: Setup, job: Job) -> Outcome:
    with (
        _deferred_interrupt() as requests,
        Subprocess(_attempt_as_child, setup, job.model_dump_json(), on_terminal=True, stops_itself=True) as child,
    ):
        while not child.has_answered(_POLL_SECONDS):
            if requests.any:  # The signal may have reached this process alone.
                child.ask_to_stop()
        try:
            return child.result()
        except SubprocessDiedError as death:
            return Outcome(status="failed", cause=f"its process ended with code {death.exit_code}.")


def _attempt_as_child(parent: Parent, setup: Setup, job_json: str) -> Outcome:
    interrupt_on_stop_signals()
    job = Job.model_validate_json(job_json)
    try:
        return _attempt_here(setup, job, parent.wants_stop.is_set)
    except Exception as error:  # Only this process knows which of its frames are a plugin's.
        return _show_failure(error, job)
