"""Gets a worker's stack traces and kills it, even if it is frozen or stuck inside a library."""

import faulthandler
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from langdit.orchestration.messages import WorkerProcess

_ANSWER_SECONDS = 1.0


@contextmanager
def dumping_stacks_on_signal() -> Iterator[WorkerProcess]:
    """Makes this process write its stack traces to a file on SIGUSR2, and says where."""
    with tempfile.NamedTemporaryFile("w", prefix="langdit-stacks-") as file:
        faulthandler.register(signal.SIGUSR2, file, all_threads=True)
        try:
            yield WorkerProcess(pid=os.getpid(), stacks_file=str(Path(file.name).resolve()))
        finally:
            faulthandler.unregister(signal.SIGUSR2)


def collect_stacks_and_kill(workers: Sequence[WorkerProcess]) -> list[str]:
    """Gives each worker's stack traces, and kills it with its children. It must run on the workers' node."""
    living = []
    for worker in workers:
        with suppress(psutil.Error):
            process = psutil.Process(worker.pid)
            # A worker whose file is closed has finished, and its id may be another process's by now.
            if worker.stacks_file in {file.path for file in process.open_files()}:
                living.append(process)
                process.send_signal(signal.SIGUSR2)
                process.resume()
    time.sleep(_ANSWER_SECONDS)
    stacks = []
    for worker in workers:
        text = ""
        with suppress(OSError):
            text = Path(worker.stacks_file).read_text(errors="replace")
            Path(worker.stacks_file).unlink()
        stacks.append(text)
    for process in living:
        with suppress(psutil.Error):
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.Error):
                    member.kill()
    return stacks
