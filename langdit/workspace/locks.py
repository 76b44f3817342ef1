"""Operating-system locks in a workspace's folder. They free themselves when their owner dies."""

import fcntl
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock

STARTING = "starting"
"""The shared lock that a command holds until its study says which runs and token files it needs."""


class Locks:
    """The locks of one workspace. An exclusive lock has one holder, and a shared lock any number."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def exclusive(self, name: str) -> BaseFileLock:
        """The lock of this name, which is yet to be acquired."""
        self._folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._folder / f"{name}.lock", thread_local=False)

    def is_held(self, name: str) -> bool:
        """Whether anyone holds an exclusive lock. It only reads, so it works in a colleague's workspace too."""
        try:
            with (self._folder / f"{name}.lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (FileNotFoundError, PermissionError):
            return False
        return False

    @contextmanager
    def shared(self, name: str) -> Iterator[None]:
        """Holds a shared lock, which tells other commands that this one is at work."""
        lock = self.exclusive(f"{name}-{uuid.uuid4().hex}")
        with self.gate():
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)

    def is_shared(self, name: str = "*") -> bool:
        """Whether anyone holds the shared lock of this name, or by default any shared lock."""
        return any(self.is_held(path.stem) for path in self._folder.glob(f"{name}-{'?' * 32}.lock"))

    def gate(self) -> BaseFileLock:
        """The lock that keeps anyone else from taking a shared lock."""
        return self.exclusive("door")
