"""The documents of one local file, by its format."""

import io
import json
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any, TextIO

import numpy as np

from langdit.config.corpus.csv_file import CsvColumn, text_column
from langdit.config.corpus.files import (
    ARCHIVES,
    CorpusFile,
    chosen_in_folder,
    format_of,
    left_out,
    of_split,
    plain_suffix,
)
from langdit.config.corpus.text_file import head_of, usual_encoding, whole_lines
from langdit.config.settings import DataSettings
from langdit.data.cutting import Document, Ids, by_end_token, by_layout, by_separator, line_fragments
from langdit.data.tokenizer import Tokenizer
from langdit.errors import InputError, first_line

TOKEN_TYPES = {"uint16": "<u2", "uint32": "<u4"}
_TOKEN_BLOCK_BYTES = 2**22
_TAR_MARK = slice(257, 262), b"ustar"
_FOR_TOKENS = "If it holds token ids, set data.format to uint16 or uint32"
_OTHER_FIXES = f", or name its encoding in data.encoding, such as utf-16-le or cp1252. {_FOR_TOKENS}"


def as_text(value: Any, column: str, where: object, setting: str = "data.text_column") -> str:
    if value is not None and not isinstance(value, str):
        raise InputError(f"{where}: '{column}' holds a {type(value).__name__}, not text. Check {setting}.")
    try:
        (value or "").encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: '{column}' holds half a surrogate pair, which is not Unicode. Mend it.") from None
    return value or ""


