"""Files that appear whole or not at all. fsspec reads and lists them; it has no atomic write, so that is ours."""

import errno
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from langdit.workspace.stores.documents import DamagedFileError, decode_json, encode_json, warn_of_damage

T = TypeVar("T")
PARTIAL_SUFFIX = ".partial"
_PIECE_BYTES = 16 * 2**20
_PIECES_AT_ONCE = 8
COMMIT_MARKERS = ("state.json", "run.json", "manifest.json")
"""The files that mark a folder as whole. They are deleted first, so that no half-deleted folder passes for whole."""


def commit_markers_first(names: Sequence[str]) -> list[str]:
    """A folder's files, in the order in which it is safe to delete them."""
    markers = [name for name in COMMIT_MARKERS if name in names]
    return list(dict.fromkeys([*markers, *names]))


class Store(ABC):
    """A tree of files, addressed by paths relative to its root."""

    def __init__(self, root: str, file_system: AbstractFileSystem, base: str) -> None:
        """`root` is the tree's location as users write it, and `base` as the file system does."""
        self.root = root
        self._file_system = file_system
        self._base = base.rstrip("/")
        self._parsed: dict[str, tuple[object, Any]] = {}

    def url(self, path: str) -> str:
        """The location of a file, as users write it."""
        return f"{self.root}/{path}"

    @contextmanager
    def _at(self, path: str) -> Iterator[str]:
        yield f"{self._base}/{path}".rstrip("/")

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Writes a file, in place of any that is there."""

    @abstractmethod
    def create(self, path: str, data: bytes) -> None:
        """Writes a file unless it exists. Of two writers at once, one wins."""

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
    def move(self, source: str, target: str) -> None:
        """Moves a file or a tree."""

    def delete_files(self, paths: Iterable[str], within: str) -> None:
        """Removes these files in order, and any folders that this empties, up to and including `within`."""
        for path in paths:
            self.delete(path)

    def leads_outside(self, path: str) -> bool:
        """Whether a link below the path's top folder takes it somewhere else."""
        return False

    def read(self, path: str) -> bytes:
        """A file's contents. Raises FileNotFoundError for one that is not there."""
        try:
            with self._at(path) as full:
                return bytes(self._file_system.cat_file(full))
        except (NotADirectoryError, IsADirectoryError) as error:
            raise FileNotFoundError(*error.args) from None

    def read_many(self, paths: Sequence[str]) -> list[bytes | None]:
        """The contents of several files, fetched together. None stands for one that is not there."""
        if not paths:
            return []
        with self._at(""):
            contents = self._file_system.cat_ranges([f"{self._base}/{path}" for path in paths], None, None)
            for content in contents:
                if not isinstance(content, bytes | FileNotFoundError):
                    raise content
        return [content if isinstance(content, bytes) else None for content in contents]

    def pieces(self, path: str, start: int) -> Iterator[bytes]:
        """A large file's contents from the offset `start` on. Several pieces are fetched at once."""
        with self._at(path) as full:
            size = self._file_system.size(full)
        for first in range(start, size, _PIECES_AT_ONCE * _PIECE_BYTES):
            starts = list(range(first, size, _PIECE_BYTES)[:_PIECES_AT_ONCE])
            ends = [min(each + _PIECE_BYTES, size) for each in starts]
            with self._at(path) as full:
                fetched = self._file_system.cat_ranges([full] * len(starts), starts, ends)
                for piece in fetched:
                    if isinstance(piece, Exception):
                        raise piece
            yield from fetched

    def upload(self, path: str, source: Path) -> None:
        """Copies a local file into the store."""
        with self.writing(path) as target:
            shutil.copyfile(source, target)

    def download(self, path: str, target: Path) -> None:
        """Copies a file of the store to a local one."""
        with self._at(path) as full:
            self._file_system.get_file(full, str(target))

    def entries(self, path: str, deep: bool) -> dict[str, dict[str, Any]]:
        """fsspec's details of what a folder holds, sorted by name. Hidden files, such as unfinished writes, are not."""
        listed = []
        with suppress(FileNotFoundError, NotADirectoryError), self._at(path) as full:
            if deep:
                listed = self._file_system.find(full, detail=True).values()
            else:
                listed = self._file_system.ls(full, detail=True)
        named = {each["name"].removeprefix(f"{full}/"): each for each in listed if each["name"] != full}
        return {name: named[name] for name in sorted(named) if name.rpartition("/")[2][:1] not in ("", ".")}

    def children(self, path: str) -> list[str]:
        """The names of a folder's files and folders."""
        return list(self.entries(path, deep=False))

    def files(self, path: str) -> list[str]:
        """Every file below a folder, relative to it."""
        return list(self.entries(path, deep=True))

    def sizes(self, path: str) -> dict[str, int]:
        """The bytes of every file below a folder."""
        return {name: entry["size"] for name, entry in self.entries(path, deep=True).items()}

    def truncated_json_files(self, path: str) -> set[str]:
        """The files below a folder that were cut short. It is a cheap check of files too large to parse each time."""
        return {name for name, size in self.sizes(path).items() if not size or not self.ends_as_json(f"{path}/{name}")}

    def ends_as_json(self, path: str) -> bool:
        """Whether a file has the ending of a document. S3 never shows half a write, so by default that is assumed."""
        return True

    def read_json(self, path: str) -> dict[str, Any]:
        """A stored document, which must be there and valid."""
        return decode_json(self.read(path), self.url(path))

    def find_json(self, path: str) -> dict[str, Any] | None:
        """A stored document, or None if it is not there."""
        try:
            return self.read_json(path)
        except FileNotFoundError:
            return None

    def read_json_if_valid(self, path: str, consequence: str = "") -> dict[str, Any] | None:
        """A stored document, or None if it is missing or damaged. Damage is warned of if it has a `consequence`."""
        try:
            return self.find_json(path)
        except DamagedFileError:
            if consequence:
                warn_of_damage(self.url(path), consequence)
            return None

    def write_json(self, path: str, document: Mapping[str, Any], indent: int | None = None) -> None:
        """Writes a document, in place of any that is there."""
        self.write(path, encode_json(document, indent))

    def create_json(self, path: str, document: Mapping[str, Any], indent: int | None = None) -> dict[str, Any]:
        """Writes a document unless a valid one is there, and gives whichever is stored then."""
        self.create(path, encode_json(document, indent))
        stored = self.read_json_if_valid(path)
        if stored is None:
            stored = dict(document)
            self.write_json(path, stored, indent)
        return stored

    def records(self, path: str, pattern: str, parse: Callable[[Any], T], consequence: str) -> dict[str, T | None]:
        """The parsed documents of a folder whose names match `pattern`. Each is read again only when it changes.

        A damaged one is None, with a warning that gives the `consequence`.
        """
        stamps = {
            f"{path}/{name}": [entry.get(key) for key in ("size", "ETag", "mtime", "ino")]
            for name, entry in self.entries(path, deep=False).items()
            if entry["type"] == "file" and re.fullmatch(pattern, name)
        }
        changed = [file for file in stamps if file not in self._parsed or self._parsed[file][0] != stamps[file]]
        for file, content in zip(changed, self.read_many(changed), strict=True):
            if content is None:  # It was removed meanwhile.
                del stamps[file]
                continue
            try:
                record = parse(decode_json(content, self.url(file)))
            except (DamagedFileError, ValueError, KeyError):
                warn_of_damage(self.url(file), consequence)
                record = None
            self._parsed[file] = stamps[file], record
        return {file.removeprefix(f"{path}/"): self._parsed[file][1] for file in stamps}


