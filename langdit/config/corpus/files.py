"""The files of a local corpus: listing them, their formats, and opening them."""

import glob
import io
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, TextIO

from langdit.config.corpus.text_file import decoded, head_of
from langdit.errors import InputError, first_line, is_disk_full

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".tar", ".tgz"), "tar"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".zip": "zip",
}
ARCHIVES = ("tar", "zip")
_COMPRESSIONS = {".bz2": "bz2", ".xz": "xz", ".lzma": "lzma", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_GZIP_MARK = b"\x1f\x8b"


def plain_suffix(path: PurePath) -> str:
    """A file's suffix before that of any compression, such as `.csv` for `a.csv.gz`."""
    name = PurePath(path.name.lower())
    return PurePath(name.stem).suffix if name.suffix in (".gz", *_COMPRESSIONS) else name.suffix


def format_of(path: PurePath) -> str | None:
    """The format that a file's suffix stands for, or None."""
    return FORMATS.get(plain_suffix(path))


def is_lfs_pointer(head: bytes) -> bool:
    """Whether a file's first bytes are those of a Git LFS pointer."""
    return re.match(rb"version https://git-lfs\.\S+\s+oid ", head) is not None


@dataclass(frozen=True)
class CorpusFile:
    """One file of a corpus, on disk or in an archive."""

    path: Path
    """A member of an archive is named as if the archive were a folder."""
    open_stored: Callable[[], IO[bytes]]
    size: int
    split: str | None = None
    """Its split, in a saved dictionary of data sets."""

    @classmethod
    def at(cls, path: Path) -> "CorpusFile":
        """The file at a path on disk. If it is missing, opening it says so."""
        return cls(path, lambda: path.open("rb"), path.stat().st_size if path.exists() else 0)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens it decompressed. Whatever goes wrong in reading it becomes an InputError that names it."""
        from fsspec.compression import compr

        try:
            with self.open_stored() as stored:
                head = head_of(stored)
                if is_lfs_pointer(head):
                    raise InputError(f"{self.path}: this is a Git LFS pointer, not the data. Run `git lfs pull`.")
                # A gzipped file may have any name, and a browser may unpack one and leave its name.
                compression = "gzip" if head.startswith(_GZIP_MARK) else _COMPRESSIONS.get(self.path.suffix.lower())
                with compr[compression](stored, mode="rb") as raw:
                    yield raw
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Each compression, archive and table has errors of its own.
            if is_disk_full(error):
                raise
            cause = getattr(error, "strerror", None) or f"the file is damaged or cut short ({first_line(error)})"
            raise InputError(f"{self.path}: {cause}.") from None

    def head(self) -> bytes:
        """Its first bytes, decompressed."""
        with self.open() as raw:
            return head_of(raw)

    @contextmanager
    def open_text(self, encoding: str | None = None, fix: str = "") -> Iterator[TextIO]:
        """Opens it as text. The arguments are those of `decoded`."""
        with self.open() as raw, decoded(raw, self.path, encoding, fix) as text:
            yield text

    @contextmanager
    def open_archive(self) -> Iterator[list["CorpusFile"]]:
        """Opens it as a zip or tar file, and gives the members that are not hidden."""
        import fsspec

        kind = format_of(self.path) or "tar"
        with self.open() as raw, tempfile.NamedTemporaryFile() as copy:
            is_compressed = type(raw) is not io.BufferedReader
            if is_compressed:  # Members are read in order of path, and each step back would start the stream over.
                shutil.copyfileobj(raw, copy)
                copy.seek(0)
            content = copy if is_compressed else raw
            if kind == "tar":
                _require_closing_block(content)
            archive = fsspec.filesystem(kind, fo=content, skip_instance_cache=True)
            yield [
                CorpusFile(self.path / name.lstrip("/"), partial(archive.open, name), details["size"])
                for name, details in archive.find("", detail=True).items()
                if not any(part.startswith(".") for part in PurePosixPath(name).parts)
            ]


def _require_closing_block(content: IO[bytes]) -> None:
    """Python takes a tar file that is cut at a header for a whole one."""
    content.seek(max(content.seek(0, io.SEEK_END) - tarfile.BLOCKSIZE, 0))
    if content.read() != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it does not end as a tar file does")
    content.seek(0)


def matches(pattern: Path) -> list[Path]:
    """The files that a glob matches. Unlike in fsspec, folders that exist are taken literally."""
    root = next(parent for parent in pattern.parents if parent.is_dir())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(root / name for name in found if (root / name).is_file())


def files_under(folder: Path) -> list[CorpusFile]:
    """The files in a folder and below it that are not hidden. Unlike in fsspec, links to folders are followed."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A link back to a folder above would repeat its files without end.
        above = {path.resolve() for path in (Path(parent), *Path(parent).parents)}
        folders[:] = [name for name in folders if name[0] != "." and Path(parent, name).resolve() not in above]
        found += [CorpusFile.at(Path(parent, name)) for name in names if name[0] != "."]
    return found
