"""The ZIP file of a pack. It holds files of a workspace under their own paths, and a manifest of their checksums.

Small documents share one member, since they compress several times better together. Nothing is ever extracted by a
name that the archive gives: `PackStore` serves what has passed its checks.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NoReturn

from pydantic import ValidationError

from langdit.errors import InputError, first_line
from langdit.text import file_size
from langdit.values import Settings
from langdit.workspace.stores.base import ReadOnlyStore
from langdit.workspace.stores.documents import DamagedFileError, decode_json, encode_json

MANIFEST = "pack.json"
DOCUMENTS = "results.jsonl"
_NOT_COMPRESSED = re.compile(r"plugins/files/.*|trials/[^/]+/checkpoints/.*")
"""Weights hardly compress. No reading command opens these, so they are checked only when they are unpacked."""
_LARGE = 2**20
_MOST_EXPANSION = 300
"""Large members get the fastest compression, under which not even zeros shrink this much."""
_ALLOWANCE = 2**26
_CHUNK = 2**20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError, RuntimeError)


class Member(Settings):
    """What the manifest says of one member."""

    size: int
    sha256: str


class Manifest(Settings):
    """The contents of pack.json."""

    members: dict[str, Member]


def is_pack(path: str | Path) -> bool:
    """Whether a command's argument is meant as a pack, even a damaged one."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111  `Path`'s own raises for an unknown user.
    return path.is_file() and (path.suffix.lower() == ".zip" or zipfile.is_zipfile(path))


def leaves_its_folder(name: str) -> bool:
    """Whether a relative path could name a file outside the folder that it starts from, on any system."""
    return bool({"..", "/"} & set(PurePosixPath(name.replace("\\", "/")).parts) or re.match(r"[A-Za-z]:", name))


