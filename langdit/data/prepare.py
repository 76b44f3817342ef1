"""Tokenises a corpus into packed files, in flat memory, and so that a killed preparation can go on."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from langdit.config.settings import DataSettings
from langdit.data.checks import check_summary, check_tokenizer
from langdit.data.cutting import Document
from langdit.data.overview import summarise
from langdit.data.readers import DocumentReader
from langdit.data.sources import documents, local_files
from langdit.data.tokenizer import Tokenizer
from langdit.data.tokens import SPLITS
from langdit.errors import InputError
from langdit.files import file_digest
from langdit.workspace.run_folders.folder import MANIFEST
from langdit.workspace.stores.base import LocalStore

_CHUNK_CHARACTERS = 2**21
CHUNK_DOCUMENTS = 2**14
_MOST_WARNINGS = 5
_SHOWN_FILES = 3
_PROGRESS = "progress.json"
_ENDS = "document_ends"
"""Where each document of the training file ends, kept until the last ones have been held out."""
_END_TYPE = np.dtype("<u8")
OnProgress = Callable[[int, int], None]
"""Is called with the numbers of documents and tokens so far."""


def token_type(tokenizer: Tokenizer) -> np.dtype[Any]:
    """The type of the ids in token files."""
    return np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")


def _chunks(texts: Iterable[Document]) -> Iterator[list[Document]]:
    chunk: list[Document] = []
    size = 0
    for text in texts:
        chunk.append(text)
        size += len(text)
        if size >= _CHUNK_CHARACTERS or len(chunk) == CHUNK_DOCUMENTS:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def _encode(chunk: list[Document], tokenizer: Tokenizer) -> list[NDArray[Any]]:
    encoded = iter(tokenizer.encode([each for each in chunk if isinstance(each, str)]))
    return [next(encoded) if isinstance(each, str) else each for each in chunk]


def _encoded(chunks: Iterable[list[Document]], tokenizer: Tokenizer) -> Iterator[list[NDArray[Any]]]:
    """Yields tokenised chunks in order. The tokenizer spreads each over all cores while the next is read."""
    pending: deque[Future[list[NDArray[Any]]]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for chunk in chunks:
            pending.append(pool.submit(_encode, chunk, tokenizer))
            if len(pending) > 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _Packer:
    """Appends to the token files. After each chunk it commits their lengths, and a restart cuts them back to those."""

    def __init__(self, folder: Path, data: DataSettings, tokenizer: Tokenizer, commit: str | None) -> None:
        self._folder = folder
        self._data = data
        self._tokenizer = tokenizer
        self._store = LocalStore(folder)
        self.dtype = token_type(tokenizer)
        self.progress = self._store.read_json_if_valid(_PROGRESS) or {}
        lost = any(self._size(name) < size for name, size in self.progress.get("bytes", {}).items())
        # Half a corpus cannot be continued from another commit, or in ids of another width.
        begun_as = {"commit": commit, "dtype": self.dtype.str}
        if lost or self.progress.get("begun_as") != begun_as:
            sizes = dict.fromkeys((*SPLITS, _ENDS), 0)
            self.progress = {"documents": 0, "read_all": False, "bytes": sizes, "begun_as": begun_as}
        self._cut_back()

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.bin"

    def _size(self, name: str) -> int:
        return self._file(name).stat().st_size if self._file(name).exists() else 0

    def _cut_back(self) -> None:
        for name, size in self.progress["bytes"].items():
            with self._file(name).open("ab") as file:
                file.truncate(size)

    def _append(self, name: str, content: bytes) -> None:
        with self._file(name).open("ab") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        self.progress["bytes"][name] += len(content)

    def tokens(self, split: str) -> int:
        return int(self.progress["bytes"][split]) // self.dtype.itemsize

    def add(self, encoded: list[NDArray[Any]]) -> None:
        end = np.array([self._tokenizer.eos], self.dtype)
        pieces: dict[str, list[NDArray[Any]]] = {split: [end[:0]] for split in SPLITS}
        for number, ids in enumerate(encoded, self.progress["documents"] + 1):
            held_out = self._data.held_out_last is None and number % self._data.held_out_every == 0
            pieces["held_out" if held_out else "train"] += [ids, end]
        if self._data.held_out_last is not None:
            ends = self.tokens("train") + np.cumsum([len(ids) + 1 for ids in encoded])
            self._append(_ENDS, ends.astype(_END_TYPE).tobytes())
        for split in SPLITS:
            self._append(split, np.concatenate(pieces[split]).astype(self.dtype).tobytes())
        self.progress["documents"] += len(encoded)
        self._store.write_json(_PROGRESS, self.progress)

    def finish(self, noticed: dict[str, Any]) -> None:
        """Holds out the last documents, if asked. `noticed` is what the summary needs from the reading."""
        if self._data.held_out_last is not None:
            kept = self.progress["documents"] - self._data.held_out_last
            boundary = 0
            if kept > 0:
                (end,) = np.fromfile(self._file(_ENDS), _END_TYPE, 1, offset=(kept - 1) * _END_TYPE.itemsize)
                boundary = int(end) * self.dtype.itemsize
            with self._file("train").open("rb") as source:
                source.seek(boundary)
                for block in iter(lambda: source.read(2**24), b""):
                    self._append("held_out", block)
            self.progress["bytes"] |= {"train": boundary, _ENDS: 0}
        self.progress |= {"read_all": True, "noticed": noticed}
        self._store.write_json(_PROGRESS, self.progress)
        self._cut_back()


def _pack(packer: _Packer, data: DataSettings, tokenizer: Tokenizer, on_progress: OnProgress) -> None:
    warnings: list[str] = []
    reader = DocumentReader(data, tokenizer, warnings.append)
    corpus = documents(reader)
    first = next(_chunks(corpus), [])
    check_tokenizer(tokenizer, first, data.tokenizer)
    remaining = islice(chain(first, corpus), packer.progress["documents"], None)
    for encoded in _encoded(_chunks(remaining), tokenizer):
        packer.add(encoded)
        on_progress(packer.progress["documents"], sum(map(packer.tokens, SPLITS)))
    files = local_files(data)
    packer.finish(
        {
            "files": len(files),
            "first_files": [file.path.name for file in files[:_SHOWN_FILES]],
            "from_token_files": reader.has_met_token_file,
            "warnings": warnings[:_MOST_WARNINGS],
        }
    )


def prepare_tokens(
    folder: Path, data: DataSettings, tokenizer: Tokenizer, on_progress: OnProgress, commit: str | None = None
) -> dict[str, Any]:
    """Fills a local folder with token files, the tokenizer and last their manifest, which it gives.

    `commit` is the one at which a hub data set is read.
    """
    folder.mkdir(parents=True, exist_ok=True)
    store = LocalStore(folder)
    tokenizer_files = tokenizer.files()
    if any((folder / name).exists() and store.read(name) != content for name, content in tokenizer_files.items()):
        shutil.rmtree(folder)  # Half a corpus under another tokenizer cannot be continued.
    for name, content in tokenizer_files.items():
        store.write(name, content)
    packer = _Packer(folder, data, tokenizer, commit)
    if not packer.progress["read_all"]:
        _pack(packer, data.model_copy(update={"revision": commit or data.revision}), tokenizer, on_progress)
    summary = summarise(folder, packer.dtype.str, tokenizer) | packer.progress.get("noticed", {})
    try:
        check_summary(summary, data)
    except InputError:
        shutil.rmtree(folder)
        raise
    return commit_tokens(folder, tokenizer, packer.progress["documents"], summary, commit)


def commit_tokens(
    folder: Path, tokenizer: Tokenizer, documents: int, summary: dict[str, Any], commit: str | None = None
) -> dict[str, Any]:
    """Writes the manifest of a folder's finished token files and tokenizer, and gives it."""
    store = LocalStore(folder)
    dtype = token_type(tokenizer)
    file_names = [f"{split}.bin" for split in SPLITS] + list(tokenizer.files())
    manifest = {
        "documents": documents,
        "tokens": {split: (folder / f"{split}.bin").stat().st_size // dtype.itemsize for split in SPLITS},
        "dtype": dtype.str,
        "tokenizer_size": tokenizer.size,
        "commit": commit,
        "read": summary,
        "files": {name: file_digest(folder / name) for name in file_names},
    }
    store.write_json(MANIFEST, manifest, indent=1)
    for leftover in (_PROGRESS, f"{_ENDS}.bin"):
        store.delete(leftover)
    return manifest
