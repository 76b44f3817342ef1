"""`--debug`: the real queue and the real worker take the runs one after another, in this process and without Ray."""

import bdb
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import sleep

from langdit.orchestration.failures import outcome_of
from langdit.orchestration.messages import Event, Outcome, Plan, Setup
from langdit.orchestration.run_queue import RunQueue
from langdit.spec.settings import ResourceSettings
from langdit.workspace.workspace import Workspace


@contextmanager
def _stopping_at_a_checkpoint() -> Iterator[Callable[[], bool]]:
    """The first signal asks the run to stop, and a second one interrupts it where it is."""
    asked = threading.Event()

    def handle(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield asked.is_set
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if asked.is_set():
        raise KeyboardInterrupt


class InProcessScheduler:
    log_url = ""

    def __init__(
        self, workspace: Workspace, address: None, demands: Iterable[ResourceSettings], bfloat16: bool
    ) -> None:
        self._setup = Setup(
            workspace=workspace.location, address=None, token="", scratch="", demands=tuple(demands), bfloat16=bfloat16
        )
        self._events: list[Event] = []

    def send(self, plan: Plan) -> None:
        self._queue = RunQueue(Workspace(self._setup.workspace), plan, self._events.append)

    def attempt(self, plan: Plan) -> Outcome:
        import torch

        from langdit.orchestration.worker import attempt

        threads = torch.get_num_threads()
        try:
            with _stopping_at_a_checkpoint() as should_stop:
                return attempt(self._setup, plan, 0, 1, should_stop)
        except bdb.BdbQuit:
            raise KeyboardInterrupt from None
        finally:
            torch.set_num_threads(threads)

    def failed(self, error: Exception, plan: Plan) -> Outcome:
        traceback.print_exception(error)
        return outcome_of(error, plan).model_copy(update={"retry": False})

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