def json_objects(file: TextIO, name: object, fix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The place and the object of each line of a JSON Lines file."""
    for number, line in enumerate(whole_lines(file, name), 1):
        if not line.strip():
            continue
        where = f"{name}:{number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: this is not valid JSON ({getattr(error, 'msg', 'too deep')}). {fix}") from None
        if not isinstance(record, dict):
            raise InputError(f"{where}: this line is not a JSON object. {fix}")
        yield where, record


def separated(texts: Iterator[str], separator: str | None) -> Iterator[str]:
    return (part for text in texts for part in by_separator([text], separator)) if separator else texts


def _format_without_a_suffix(file: CorpusFile) -> str:
    """Text, unless its start shows that this would be a misreading."""
    with file.open() as raw:
        head = head_of(raw)
    encoding = usual_encoding(head)
    start = head.decode(encoding, errors="replace")
    if head[_TAR_MARK[0]] == _TAR_MARK[1]:  # OpenWebText's inner archives are called just .xz.
        return "tar"
    if re.match(r'\s*\{\s*"[^"]*"\s*:', start):
        raise InputError(
            f"{file.path}: this looks like JSON Lines. Set data.format to jsonl, or to text if it is text."
        )
    if encoding.endswith("-le") and ("\n" not in start or plain_suffix(file.path) == ".bin"):
        raise InputError(f"{file.path}: this does not look like text. {_FOR_TOKENS}. If it is text, to text.")
    return "text"


def _refuse_cut_tar(content: IO[bytes], name: object) -> None:
    """A whole one ends in a block of zeros. Python takes a cut between or inside headers for its end."""
    content.seek(max(content.seek(0, io.SEEK_END) - tarfile.BLOCKSIZE, 0))
    if content.read() != bytes(tarfile.BLOCKSIZE):
        raise InputError(f"{name}: the file is damaged (it is cut short, or no tar file). Copy or download it again.")
    content.seek(0)


@dataclass(frozen=True)
class Reader:
    data: DataSettings
    tokenizer: Tokenizer
    warn: Callable[[str], None]

    def documents(self, file: CorpusFile) -> Iterator[Document]:
        named = format_of(file.path)
        kind = named if named in ARCHIVES else self.data.format or named or _format_without_a_suffix(file)
        if kind in ARCHIVES:
            return self._archive(file, kind)
        if kind in TOKEN_TYPES:
            if named:
                raise InputError(f"{file.path}: this is no token file. Give data.source the token files themselves.")
            return by_end_token(self._token_blocks(file, kind), self.tokenizer.eos)
        if kind == "text":
            return self._plain_text(file)
        records = {"jsonl": self._json_lines, "csv": self._csv}.get(kind, partial(self._table, kind=kind))
        return separated(records(file), self.data.separator)

    def _text(self, file: CorpusFile) -> AbstractContextManager[TextIO]:
        return file.open_text(self.data.encoding, _OTHER_FIXES)

    def _plain_text(self, file: CorpusFile) -> Iterator[str]:
        with self._text(file) as text:
            parts, separator = line_fragments(text), self.data.separator
            yield from by_separator(parts, separator) if separator else by_layout(parts, self.data.document)

    def _json_lines(self, file: CorpusFile) -> Iterator[str]:
        column = self.data.text_column
        with self._text(file) as text:
            for where, record in json_objects(
                text, file.path, f'Write one object a line, such as {{"{column}": "…"}}.'
            ):
                yield as_text(record[text_column(column, record, where)], column, where)

    def _csv(self, file: CorpusFile) -> Iterator[str]:
        with self._text(file) as text:
            yield from CsvColumn(text, file.path, self.data.text_column, self.warn)

    def _table(self, file: CorpusFile, kind: str) -> Iterator[str]:
        import pyarrow
        from pyarrow import ipc, parquet

        with file.open() as raw:
            try:
                if kind == "parquet":
                    # Buffered, so that one huge row group is not read whole.
                    table = parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
                    column = text_column(self.data.text_column, table.schema_arrow.names, file.path)
                    batches = table.iter_batches(batch_size=256, columns=[column], use_threads=False)
                else:
                    batches = ipc.open_stream(raw)
                    column = text_column(self.data.text_column, batches.schema.names, file.path)
                for batch in batches:
                    yield from (as_text(value, column, file.path) for value in batch.column(column).to_pylist())
            except (pyarrow.ArrowException, OSError, UnicodeError) as error:
                raise InputError(f"{file.path}: cannot read it as {kind.title()}: {first_line(error)}") from None

    def _token_blocks(self, file: CorpusFile, kind: str) -> Iterator[Ids]:
        dtype, size = np.dtype(TOKEN_TYPES[kind]), self.tokenizer.size
        with file.open() as raw:
            while block := raw.read(_TOKEN_BLOCK_BYTES):
                if len(block) % dtype.itemsize:
                    raise InputError(f"{file.path}: it ends inside an id. It is cut short, or data.format is wrong.")
                ids = np.frombuffer(block, dtype)
                if ids.max() >= size:
                    raise InputError(
                        f"{file.path}: it holds the id {ids.max():,}, past the vocabulary of '{self.data.tokenizer}', "
                        f"which has {size:,}. Check data.tokenizer and data.format, and that the file has no header."
                    )
                yield ids

    def _archive(self, archive: CorpusFile, kind: str) -> Iterator[Document]:
        import fsspec

        with archive.open() as raw, tempfile.NamedTemporaryFile() as copy:
            is_compressed = type(raw) is not io.BufferedReader
            if is_compressed:  # Members are read in order of path, and each step back would start the stream over.
                shutil.copyfileobj(raw, copy)
                copy.seek(0)
            content = copy if is_compressed else raw
            if kind == "tar":
                _refuse_cut_tar(content, archive.path)
            members = fsspec.filesystem(kind, fo=content, skip_instance_cache=True)
            files = [
                CorpusFile(archive.path / name.lstrip("/"), partial(members.open, name))
                for name in members.find("")
                if not any(part.startswith(".") for part in PurePosixPath(name).parts)
            ]
            chosen = of_split(chosen_in_folder(files), self.data.split)
            if not chosen:
                raise InputError(f"{archive.path}: the archive holds no file of a corpus.")
            if skipped := left_out(files, chosen):
                self.warn(f"{len(skipped)} file(s) in {archive.path} are not read, such as {skipped[0].name}.")
            for file in chosen:
                yield from self.documents(file)
