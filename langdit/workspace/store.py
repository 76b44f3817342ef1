"""Files that appear whole or not at all, each stamped with a format version."""

import json
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from langdit.errors import InputError

FORMAT = 3
"""The version of everything stored. Raise it with a migration, and keep reading the older ones."""
PARTIAL_SUFFIX = ".partial"
VOUCHERS = ("run.json", "manifest.json")
"""What vouches for a tree is deleted first, so that a kill leaves no half that passes for the whole."""


class DamagedFileError(InputError):
    """A stored file is not as it was written."""


def check_format(version: object, where: object) -> None:
    if not isinstance(version, int):
        raise DamagedFileError(f"{where} is damaged: it has no format version. Restore it or delete it.")
    if version > FORMAT:
        raise InputError(
            f"{where} has format {version}, from a newer langdit; this one reads up to {FORMAT}. Upgrade langdit."
        )


def encode_json(document: Mapping[str, Any], indent: int | None = None) -> bytes:
    return json.dumps({"format": FORMAT, **document}, indent=indent).encode()


def decode_json(data: bytes, where: object) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise DamagedFileError(f"{where} is damaged: it is not the JSON that was written. Restore it or delete it.")
    check_format(document.pop("format", None), where)
    return document


def cache_folder() -> Path:
    """This machine's copies of what a workspace holds elsewhere. It can be deleted at any time between sweeps."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "langdit"
    return Path(os.environ.get("LANGDIT_CACHE") or default)


class Store(ABC):
    """A tree of files, addressed by paths relative to its root."""

    root: str

    def url(self, path: str) -> str:
        return f"{self.root}/{path}"

    @abstractmethod
    def read(self, path: str) -> bytes:
        """Raises FileNotFoundError for a file that is not there."""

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
    def children(self, path: str) -> list[str]:
        """The sorted names of a folder's files and folders."""

    @abstractmethod
    def files(self, path: str) -> list[str]:
        """Every file below a folder, sorted and relative to it."""

    @abstractmethod
    def sizes(self, path: str) -> dict[str, int]:
        """The bytes of every file below a folder, by its name relative to it."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Removes a file or a tree, if it is there."""

    @abstractmethod
    def move(self, source: str, target: str) -> None: ...

    def read_json(self, path: str) -> dict[str, Any]:
        return decode_json(self.read(path), self.url(path))

    def find_json(self, path: str) -> dict[str, Any] | None:
        try:
            return self.read_json(path)
        except FileNotFoundError:
            return None

    def write_json(self, path: str, document: Mapping[str, Any], indent: int | None = None) -> None:
        self.write(path, encode_json(document, indent))

    def upload(self, path: str, source: Path) -> None:
        with self.writing(path) as target:
            shutil.copyfile(source, target)

    def download(self, path: str, target: Path) -> None:
        with self.reading(path) as source:
            shutil.copyfile(source, target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LocalStore(Store):
    def __init__(self, root: Path) -> None:
        self.folder = root
        self.root = str(root)

    def read(self, path: str) -> bytes:
        try:
            return (self.folder / path).read_bytes()
        except NotADirectoryError as error:
            raise FileNotFoundError(*error.args) from None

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
            partial.unlink(missing_ok=True)

    @contextmanager
    def writing(self, path: str) -> Iterator[Path]:
        with self._partial(path) as partial:
            yield partial
            _sync(partial)  # Else a power cut could keep the name and lose the contents.
            partial.replace(self.folder / path)

    @contextmanager
    def reading(self, path: str) -> Iterator[Path]:
        (self.folder / path).stat()
        yield self.folder / path

    def children(self, path: str) -> list[str]:
        return sorted(child.name for child in (self.folder / path).glob("[!.]*"))

    def files(self, path: str) -> list[str]:
        top = self.folder / path
        # os.walk passes over a folder that a running sweep prunes meanwhile.
        found = (Path(folder, name) for folder, _, names in os.walk(top) for name in names if name[0] != ".")
        return sorted(file.relative_to(top).as_posix() for file in found)

    def sizes(self, path: str) -> dict[str, int]:
        found = {}
        for name in self.files(path):
            with suppress(FileNotFoundError):  # A running sweep has pruned it meanwhile.
                found[name] = (self.folder / path / name).lstat().st_size
        return found

    def delete(self, path: str) -> None:
        target = self.folder / path
        if target.is_dir() and not target.is_symlink():
            for name in VOUCHERS:
                (target / name).unlink(missing_ok=True)
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)

    def move(self, source: str, target: str) -> None:
        (self.folder / target).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / source).rename(self.folder / target)
