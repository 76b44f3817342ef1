"""Each check gets a process of its own: a CUDA error spoils its process for good, and an exchange can hang."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from langdit.errors import InputError, first_line

_LIMIT_SECONDS = 600.0
SEND_IT = "Do not trust results from this machine yet. Send us the output of `langdit doctor --json`."


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def _report(sender: Connection, function: Callable[..., str], arguments: tuple[object, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.dup2(2, 1)  # What a library prints must stay out of the JSON.
    try:
        sender.send((True, function(*arguments)))
    except InputError as error:
        sender.send((False, str(error)))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        sender.send((False, f"{type(error).__name__} in {place}: {first_line(error).rstrip('.')}. {SEND_IT}"))


def checked_apart(
    name: str, function: Callable[..., str], *arguments: object, seconds: float = _LIMIT_SECONDS
) -> Check:
    """`function` gives what it found, or raises InputError with what to do."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            return Check(name, False, f"It did not end in {seconds:g} s. If nothing else is running here: {SEND_IT}")
        return Check(name, *receiver.recv())
    except EOFError:
        process.join()
        return Check(name, False, f"Its process died with code {process.exitcode}. Unless memory ran out: {SEND_IT}")
    finally:
        process.kill()
        process.join()
        receiver.close()
