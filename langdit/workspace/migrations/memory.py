"""A store whose changes stay in memory, in which a workspace that cannot be written is migrated."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from langdit.workspace.stores.base import ReadOnlyStore, Store


class MemoryOverlay(ReadOnlyStore):
    """Shows another store with some files written and deleted. The other store is never changed."""

    def __init__(self, below: Store) -> None:
        super().__init__(below.root)
        self._below = below
        self._changed: dict[str, bytes | None] = {}
        self._is_frozen = False

    def freeze(self) -> None:
        """Refuses all further changes, which would be lost."""
        self._is_frozen = True

    def _change(self, path: str, data: bytes | None) -> None:
        if self._is_frozen:
            self._refuse(path)
        self._changed[path] = data

    def write(self, path: str, data: bytes) -> None:
        self._change(path, data)

    def delete(self, path: str) -> None:
        self._change(path, None)

    def reading(self, path: str) -> AbstractContextManager[Path]:
        return self._below.reading(path)

    def leads_outside(self, path: str) -> bool:
        return self._below.leads_outside(path)

    def ends_as_json(self, path: str) -> bool:
        return path in self._changed or self._below.ends_as_json(path)

    def read(self, path: str) -> bytes:
        if path not in self._changed:
            return self._below.read(path)
        content = self._changed[path]
        if content is None:
            raise FileNotFoundError(self.url(path))
        return content

    def read_many(self, paths: Sequence[str]) -> list[bytes | None]:
        unchanged = [path for path in paths if path not in self._changed]
        contents = dict(zip(unchanged, self._below.read_many(unchanged), strict=True)) | self._changed
        return [contents[path] for path in paths]

    def entries(self, path: str, deep: bool) -> dict[str, dict[str, Any]]:
        entries = self._below.entries(path, deep)
        for file, content in self._changed.items():
            name = file.removeprefix(f"{path}/")
            if name == file:
                continue
            if content is None:
                entries.pop(name, None)
            elif deep or "/" not in name:
                entries[name] = {"type": "file", "size": len(content), "ETag": hash(content)}
        return dict(sorted(entries.items()))
