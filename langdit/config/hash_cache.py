"""A cache of values that take a pass over a file to compute, such as the hashes of a corpus."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from langdit.files import cache_folder
from langdit.values import fingerprint

_SECOND_NS = 10**9
_FINE_TICK_NS = 50 * 10**6
_COARSE_TICK_NS = 2 * _SECOND_NS
_CACHE_ERRORS = (OSError, RuntimeError)  # The second is for a user who has no home folder.


def _stamp(status: os.stat_result) -> list[int]:
    """What changes whenever a file does. An edit can keep the size and mtime, but not the ctime."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _had_settled(status: os.stat_result, started_ns: int) -> bool:
    """Whether the file's last change was a clock tick before `started_ns`. A second one in its tick leaves no trace."""
    times = [status.st_ctime_ns]
    if status.st_mtime_ns <= time.time_ns():  # An unpacked archive may date its files in the future.
        times.append(status.st_mtime_ns)
    for changed in times:
        tick = _FINE_TICK_NS if changed % _SECOND_NS else _COARSE_TICK_NS
        if changed + tick >= started_ns:
            return False
    return True


class HashCache:
    """Values by file, each of which holds for as long as the file system says that its file is unchanged."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries
        """By path, the file's stamp and its values by name."""

    def value(self, path: Path, name: str, compute: Callable[[Path], str]) -> str:
        """Gives `compute(path)`, from the cache if possible. `name` says which of the file's values it is."""
        started_ns = time.time_ns()
        status = path.stat()
        stamp, values = self.entries.get(str(path), (None, {}))
        if stamp != _stamp(status):
            values = {}
        if name in values:
            return str(values[name])
        value = compute(path)
        if _had_settled(status, started_ns) and _stamp(path.stat()) == _stamp(status):
            self.entries[str(path)] = [_stamp(status), values | {name: value}]
        return value


def _cache_file(location: str) -> Path:
    return cache_folder() / "content-hashes" / f"{fingerprint({'location': location})}.cache"


def _read(location: str) -> dict[str, Any]:
    with suppress(*_CACHE_ERRORS, ValueError, KeyError, TypeError):
        stored = json.loads(_cache_file(location).read_bytes())
        # One wrong digit would give a run another identity.
        if stored["checksum"] == fingerprint(stored["entries"]):
            return dict(stored["entries"])
    return {}


def _write(location: str, entries: dict[str, Any]) -> None:
    with suppress(*_CACHE_ERRORS):
        path = _cache_file(location)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps({"checksum": fingerprint(entries), "entries": entries}))
            draft.replace(path)


@contextmanager
def open_hash_cache(location: str) -> Iterator[HashCache]:
    """Opens the cache of one corpus, tokenizer or scorer. One that is damaged or cannot be written only costs time."""
    stored = _read(location)
    cache = HashCache(dict(stored))
    try:
        yield cache
    finally:
        if cache.entries != stored:
            _write(location, cache.entries)
