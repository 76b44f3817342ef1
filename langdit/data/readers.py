"""Reads the documents of one local file, by its format."""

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
from langdit.data.cutting import Document, Ids, line_fragments, split_by_end_token, split_by_layout, split_by_separator
from langdit.data.tokenizer import Tokenizer
from langdit.errors import InputError, first_line

_TOKEN_TYPES = {"uint16": "<u2", "uint32": "<u4"}
_TOKEN_BLOCK_BYTES = 2**22
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_OFFSET = 257
_FOR_TOKENS = "If it holds token ids, set data.format to uint16 or uint32"
_OTHER_FIXES = f", or name its encoding in data.encoding, such as utf-16-le or cp1252. {_FOR_TOKENS}"


def as_text(value: Any, column: str, where: object, setting: str = "data.text_column") -> str:
    """Gives a field's value as text, with None as empty. Anything else raises InputError."""
    if value is not None and not isinstance(value, str):
        raise InputError(f"{where}: '{column}' holds a {type(value).__name__}, not text. Check {setting}.")
    try:
        (value or "").encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: '{column}' holds half a surrogate pair, which is not Unicode. Mend it.") from None
    return value or ""


def json_objects(file: TextIO, name: object, fix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the place and the object of each line of a JSON Lines file. `fix` ends an error's message."""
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


def split_each(texts: Iterator[str], separator: str | None) -> Iterator[str]:
    """Splits each text at the separator, if there is one."""
    if not separator:
        return texts
    return (part for text in texts for part in split_by_separator([text], separator))


def _format_without_a_suffix(file: CorpusFile) -> str:
    """Takes the file for text, unless its start shows that it is not."""
    with file.open() as raw:
        head = head_of(raw)
    encoding = usual_encoding(head)
    start = head.decode(encoding, errors="replace")
    if head.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):  # OpenWebText's inner archives are called just .xz.
        return "tar"
    if re.match(r'\s*\{\s*"[^"]*"\s*:', start):
        raise InputError(
            f"{file.path}: this looks like JSON Lines. Set data.format to jsonl, or to text if it is text."
        )
    if encoding.endswith("-le") and ("\n" not in start or plain_suffix(file.path) == ".bin"):
        raise InputError(f"{file.path}: this does not look like text. {_FOR_TOKENS}. If it is text, to text.")
    return "text"


def _refuse_cut_tar(content: IO[bytes], name: object) -> None:
    """Refuses a tar file without its closing block of zeros. Python takes a cut at a header for the end."""
    content.seek(max(content.seek(0, io.SEEK_END) - tarfile.BLOCKSIZE, 0))
    if content.read() != bytes(tarfile.BLOCKSIZE):
        raise InputError(f"{name}: the file is damaged (it is cut short, or no tar file). Copy or download it again.")
    content.seek(0)


@dataclass(frozen=True)
class DocumentReader:
    """Reads documents from files, as the `data` settings say."""

    data: DataSettings
    tokenizer: Tokenizer
    warn: Callable[[str], None]

    def documents(self, file: CorpusFile) -> Iterator[Document]:
        """Yields the file's documents: texts, or arrays of ids from a token file."""
        named = format_of(file.path)
        kind = named if named in ARCHIVES else self.data.format or named or _format_without_a_suffix(file)
        if kind in ARCHIVES:
            return self._archive(file, kind)
        if kind in _TOKEN_TYPES:
            if named:
                raise InputError(f"{file.path}: this is no token file. Give data.source the token files themselves.")
            return split_by_end_token(self._token_blocks(file, kind), self.tokenizer.eos)
        if kind == "text":
            return self._plain_text(file)
        if kind == "jsonl":
            texts = self._json_lines(file)
        elif kind == "csv":
            texts = self._csv(file)
        else:
            texts = self._table(file, kind)
        return split_each(texts, self.data.separator)

    def _text(self, file: CorpusFile) -> AbstractContextManager[TextIO]:
        return file.open_text(self.data.encoding, _OTHER_FIXES)

    def _plain_text(self, file: CorpusFile) -> Iterator[str]:
        with self._text(file) as text:
            if self.data.separator:
                yield from split_by_separator(line_fragments(text), self.data.separator)
            else:
                yield from split_by_layout(line_fragments(text), self.data.document)

    def _json_lines(self, file: CorpusFile) -> Iterator[str]:
        column = self.data.text_column
        fix = f'Write one object a line, such as {{"{column}": "…"}}.'
        with self._text(file) as text:
            for where, record in json_objects(text, file.path, fix):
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
        dtype = np.dtype(_TOKEN_TYPES[kind])
        size = self.tokenizer.size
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
            skipped = left_out(files, chosen)
            if skipped:
                self.warn(f"{len(skipped)} file(s) in {archive.path} are not read, such as {skipped[0].name}.")
            for file in chosen:
                yield from self.documents(file)
