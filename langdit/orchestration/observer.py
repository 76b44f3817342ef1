"""What a session tells whoever shows its progress."""

from collections.abc import Sequence
from typing import Protocol

from langdit.orchestration.messages import Outcome
from langdit.sweep.run import Run


class Observer(Protocol):
    def note(self, message: str) -> None: ...
    def warn(self, message: str) -> None: ...
    def preparing(self, source: str, documents: int, tokens: int) -> None: ...
    def planned(self, runs: Sequence[Run], steps: dict[str, int], reused: int) -> None: ...
    def advanced(self, run: Run, step: int, phase: str) -> None: ...
    def ended(self, run: Run, outcome: Outcome | None) -> None:
        """None for an attempt after which the run waits again."""
