"""Handles signals to the sweep's own process. The first stops the runs at a checkpoint; a third Ctrl-C ends them."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PRESSES_TO_INSIST = 3


def interrupt_on_stop_signals() -> None:
    """Makes SIGTERM and SIGHUP raise KeyboardInterrupt, as Ctrl-C does."""
    for number in _STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, signal.default_int_handler)


class LeaseLost(KeyboardInterrupt):
    """The workspace's lease has run out. Another sweep may start soon, so the runs get only the least time to stop."""


class StopRequests:
    """Counts the signals that ask this process to stop. A handler does no more, since it may interrupt anything."""

    def __init__(self) -> None:
        self._count = 0
        self._has_answered = False

    @property
    def any(self) -> bool:
        """Whether a stop was requested."""
        return self._count > 0

    @property
    def insists(self) -> bool:
        """Whether the user has pressed Ctrl-C often enough to end the runs without a checkpoint."""
        return self._count >= _PRESSES_TO_INSIST

    def answer_second_press(self, note: Callable[[str], None]) -> None:
        """After a second Ctrl-C, says once what a third would do."""
        if self._count > 1 and not self._has_answered and not self.insists:
            self._has_answered = True
            note("The runs are still writing their checkpoints. One more Ctrl-C ends them without.")

    @contextmanager
    def counting(self, should_interrupt: Callable[[], bool]) -> Iterator[None]:
        """Takes over the signals that would end this process. Each raises KeyboardInterrupt if `should_interrupt()`."""

        def handle(number: int, _: object) -> None:
            # A batch system or a closing terminal may repeat its signal, so only Ctrl-C counts again.
            if number == signal.SIGINT or not self.any:
                self._count += 1
            if should_interrupt():
                raise KeyboardInterrupt

        replaced = {}
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                if signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL):
                    replaced[number] = signal.signal(number, handle)
        try:
            yield
        finally:
            for number, handler in replaced.items():
                signal.signal(number, handler)
