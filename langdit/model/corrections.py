"""Notes that a plugin uses something which earlier releases ignored, so that their results are not taken for its own.

Planning tries a plugin's loss once. What is noted then becomes part of the run's identity.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Correction = Literal["noise_level", "loss_weight"]
_noted: ContextVar[set[Correction] | None] = ContextVar("noted", default=None)


def note(correction: Correction) -> None:
    """Notes that the loss relies on a correction. Outside `corrections_used` it does nothing."""
    noted = _noted.get()
    if noted is not None:
        noted.add(correction)


@contextmanager
def corrections_used() -> Iterator[set[Correction]]:
    """Collects what is noted inside the context."""
    noted: set[Correction] = set()
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
