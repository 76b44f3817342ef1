"""Runs each check in a process of its own: a CUDA error spoils its process for good, and an exchange can hang."""

import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from langdit.errors import InputError, first_line
from langdit.processes import Parent, Subprocess, SubprocessDiedError

SEND_REPORT = "Do not trust results from this machine yet. Send us the output of `langdit doctor --json`."
CheckFunction = Callable[[], str]
"""Gives what it found, or raises InputError with what to do."""
_TIMEOUT_SECONDS = 600.0


class Check(NamedTuple):
    """The result of one check."""

    name: str
    ok: bool
    detail: str


def check_in_subprocess(functions: Mapping[str, CheckFunction], timeout: float = _TIMEOUT_SECONDS) -> Iterator[Check]:
    """Runs the named checks side by side, one for each core, and gives their results in order."""
    names = list(functions)
    cores = os.cpu_count() or 1
    for start in range(0, len(names), cores):
        with ExitStack() as running:
            children = {
                name: running.enter_context(Subprocess(_check, name, functions[name]))
                for name in names[start : start + cores]
            }
            checks = [_wait_for(name, child, timeout) for name, child in children.items()]
        yield from checks


def _wait_for(name: str, child: Subprocess[Check], timeout: float) -> Check:
    if not child.has_answered(timeout):
        return Check(name, False, f"It did not end in {timeout:g} s. If nothing else is running here: {SEND_REPORT}")
    try:
        return child.result()
    except SubprocessDiedError as death:
        return Check(name, False, f"Its process died with code {death.exit_code}. Unless memory ran out: {SEND_REPORT}")


def _check(parent: Parent, name: str, function: CheckFunction) -> Check:
    try:
        return Check(name, True, function())
    except InputError as error:
        return Check(name, False, str(error))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        return Check(name, False, f"{type(error).__name__} in {place}: {first_line(error).rstrip('.')}. {SEND_REPORT}")
