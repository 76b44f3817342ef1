"""Signals to the sweep's own process. The first stops the runs in good order, and only insisting cuts that short."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ONE_MORE = "The runs are still writing their checkpoints. One more Ctrl-C ends them without."
_PRESSES_TO_INSIST = 3


def interrupt_on_stop_signals() -> None:
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)


class LeaseLost(KeyboardInterrupt):
    """Another sweep may start soon, so the runs cannot have all the time that they ask for."""


class StopRequests:
    """Its handler only counts, since it may run in the middle of anything."""

    def __init__(self) -> None:
        self._count = 0
        self._has_answered = False

    @property
    def any(self) -> bool:
        return self._count > 0

    @property
    def insists(self) -> bool:
        return self._count >= _PRESSES_TO_INSIST

    def answer(self, note: Callable[[str], None]) -> None:
        if self._count > 1 and not self._has_answered and not self.insists:
            self._has_answered = True
            note(ONE_MORE)

    def add(self, number: int = signal.SIGTERM) -> None:
        """A batch system or a closing terminal may repeat its signal, so only Ctrl-C counts again."""
        self._count += number == signal.SIGINT or not self._count

    @contextmanager
    def counted(self, interrupts: Callable[[], bool]) -> Iterator[None]:
        """Takes over the signals that would end this process. `interrupts` is asked after each."""

        def handle(number: int, _: object) -> None:
            self.add(number)
            if interrupts():
                raise KeyboardInterrupt

        in_charge = threading.current_thread() is threading.main_thread()
        before = {number: signal.getsignal(number) for number in STOP_SIGNALS if in_charge}
        taken = {number: was for number, was in before.items() if was in (signal.default_int_handler, signal.SIG_DFL)}
        for number in taken:
            signal.signal(number, handle)
        try:
            yield
        finally:
            for number, was in taken.items():
                signal.signal(number, was)