class ReadOnlyStore(Store):
    """A store that is no file system, and refuses every change."""

    def __init__(self, root: str) -> None:
        super().__init__(root, None, "")

    def _refuse(self, path: str) -> NoReturn:
        raise OSError(errno.EROFS, "The workspace is open for reading only", self.url(path))

    def write(self, path: str, data: bytes) -> None:
        self._refuse(path)

    def create(self, path: str, data: bytes) -> None:
        self._refuse(path)

    def writing(self, path: str) -> AbstractContextManager[Path]:
        self._refuse(path)

    def delete(self, path: str) -> None:
        self._refuse(path)

    def move(self, source: str, target: str) -> None:
        self._refuse(source)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LocalStore(Store):
    """A store in a folder."""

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

    def ends_as_json(self, path: str) -> bool:
        with suppress(FileNotFoundError), self._at(path) as full:
            return bool(self._file_system.cat_file(full, start=-4).rstrip().endswith(b"}"))
        return True

    def delete(self, path: str) -> None:
        target = self.folder / path
        if target.is_dir() and not target.is_symlink():
            for name in COMMIT_MARKERS:
                (target / name).unlink(missing_ok=True)
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)

    def delete_files(self, paths: Iterable[str], within: str) -> None:
        super().delete_files(paths, within)
        for folder, _, _ in os.walk(self.folder / within, topdown=False):
            with suppress(OSError):  # It still holds something.
                for unfinished in Path(folder).glob(f".{'[0-9a-f]' * 12}{PARTIAL_SUFFIX}"):
                    unfinished.unlink()
                Path(folder).rmdir()

    def leads_outside(self, path: str) -> bool:
        top, _, below = path.partition("/")
        return (self.folder / path).resolve() != (self.folder / top).resolve() / below

    def move(self, source: str, target: str) -> None:
        (self.folder / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(self.folder / source, self.folder / target)
