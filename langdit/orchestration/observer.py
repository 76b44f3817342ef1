"""The interface through which a running sweep shows its progress."""

from collections.abc import Sequence
from typing import Protocol

from langdit.orchestration.messages import Outcome
from langdit.sweep.run import Run


class Observer(Protocol):
    """Shows the progress of a sweep, as the terminal's progress bars do."""

    def note(self, message: str) -> None:
        """Shows a message."""

    def warn(self, message: str) -> None:
        """Shows a warning."""

    def preparing(self, source: str, documents: int, tokens: int) -> None:
        """Shows how much of a corpus has been tokenised."""

    def planned(self, runs: Sequence[Run], steps: dict[str, int], reused: int) -> None:
        """Shows the runs to do, the step that each starts from by run id, and how many were done already."""

    def advanced(self, run: Run, step: int, phase: str) -> None:
        """Shows a run's current step, and what it is doing."""

    def ended(self, run: Run, outcome: Outcome | None) -> None:
        """Shows that an attempt has ended. The outcome is None if the run goes back into the queue."""
