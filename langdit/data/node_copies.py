"""Copies of an S3 workspace's folders on this machine's disk. A copy that was cut short goes on where it ended."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from langdit.errors import InputError
from langdit.files import cache_folder, file_digest
from langdit.text import file_size
from langdit.values import fingerprint
from langdit.workspace.run_folders.folder import MANIFEST
from langdit.workspace.stores.base import PARTIAL_SUFFIX, LocalStore, Store
from langdit.workspace.stores.documents import DamagedFileError

OnCopied = Callable[[int, int], None]
"""Is told the bytes that are here so far, and those of the whole folder. It may raise, to stop."""
_POLL_SECONDS = 1.0


def node_disk() -> Path:
    """Where a cluster's node keeps its copies. Its home, and so its usual cache, may be shared by all nodes."""
    if os.environ.get("LANGDIT_CACHE"):
        return cache_folder()
    folder = Path(os.environ.get("TMPDIR") or "/var/tmp", f"langdit-copies-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise InputError(f"{folder} belongs to another user. Set TMPDIR or LANGDIT_CACHE on that node.")
    return folder


def readable(
    store: Store, path: str, cache: Callable[[], Path] = cache_folder, on_copied: OnCopied = lambda *_: None
) -> Path:
    """Gives a stored folder as a local one: itself if it is mounted here, and else a verified copy under `cache()`.

    The first process that asks makes the copy, and the others wait for it.
    """
    if isinstance(store, LocalStore):
        return store.folder / path
    manifest = store.read_json(f"{path}/{MANIFEST}")
    copy = LocalStore(cache() / "assets" / fingerprint(manifest["files"]))
    if copy.read_json_if_valid(MANIFEST) is None:
        copy.folder.mkdir(parents=True, exist_ok=True)
        stored = store.sizes(path)
        size = sum(stored.get(name, 0) for name in manifest["files"])

        def report() -> None:
            on_copied(min(sum(copy.sizes("").values()), size), size)

        with _locked(copy.folder, report):
            if copy.read_json_if_valid(MANIFEST) is None:
                _require_room(copy, size, store.url(path))
                _copy_files(store, path, manifest["files"], copy.folder, report)
                copy.write_json(MANIFEST, manifest)
    return copy.folder


@contextmanager
def _locked(folder: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    lock = FileLock(folder.with_suffix(".lock"))
    while not lock.is_locked:
        while_waiting()
        with suppress(Timeout):
            lock.acquire(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()


def _require_room(copy: LocalStore, size: int, source: str) -> None:
    room = shutil.disk_usage(copy.folder).free + sum(copy.sizes("").values())
    if room < size:
        raise InputError(
            f"the copy of {source} takes {file_size(size)}, and {copy.folder} has room for {file_size(room)}. "
            "Set LANGDIT_CACHE on that machine to a folder on a larger disk."
        )


def _copy_files(store: Store, path: str, digests: Mapping[str, str], folder: Path, report: Callable[[], None]) -> None:
    """A file gets its name once it has passed its checksum."""
    for name, digest in digests.items():
        partial = folder / f"{name}{PARTIAL_SUFFIX}"
        while not (folder / name).exists():
            with partial.open("ab") as file:
                is_resumed = file.tell() > 0
                for piece in store.pieces(f"{path}/{name}", file.tell()):
                    file.write(piece)
                    report()
                file.flush()
                os.fsync(file.fileno())
            if file_digest(partial) == digest:
                partial.rename(folder / name)
                break
            partial.unlink()
            if not is_resumed:  # Otherwise a crash may have spoilt the earlier part.
                raise DamagedFileError(f"{store.url(path)}/{name} fails its checksum. Delete that folder.")
