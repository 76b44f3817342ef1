"""How a command's own process treats its output streams and Python's warnings."""

import errno
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from langdit.console import say
from langdit.credentials import StreamWithoutCredentials
from langdit.workspace.stores.documents import DamageWarning


class _IgnoringClosedReader(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            return len(data)


def _ignoring_closed_reader(stream: TextIO, wrapper: type[io.TextIOWrapper]) -> TextIO:
    # An ASCII terminal still gets its table.
    raw = io.BufferedWriter(_IgnoringClosedReader(stream.fileno(), "w", closefd=False))
    return wrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)


def guard_streams() -> None:
    """Keeps credentials off standard error, and a closed pipe or terminal from ending a sweep or changing its code."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout = _ignoring_closed_reader(sys.__stdout__, io.TextIOWrapper)
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        sys.stderr = _ignoring_closed_reader(sys.__stderr__, StreamWithoutCredentials)


@contextmanager
def damage_as_messages() -> Iterator[None]:
    """Shows each warning about a damaged file once, like any other warning of a command."""
    shown = set()
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: Any, **more: Any) -> None:
        if category is not DamageWarning:
            usual(message, category, *details, **more)
        elif str(message) not in shown:
            shown.add(str(message))
            say(f"Warning: {message}", "yellow")

    with warnings.catch_warnings(action="always", category=DamageWarning):
        warnings.showwarning = show
        yield
