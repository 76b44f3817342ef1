"""What a corpus, tokenizer or scorer is, apart from where it lies."""

import glob
import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from langdit.errors import InputError, first_line
from langdit.spec.settings import BYTE_VOCABULARY

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
LOCATED_SETTINGS = ("data.source", "data.tokenizer", "eval.scorer")
_BUILT_IN = {"data.source": "sotu", "data.tokenizer": "bytes"}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.|~\$", re.IGNORECASE)
_MODEL_SUFFIXES = (".json", ".txt", ".model", ".safetensors")
# Known sizes let the shipped scales be planned without a network.
_TOKENIZER_SIZES = {"bytes": BYTE_VOCABULARY} | dict.fromkeys(
    ["gpt2", "openai-community/gpt2", "openai-community/gpt2-large", "distilbert/distilgpt2"], 50257
)


def is_local(location: str) -> bool:
    """After `Contents.locate`, local things are absolute paths and nothing else is."""
    return Path(location).is_absolute()


def user_path(written: str | Path, base: Path = Path()) -> Path:
    """An absolute path that keeps its links, since a link's own name says what format its file has."""
    return Path(os.path.abspath(base / os.path.expanduser(written)))  # noqa: PTH100, PTH111


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _matches(pattern: Path) -> list[Path]:
    """A glob's files. Folders that exist are taken literally, whatever their names hold."""
    root = next(parent for parent in pattern.parents if parent.is_dir())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / name for name in found if (root / name).is_file()]


def corpus_files(source: str) -> list[Path]:
    """The files of a local corpus, in reading order."""
    path = Path(source)
    if path.is_file():
        return [path]
    if not path.is_dir():
        return sorted(_matches(path))
    return [file for file in _folder_files(path) if format_of(file) and not _ABOUT_THE_DATA.match(file.name)]


def _folder_files(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A link back to a folder above would repeat its files without end.
        above = {path.resolve() for path in (Path(parent), *Path(parent).parents)}
        folders[:] = [name for name in folders if name[0] != "." and Path(parent, name).resolve() not in above]
        found += [Path(parent, name) for name in names if name[0] != "."]
    return sorted(found)


def skipped_files(source: str) -> list[Path]:
    """The files of a corpus's folder that are not read."""
    return sorted(set(_folder_files(Path(source))) - set(corpus_files(source))) if is_local(source) else []


def model_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*") if file.is_file() and file.suffix in _MODEL_SUFFIXES)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Contents:
    """Pins local things by their contents, and remembers earlier pins for those that are gone."""

    def __init__(self, remembered: Mapping[str, str] | None = None, folder: Path = Path()) -> None:
        """`folder` is where the command was given."""
        self._folder = folder
        self._remembered = remembered or {}
        self._sizes: dict[str, int] = dict(_TOKENIZER_SIZES)
        self.found: dict[str, str] = {}

    def locate(self, key: str, value: str, folder: Path) -> str:
        """A built-in name, a hub id, or an absolute path: from the file that names it, else the current folder."""
        if value.lower() == _BUILT_IN.get(key):
            return value.lower()
        candidates = [user_path(value, folder)]
        with suppress(FileNotFoundError):  # A sweep may outlive the folder that it was started from.
            candidates.append(user_path(value, self._folder))
        for path in candidates:
            if path.exists() or f"{key}:{path}" in self._remembered or (key == "data.source" and _matches(path)):
                return str(path)
        looks_like_a_file = key == "data.source" and ("/" not in value or format_of(Path(value)))
        return value if is_hub_id(value) and not looks_like_a_file else str(candidates[0])

    def pin(self, key: str, location: str) -> str:
        if location == "sotu" and key == "data.source":
            return f"sotu=={metadata.version('sotu')}"
        if not is_local(location):
            return location
        entry = f"{key}:{location}"
        if entry not in self.found:
            self.found[entry] = self._digest(key, location) or self._recall(entry, key, location)
        return self.found[entry]

    def _recall(self, entry: str, key: str, location: str) -> str:
        if entry in self._remembered:
            return self._remembered[entry]
        wanted = ", ".join(FORMATS if key == "data.source" else _MODEL_SUFFIXES)
        problem = f"holds no {wanted} file" if Path(location).exists() else "matches no file or folder"
        raise InputError(f"{key}: '{location}' {problem}. Give a path that exists, or a hub id such as owner/name.")

    @staticmethod
    def _digest(key: str, location: str) -> str | None:
        try:
            if key == "data.source":
                lines = [f"{format_of(file) or 'text'} {file_digest(file)}" for file in corpus_files(location)]
            else:
                lines = [f"{file.name} {file_digest(file)}" for file in model_files(Path(location))]
        except OSError as error:
            raise InputError(f"{key}: cannot read {error.filename}: {error.strerror}.") from None
        return "sha256:" + hashlib.sha256("\n".join(lines).encode()).hexdigest() if lines else None

    def tokenizer_size(self, location: str) -> int:
        if location not in self._sizes:
            entry = f"size:{location}"
            gone = entry in self._remembered and not Path(location).is_dir()
            self._sizes[location] = int(self._remembered[entry]) if gone else _read_tokenizer_size(location)
            self.found[entry] = str(self._sizes[location])
        return self._sizes[location]


def _read_tokenizer_size(location: str) -> int:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        file = Path(location, "tokenizer.json") if is_local(location) else hf_hub_download(location, "tokenizer.json")
        return int(Tokenizer.from_file(str(file)).get_vocab_size())
    except Exception as error:  # Both libraries raise many kinds, down to a bare Exception.
        raise InputError(
            f"data.tokenizer: cannot get tokenizer.json of '{location}' ({first_line(error)}). "
            "Give bytes, a hub id or a folder; for one without that file, also set model.vocab_rows."
        ) from None
