"""Reads the documents of one local file, by its format."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np

from langdit.config.corpus.csv_file import CsvColumn, text_column
from langdit.config.corpus.files import ARCHIVES, CorpusFile, format_of, plain_suffix
from langdit.config.corpus.selection import mixed_split_warnings, select_files
from langdit.config.corpus.text_file import head_of, usual_encoding, whole_lines
from langdit.config.corpus.token_file import TOKEN_TYPES, has_token_header, token_blocks
from langdit.config.settings import DataSettings
from langdit.data.cutting import Document, Ids, line_fragments, split_by_end_token, split_by_layout, split_by_separator
from langdit.data.tokenizer import Tokenizer
from langdit.errors import InputError, first_line

_TAR_MAGIC = b"ustar"
_TAR_MAGIC_OFFSET = 257
_ARROW_FILE_MAGIC = b"ARROW1\0\0"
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


@dataclass
class DocumentReader:
    """Reads documents from files, as the `data` settings say."""

    data: DataSettings
    tokenizer: Tokenizer
    warn: Callable[[str], None]
    has_met_separator: bool = False
    has_met_token_file: bool = False

    def documents(self, file: CorpusFile) -> Iterator[Document]:
        """Yields the file's documents: texts, or arrays of ids from a token file."""
        kind = self._format(file)
        if kind in ARCHIVES:
            return self._archive(file)
        if kind == "tokens":
            return split_by_end_token(self._token_blocks(file), self.tokenizer.eos)
        if kind == "text":
            return self._plain_text(file)
        readers = {"jsonl": self._json, "csv": self._csv, "parquet": self._parquet, "arrow": self._arrow}
        return self.split_each(readers[kind](file))

    def split_each(self, texts: Iterable[str]) -> Iterator[str]:
        """Splits each text at the separator, if there is one."""
        for text in texts:
            yield from self._split([text]) if self.data.separator else [text]

    def _split(self, parts: Iterable[str]) -> Iterator[str]:
        def on_separator() -> None:
            self.has_met_separator = True

        return split_by_separator(parts, str(self.data.separator), on_separator)

    def _format(self, file: CorpusFile) -> str:
        named = format_of(file.path)
        if named in ARCHIVES:
            return named
        if self.data.format in TOKEN_TYPES:
            if named:
                raise InputError(f"{file.path}: this is no token file. Give data.source the token files themselves.")
            return "tokens"
        if kind := self.data.format or named:
            return kind
        head = file.head()
        if has_token_header(head):
            return "tokens"
        if head.startswith(_TAR_MAGIC, _TAR_MAGIC_OFFSET):  # OpenWebText's inner archives are called just .xz.
            return "tar"
        encoding = usual_encoding(head)
        if re.match(r'\s*\{\s*"[^"]*"\s*:', head.decode(encoding, errors="replace")):
            raise InputError(f"{file.path}: this looks like JSON Lines. Set data.format to jsonl, or else to text.")
        if encoding.endswith("-le") and (b"\n" not in head or plain_suffix(file.path) == ".bin"):
            raise InputError(f"{file.path}: this does not look like text. {_FOR_TOKENS}. If it is text, to text.")
        return "text"

    def _text(self, file: CorpusFile) -> AbstractContextManager[TextIO]:
        return file.open_text(self.data.encoding, _OTHER_FIXES)

    def _plain_text(self, file: CorpusFile) -> Iterator[str]:
        with self._text(file) as text:
            parts = line_fragments(text)
            yield from self._split(parts) if self.data.separator else split_by_layout(parts, self.data.document)

    def _json(self, file: CorpusFile) -> Iterator[str]:
        column = self.data.text_column
        with self._text(file) as text:
            is_list = text.read(4096).lstrip().startswith("[")
        fix = f'Write a list of objects, or one object a line, such as {{"{column}": "…"}}.'
        with self._text(file) as text:
            for where, record in (_list_items if is_list else json_objects)(text, file.path, fix):
                value = record[text_column(column, record, where)] if isinstance(record, dict) else record
                yield as_text(value, column, where)

    def _csv(self, file: CorpusFile) -> Iterator[str]:
        with self._text(file) as text:
            yield from CsvColumn(text, file.path, self.data.text_column, self.warn)

    def _parquet(self, file: CorpusFile) -> Iterator[str]:
        from pyarrow import parquet

        with file.open() as raw:
            # Buffered, so that one huge row group is not read whole.
            table = parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
            column = text_column(self.data.text_column, table.schema_arrow.names, file.path)
            yield from _column(table.iter_batches(256, columns=[column], use_threads=False), column, file)

    def _arrow(self, file: CorpusFile) -> Iterator[str]:
        from pyarrow import ipc

        with file.open() as raw:
            if head_of(raw).startswith(_ARROW_FILE_MAGIC):
                table = ipc.open_file(raw)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                table = batches = ipc.open_stream(raw)
            yield from _column(batches, text_column(self.data.text_column, table.schema.names, file.path), file)

    def _token_blocks(self, file: CorpusFile) -> Iterator[Ids]:
        """Yields the file's ids, with EOS in place of the separator."""
        self.has_met_token_file = True
        size = self.tokenizer.size
        separator = self.tokenizer.id_of(self.data.separator) if self.data.separator else self.tokenizer.eos
        if separator is None:
            raise InputError(
                f"data.separator: {self.data.separator!r} is no single token of '{self.data.tokenizer}', so it cannot "
                "divide token files. Name the token that ends their documents."
            )
        has_ends = False
        for ids in token_blocks(file, str(self.data.format)):
            if ids.max() >= size or ids.min() < 0:
                raise InputError(
                    f"{file.path}: it holds the id {min(ids.min(), 0) or ids.max():,}, past the vocabulary of "
                    f"'{self.data.tokenizer}', which has {size:,}. Check data.tokenizer and data.format."
                )
            ends = ids == separator
            self.has_met_separator |= bool(ends.any())
            has_ends |= bool(ends.any()) or self.tokenizer.eos in ids
            yield np.where(ends, np.uint32(self.tokenizer.eos), ids.astype(np.uint32))
        if not has_ends:
            self.warn(
                f"{file.path} never holds the EOS of '{self.data.tokenizer}', so it is one document. Check that "
                "data.tokenizer made it, or name the token that ends its documents in data.separator."
            )

    def _archive(self, archive: CorpusFile) -> Iterator[Document]:
        with archive.open_archive() as members:
            # Without an archive's suffix it is a shard, and its content hash does not follow data.split.
            selection = select_files(members, self.data, may_have_splits=format_of(archive.path) is not None)
            if not selection.listed:
                raise InputError(f"{archive.path}: the archive holds no file of a corpus.")
            files = selection.files(self.data.split)
            for warning in selection.warnings + mixed_split_warnings(files, self.data.split):
                self.warn(warning)
            for file in files:
                yield from self.documents(file)


def _column(batches: Iterable[Any], column: str, file: CorpusFile) -> Iterator[str]:
    return (as_text(value, column, file.path) for batch in batches for value in batch.column(column).to_pylist())


def _list_items(file: TextIO, name: object, fix: str) -> Iterator[tuple[str, Any]]:
    """Yields the place and the value of each item of a JSON list, without holding the list in memory."""
    import ijson

    blocks = (block.encode() for block in iter(lambda: file.read(2**16), ""))
    try:
        for number, item in enumerate(ijson.items(ijson.from_iter(blocks), "item"), 1):
            yield f"{name}: item {number}", item
    except ijson.JSONError as error:
        raise InputError(f"{name}: this is not valid JSON ({first_line(error)}). {fix}") from None