class ArchiveWriter:
    """Writes the members in the order in which they are added. The same members give the same bytes."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._members: dict[str, Member] = {}
        self._documents: list[bytes] = []

    @staticmethod
    def _info(name: str) -> zipfile.ZipInfo:
        info = zipfile.ZipInfo(name)  # Its date is in 1980.
        info.external_attr = 0o644 << 16
        return info

    def add_document(self, path: str, document: Mapping[str, Any]) -> None:
        """Adds a small document of the workspace."""
        self._documents.append(json.dumps({"path": path, **document}, separators=(",", ":")).encode() + b"\n")

    def add(self, name: str, content: bytes) -> None:
        """Adds a member that fits in memory."""
        method = zipfile.ZIP_STORED if _NOT_COMPRESSED.fullmatch(name) else zipfile.ZIP_DEFLATED
        self._archive.writestr(self._info(name), content, method, 9 if len(content) < _LARGE else 1)
        self._members[name] = Member(size=len(content), sha256=hashlib.sha256(content).hexdigest())

    def add_file(self, name: str, file: Path) -> str:
        """Adds a member of any size, and gives its checksum."""
        info = self._info(name)
        info.file_size = file.stat().st_size
        digest = hashlib.sha256()
        with file.open("rb") as source, self._archive.open(info, "w") as target:
            while chunk := source.read(_CHUNK):
                digest.update(chunk)
                target.write(chunk)
        self._members[name] = Member(size=info.file_size, sha256=digest.hexdigest())
        return digest.hexdigest()

    def finish(self) -> None:
        """Adds the small documents and the manifest."""
        self.add(DOCUMENTS, b"".join(self._documents))
        self.add(MANIFEST, encode_json(Manifest(members=self._members).model_dump(), indent=1))


class PackStore(ReadOnlyStore):
    """A pack as a store that can only be read. Opening it refuses one that is damaged, unsafe or too new."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        with path.open("rb") as file:
            self._packed_bytes = file.seek(0, 2)
        with self._blaming_damage():
            self._archive = zipfile.ZipFile(path)
            listing = [info for info in self._archive.infolist() if not info.is_dir()]
            self._check_listing(listing)
            self._members = self._read_manifest()
            self._check_against_manifest(listing)
        self.verify(name for name in self._members if not _NOT_COMPRESSED.fullmatch(name))
        self._documents = self._read_documents()
        self._check_names(self._documents)
        self._sizes = {name: member.size for name, member in self._members.items() if name != DOCUMENTS}
        self._sizes |= {name: len(content) for name, content in self._documents.items()}
        self._names = sorted(self._sizes)

    @property
    def unpacked_bytes(self) -> int:
        """The size of all of its files."""
        return sum(self._sizes.values())

    def refuse(self, cause: str) -> NoReturn:
        """Raises the error for a pack that cannot be used."""
        raise DamagedFileError(f"the pack {self.root} is damaged: {cause}. Ask for it again.") from None

    @contextmanager
    def _blaming_damage(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except _ZIP_ERRORS as error:
            self.refuse(f"it is cut short, corrupt or no ZIP file ({first_line(error)})")

    def _check_names(self, names: Iterable[str]) -> None:
        for name in filter(leaves_its_folder, names):
            raise InputError(f"the pack {self.root} is unsafe: its path {name!r} would leave the workspace.")

    def _check_listing(self, listing: Sequence[zipfile.ZipInfo]) -> None:
        self._check_names(self._archive.namelist())
        total = sum(info.file_size for info in listing)
        if total > _ALLOWANCE + _MOST_EXPANSION * self._packed_bytes:
            raise InputError(
                f"the pack {self.root} is unsafe: its size is {file_size(self._packed_bytes)}, and it would unpack to "
                f"{file_size(total)}. No study expands that far."
            )
        if len({info.filename for info in listing}) < len(listing):
            self.refuse("two of its files have one name")
        if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in listing):
            self.refuse("it was compressed again, by another method than Deflate")

    def _read_manifest(self) -> dict[str, Member]:
        if MANIFEST not in self._archive.namelist():
            raise InputError(f"{self.root} is no pack: it has no {MANIFEST}. Give a file that `langdit pack` wrote.")
        with self._archive.open(MANIFEST) as file:
            content = file.read(self._archive.getinfo(MANIFEST).file_size)
        try:
            members = Manifest.model_validate(decode_json(content, f"the pack {self.root}")).members
        except ValidationError:
            self.refuse(f"its {MANIFEST} is not as it was written")
        self._check_names(members)
        return members

    def _check_against_manifest(self, listing: Sequence[zipfile.ZipInfo]) -> None:
        sizes = {info.filename: info.file_size for info in listing if info.filename != MANIFEST}
        for name in sorted(sizes.keys() - self._members.keys()):
            self.refuse(f"it holds {name!r}, which its manifest does not list")
        for name in sorted({DOCUMENTS, *self._members} - sizes.keys()):
            self.refuse(f"{name} is missing")
        for name, member in self._members.items():
            if sizes[name] != member.size:
                self.refuse(f"{name} unpacks to {sizes[name]:,} bytes, and its stated size is {member.size:,}")

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Refuses the pack unless these members, or else all, match their checksums."""
        for name in self._members if names is None else names:
            digest = hashlib.sha256()
            with self._blaming_damage(), self._archive.open(name) as file:
                while chunk := file.read(_CHUNK):
                    digest.update(chunk)
            if digest.hexdigest() != self._members[name].sha256:
                self.refuse(f"{name} fails its checksum")

    def _read_documents(self) -> dict[str, bytes]:
        documents = {}
        with self._open(DOCUMENTS) as lines:
            for line in lines:
                try:
                    document = dict(json.loads(line))
                    path = str(document.pop("path"))
                except (ValueError, TypeError, KeyError):
                    self.refuse(f"{DOCUMENTS} is not as it was written")
                documents[path] = encode_json(document)
        return documents

    def _open(self, path: str) -> IO[bytes]:
        if path not in self._members:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.url(path))
        return self._archive.open(path)

    def read(self, path: str) -> bytes:
        if path in self._documents:
            return self._documents[path]
        with self._open(path) as file:
            return file.read(self._members[path].size)

    def read_many(self, paths: Sequence[str]) -> list[bytes | None]:
        return [self.read(path) if path in self._sizes else None for path in paths]

    def download(self, path: str, target: Path) -> None:
        if path in self._documents:
            target.write_bytes(self._documents[path])
            return
        with self._open(path) as source, target.open("wb") as file:
            shutil.copyfileobj(source, file, _CHUNK)

    @contextmanager
    def reading(self, path: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="langdit-") as folder:
            self.download(path, Path(folder, "file"))
            yield Path(folder, "file")

    def entries(self, path: str, deep: bool) -> dict[str, dict[str, Any]]:
        entries: dict[str, dict[str, Any]] = {}
        # "0" is the character after "/".
        for name in self._names[bisect_left(self._names, f"{path}/") : bisect_left(self._names, f"{path}0")]:
            below = name.removeprefix(f"{path}/")
            if deep or "/" not in below:
                entries[below] = {"type": "file", "size": self._sizes[name]}
            else:
                entries[below.partition("/")[0]] = {"type": "directory", "size": 0}
        return entries
