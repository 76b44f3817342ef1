"""A worker has no terminal: what a plugin prints goes to its run's log, and a breakpoint is an error."""

import io
import math
import pdb
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import NoReturn
from unittest.mock import patch

from langdit.errors import InputError
from langdit.workspace.run_folders.folder import RunFolder

_FLUSH_SECONDS = 5.0
_MOST_CHARACTERS = 1_000_000
"""A print in a forward pass would otherwise fill the disk."""


class _LogStream(io.TextIOBase):
    """A text stream into a run's log. Each write rewrites the log, so lines are gathered for a few seconds."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._waiting: list[str] = []
        self._room = _MOST_CHARACTERS
        self._logged_at = -math.inf

    def write(self, text: str) -> int:
        with self._lock:
            if self._room > 0:
                self._waiting.append(text[: self._room])
                self._room -= len(text)
                if self._room <= 0:
                    self._waiting.append("\n(Later prints are left out. To see them all, use --debug.)")
            if text.endswith("\n") and time.monotonic() - self._logged_at > _FLUSH_SECONDS:
                self.write_to_log()
        return len(text)

    def write_to_log(self) -> None:
        with self._lock:
            text = "".join(self._waiting).rstrip()
            self._waiting = []
            self._logged_at = time.monotonic()
            if text:
                with suppress(OSError):  # The run matters more than its prints.
                    self._folder.log(f"Printed:\n{text}")


def _refuse_breakpoint(*_: object, **__: object) -> NoReturn:
    raise InputError("it reached a breakpoint, which needs a terminal. Run the same command with --debug.")


@contextmanager
def without_terminal(folder: RunFolder | None) -> Iterator[None]:
    """Makes a breakpoint an error, and sends prints to the folder's log, if there is a folder."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(sys, "breakpointhook", _refuse_breakpoint))
        stack.enter_context(patch.object(pdb, "set_trace", _refuse_breakpoint))
        if folder is not None:
            printed = _LogStream(folder)
            stack.callback(printed.write_to_log)
            stack.enter_context(redirect_stdout(printed))
            stack.enter_context(redirect_stderr(printed))
        yield
