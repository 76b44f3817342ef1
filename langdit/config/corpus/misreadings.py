"""Files that the first release read wrongly. Their pins are marked, so that its tokens and runs are not served."""

from contextlib import suppress
from pathlib import Path

from langdit.config.corpus.csv_file import CsvColumn
from langdit.config.corpus.files import CorpusFile, format_of, is_lfs_pointer
from langdit.config.corpus.text_file import head_of, is_garbled
from langdit.errors import InputError

MARK = "+reread"


def corpus_was_misread(file: CorpusFile, text_column: str) -> bool:
    kind = format_of(file.path) or "text"
    if kind not in ("text", "csv"):
        return False
    with file.open_stored() as stored:
        if is_lfs_pointer(head_of(stored)):
            return True
    with suppress(InputError):  # Preparing it says what is wrong.
        with file.open() as raw:
            head = head_of(raw)
        if is_garbled(head):
            return head.count(0) <= 1 + len(head) // 100  # With more zero bytes, it was known as UTF-16.
        if kind == "csv":
            with file.open_text() as text:
                column = CsvColumn(text, file.path, text_column, lambda _: None)
                return any(column.has_header_like_rows for _ in column)
    return False


def tokenizer_has_gaps(folder: Path) -> bool:
    """Its size was taken to be the number of its ids."""
    from tokenizers import Tokenizer

    with suppress(Exception):  # It raises a bare Exception. Loading the tokenizer for use says what is wrong.
        ids = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
        return bool(max(ids.values()) >= len(ids))
    return False
