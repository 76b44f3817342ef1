"""A rule of identity: the content hashes of certain corpora and tokenizers end in a mark.

These files are easy to misread, and the mark keeps their runs and token files apart from any that were made from a
misreading. It is part of stored identities, so the results of these functions must never change.
"""

import json
from contextlib import suppress
from pathlib import Path

from langdit.config.corpus.csv_file import CsvColumn
from langdit.config.corpus.files import ARCHIVES, CorpusFile, format_of, is_lfs_pointer
from langdit.config.corpus.selection import select_files
from langdit.config.corpus.text_file import head_of, is_garbled
from langdit.config.corpus.token_file import TOKEN_TYPES, has_token_header
from langdit.config.settings import DataSettings
from langdit.errors import InputError
from langdit.values import fingerprint

MARK = "+reread"


def corpus_file_is_marked(file: CorpusFile, text_column: str) -> bool:
    """Whether a text or CSV file is a Git LFS pointer, is garbled, or has rows that look like its header."""
    kind = format_of(file.path) or "text"
    if kind not in ("text", "csv"):
        return False
    with file.open_stored() as stored:
        if is_lfs_pointer(head_of(stored)):
            return True
    with suppress(InputError):  # Preparing it says what is wrong.
        head = file.head()
        if is_garbled(head):
            return head.count(0) <= 1 + len(head) // 100  # With more zero bytes, it is plainly UTF-16.
        if kind == "csv":
            with file.open_text() as text:
                column = CsvColumn(text, file.path, text_column, lambda _: None)
                return any(column.has_header_like_rows for _ in column)
    return False


def container_mark(file: CorpusFile, data: DataSettings) -> str:
    """The mark of a file that is read only in part: ids after a header, or an archive with other splits in it."""
    if format_of(file.path) not in ARCHIVES:
        return MARK if data.format in TOKEN_TYPES and has_token_header(file.head()) else ""
    with file.open_archive() as members:
        selection = select_files(members, data)
        chosen = selection.files(data.split)
        mark = "".join(sorted({container_mark(member, data) for member in chosen}))
    if selection.is_narrowed:
        mark += "+" + fingerprint({"members": [member.path.relative_to(file.path).as_posix() for member in chosen]})
    return mark


def tokenizer_has_dropout(folder: Path) -> bool:
    """Whether a tokenizer was saved with BPE dropout on."""
    with suppress(OSError, ValueError, LookupError):  # Loading the tokenizer for use says what is wrong.
        return bool(json.loads((folder / "tokenizer.json").read_bytes())["model"]["dropout"])
    return False


def tokenizer_has_gaps(folder: Path) -> bool:
    """Whether a tokenizer's ids have gaps, so that it needs more rows than it has tokens."""
    from tokenizers import Tokenizer

    with suppress(Exception):  # It raises a bare Exception. Loading the tokenizer for use says what is wrong.
        ids = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
        return bool(max(ids.values()) >= len(ids))
    return False
