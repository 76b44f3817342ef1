"""Which files a local corpus has, what format each is, and opening them."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import IO, TextIO

from langdit.config.corpus.text_file import decoded, head_of
from langdit.errors import InputError, first_line, is_disk_full, suggest

_PREFERRED_FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
}
FORMATS = _PREFERRED_FORMATS | {".arrow": "arrow", ".tar": "tar", ".tgz": "tar", ".zip": "zip"}
ARCHIVES = ("tar", "zip")
_COMPRESSIONS = {".bz2": "bz2", ".xz": "xz", ".lzma": "lzma", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_GZIP_MARK = b"\x1f\x8b"
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.|$)|~\$", re.IGNORECASE)
_WORD_SUFFIX = re.compile(r"\.[a-z][a-z0-9]*")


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
    split: str | None = None
    """Its split, in a saved dictionary of data sets."""

    @classmethod
    def at(cls, path: Path) -> "CorpusFile":
        """The file at a path on disk."""
        return cls(path, lambda: path.open("rb"))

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

    @contextmanager
    def open_text(self, encoding: str | None = None, fix: str = "") -> Iterator[TextIO]:
        """Opens it as text. The arguments are those of `decoded`."""
        with self.open() as raw, decoded(raw, self.path, encoding, fix) as text:
            yield text


def _saved_data_sets(files: Sequence[CorpusFile]) -> list[CorpusFile]:
    """The shards that `save_to_disk` lists in state.json, since caches and older shards may lie beside them."""
    by_path = {file.path: file for file in files}
    shards = []
    for folder in dict.fromkeys(path.parent for path in by_path if path.suffix == ".arrow"):
        state = by_path.get(folder / "state.json")
        if state:
            with state.open_text() as text:
                paths = [folder / entry["filename"] for entry in json.load(text)["_data_files"]]
            missing = [path for path in paths if path not in by_path]
            if missing:
                raise InputError(f"{missing[0]}: this shard of the saved data set is missing.")
            split = folder.name if folder.parent / "dataset_dict.json" in by_path else None
            shards += [replace(by_path[path], split=split) for path in paths]
    return shards


def _rank(path: Path) -> int:
    """A folder gives its files of the best rank alone, so a download beside its unpacked files is not read twice."""
    if PurePath(path.name.lower().removesuffix(".gz")).suffix in _PREFERRED_FORMATS:
        return 0
    if format_of(path):
        return 3 if format_of(path) in ARCHIVES else 1
    if plain_suffix(path) == ".bin":
        return 4
    return 5 if _WORD_SUFFIX.fullmatch(plain_suffix(path)) else 2


def chosen_in_folder(files: Sequence[CorpusFile]) -> list[CorpusFile]:
    """Chooses the files of a folder or archive that are read, in order of path."""
    ordered = sorted((file for file in files if not _ABOUT_THE_DATA.match(file.path.name)), key=lambda file: file.path)
    best = min((_rank(file.path) for file in ordered), default=0)
    return _saved_data_sets(ordered) or [file for file in ordered if _rank(file.path) == best]


def of_split(files: Sequence[CorpusFile], split: str) -> list[CorpusFile]:
    """The files of one split, and those that belong to no split."""
    splits = dict.fromkeys(file.split for file in files if file.split)
    if splits and split not in splits:
        raise InputError(f"data.split: the saved data set has no split '{split}'. {suggest(split, splits)}")
    return [file for file in files if file.split in (None, split)]


def matches(pattern: Path) -> list[Path]:
    """The files that a glob matches. Unlike in fsspec, folders that exist are taken literally."""
    root = next(parent for parent in pattern.parents if parent.is_dir())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted(root / name for name in found if (root / name).is_file())


def _folder_files(folder: Path) -> list[CorpusFile]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A link back to a folder above would repeat its files without end.
        above = {path.resolve() for path in (Path(parent), *Path(parent).parents)}
        folders[:] = [name for name in folders if name[0] != "." and Path(parent, name).resolve() not in above]
        found += [CorpusFile.at(Path(parent, name)) for name in names if name[0] != "."]
    return found


def corpus_files(source: str) -> list[CorpusFile]:
    """The files of a local corpus, in reading order. An archive is one of them."""
    path = Path(source)
    if path.is_dir():
        return chosen_in_folder(_folder_files(path))
    if path.is_file():
        return [CorpusFile.at(path)]
    return [CorpusFile.at(match) for match in matches(path)]


def left_out(files: Sequence[CorpusFile], chosen: Sequence[CorpusFile]) -> list[Path]:
    """The files that were not chosen, apart from those that only describe the data."""
    unread = {file.path for file in files} - {file.path for file in chosen}
    describing = ("state.json", "dataset_dict.json")
    return sorted(path for path in unread if path.name not in describing and not _ABOUT_THE_DATA.match(path.name))


def skipped_files(source: str) -> list[Path]:
    """The files of a corpus's folder that are not read."""
    files = _folder_files(Path(source))
    return left_out(files, chosen_in_folder(files))
