"""Files that appear whole or not at all. fsspec reads and lists them; it has no atomic write, so that is ours."""

import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from langdit.workspace.stores.documents import DamagedFileError, decode_json, encode_json, warn_of_damage

T = TypeVar("T")
PARTIAL_SUFFIX = ".partial"
COMMIT_MARKERS = ("state.json", "run.json", "manifest.json")
"""What vouches for a tree is deleted first, in this order, so that a kill leaves no half that passes for the whole."""


class Store(ABC):
    """A tree of files, addressed by paths relative to its root."""

    def __init__(self, root: str, files: AbstractFileSystem, base: str) -> None:
        """`base` is the root as `files` names it."""
        self.root, self._files, self._base = root, files, base.rstrip("/")
        self._parsed: dict[str, tuple[object, Any]] = {}

    def url(self, path: str) -> str:
        return f"{self.root}/{path}"

    @contextmanager
    def _at(self, path: str) -> Iterator[str]:
        yield f"{self._base}/{path}".rstrip("/")

    @abstractmethod
    def write(self, path: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, path: str, data: bytes) -> None:
        """Writes the file unless it exists. Of two writers at once, one wins."""

    @abstractmethod
    def writing(self, path: str) -> AbstractContextManager[Path]:
        """A local path to fill, which becomes the file when the block ends without an error."""

    @abstractmethod
    def reading(self, path: str) -> AbstractContextManager[Path]:
        """A local path that holds the file during the block."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Removes a file or a tree, if it is there."""

    @abstractmethod
    def move(self, source: str, target: str) -> None: ...

    def read(self, path: str) -> bytes:
        """Raises FileNotFoundError for a file that is not there."""
        try:
            with self._at(path) as full:
                return bytes(self._files.cat_file(full))
        except (NotADirectoryError, IsADirectoryError) as error:
            raise FileNotFoundError(*error.args) from None

    def upload(self, path: str, source: Path) -> None:
        with self.writing(path) as target:
            shutil.copyfile(source, target)

    def download(self, path: str, target: Path) -> None:
        with self._at(path) as full:
            self._files.get_file(full, str(target))

    def _listed(self, path: str, deep: bool) -> dict[str, dict[str, Any]]:
        """Sorted by name, without hidden files, which unfinished writes are."""
        entries = []
        with suppress(FileNotFoundError, NotADirectoryError), self._at(path) as full:
            entries = self._files.find(full, detail=True).values() if deep else self._files.ls(full, detail=True)
        named = {each["name"].removeprefix(f"{full}/"): each for each in entries if each["name"] != full}
        return {name: named[name] for name in sorted(named) if name.rpartition("/")[2][:1] not in ("", ".")}

    def children(self, path: str) -> list[str]:
        """The names of a folder's files and folders."""
        return list(self._listed(path, deep=False))

    def files(self, path: str) -> list[str]:
        """Every file below a folder, relative to it."""
        return list(self._listed(path, deep=True))

    def sizes(self, path: str) -> dict[str, int]:
        return {name: entry["size"] for name, entry in self._listed(path, deep=True).items()}

    def cut_json_files(self, path: str) -> set[str]:
        """A cheap look at files that are too large to parse each time."""
        return {name for name, size in self.sizes(path).items() if not size or not self._ends_as_json(f"{path}/{name}")}

    def _ends_as_json(self, path: str) -> bool:
        """S3 never shows half a write, and looking would cost a request."""
        return True

    def read_json(self, path: str) -> dict[str, Any]:
        return decode_json(self.read(path), self.url(path))

    def find_json(self, path: str) -> dict[str, Any] | None:
        try:
            return self.read_json(path)
        except FileNotFoundError:
            return None

    def read_json_if_valid(self, path: str, consequence: str = "") -> dict[str, Any] | None:
        """None for a damaged file too, with a warning if that has a consequence."""
        try:
            return self.find_json(path)
        except DamagedFileError:
            warn_of_damage(self.url(path), consequence)
            return None

    def write_json(self, path: str, document: Mapping[str, Any], indent: int | None = None) -> None:
        self.write(path, encode_json(document, indent))

    def create_json(self, path: str, document: Mapping[str, Any], indent: int | None = None) -> dict[str, Any]:
        """Gives what the first writer wrote. A damaged file is replaced."""
        self.create(path, encode_json(document, indent))
        if (stored := self.read_json_if_valid(path)) is None:
            self.write_json(path, stored := dict(document), indent)
        return stored

    def records(self, path: str, pattern: str, parse: Callable[[Any], T], consequence: str) -> dict[str, T]:
        """A folder's sound records by name. Stray files do not match `pattern`. Each is read once, until it changes."""
        stamps = {
            f"{path}/{name}": [entry.get(key) for key in ("size", "ETag", "mtime", "ino")]
            for name, entry in self._listed(path, deep=False).items()
            if entry["type"] == "file" and re.fullmatch(pattern, name)
        }
        changed = [file for file, stamp in stamps.items() if self._parsed.get(file, (None,))[0] != stamp]
        with self._at(path):
            contents = (
                self._files.cat_ranges([f"{self._base}/{file}" for file in changed], None, None) if changed else []
            )
            if errors := [each for each in contents if not isinstance(each, bytes | FileNotFoundError)]:
                raise errors[0]
        for file, content in zip(changed, contents, strict=True):
            self._parsed[file] = stamps[file], None
            try:
                if isinstance(content, bytes):  # Else it was removed meanwhile.
                    self._parsed[file] = stamps[file], parse(decode_json(content, self.url(file)))
            except (DamagedFileError, ValueError, KeyError):
                warn_of_damage(self.url(file), consequence)
            except BaseException:
                del self._parsed[file]
                raise
        found = {file.removeprefix(f"{path}/"): self._parsed[file][1] for file in stamps}
        return {name: record for name, record in found.items() if record is not None}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LocalStore(Store):
    def __init__(self, root: Path) -> None:
        super().__init__(str(root), LocalFileSystem(), str(root.absolute()))
        self.folder = root

    def write(self, path: str, data: bytes) -> None:
        with self.writing(path) as file:
            file.write_bytes(data)

    def create(self, path: str, data: bytes) -> None:
        with self._partial(path) as partial:
            partial.write_bytes(data)
            _sync(partial)
            try:
                os.link(partial, self.folder / path)
            except OSError:
                # Either another writer won, or this file system has no hard links.
                if not (self.folder / path).exists():
                    partial.replace(self.folder / path)

    @contextmanager
    def _partial(self, path: str) -> Iterator[Path]:
        target = self.folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")
        try:
            yield partial
        finally:
            with suppress(OSError):  # On a read-only disk this would hide the first error.
                partial.unlink()

    @contextmanager
    def writing(self, path: str) -> Iterator[Path]:
        with self._partial(path) as partial:
            partial.touch()
            usual_mode = partial.stat().st_mode
            yield partial
            if partial.stat().st_mode != usual_mode:  # safetensors makes its file private, whatever the umask.
                partial.chmod(usual_mode)
            _sync(partial)  # Else a power cut could keep the name and lose the contents.
            partial.replace(self.folder / path)

    @contextmanager
    def reading(self, path: str) -> Iterator[Path]:
        (self.folder / path).stat()
        yield self.folder / path

    def _ends_as_json(self, path: str) -> bool:
        with suppress(FileNotFoundError), self._at(path) as full:
            return bool(self._files.cat_file(full, start=-4).rstrip().endswith(b"}"))
        return True

    def delete(self, path: str) -> None:
        target = self.folder / path
        if target.is_dir() and not target.is_symlink():
            for name in COMMIT_MARKERS:
                (target / name).unlink(missing_ok=True)
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)

    def move(self, source: str, target: str) -> None:
        (self.folder / target).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / source).rename(self.folder / target)
