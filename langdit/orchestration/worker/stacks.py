"""Asking a worker where it stands, and ending it. It works on one that is frozen, or stuck inside a library."""

import faulthandler
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from langdit.orchestration.messages import Process

_ANSWER_SECONDS = 1.0


@contextmanager
def answering_with_stacks() -> Iterator[Process]:
    with tempfile.NamedTemporaryFile("w", prefix="langdit-stacks-") as file:
        faulthandler.register(signal.SIGUSR2, file, all_threads=True)
        own = psutil.Process()
        try:
            yield Process(pid=own.pid, stacks=str(Path(file.name).resolve()))
        finally:
            faulthandler.unregister(signal.SIGUSR2)


def stacks_then_kill(workers: Sequence[Process]) -> list[str]:
    """Runs on their node. A worker whose file has gone has finished, and its id may be another process's by now."""
    living = []
    for worker in workers:
        with suppress(psutil.Error):
            if worker.stacks in {file.path for file in psutil.Process(worker.pid).open_files()}:
                living.append(process := psutil.Process(worker.pid))
                process.send_signal(signal.SIGUSR2)
                process.resume()
    time.sleep(_ANSWER_SECONDS)
    stacks = []
    for worker in workers:
        text = ""
        with suppress(OSError):
            text = Path(worker.stacks).read_text(errors="replace")
            Path(worker.stacks).unlink()
        stacks.append(text)
    for process in living:
        with suppress(psutil.Error):
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.Error):
                    member.kill()
    return stacks
