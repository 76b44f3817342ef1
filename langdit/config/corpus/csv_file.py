"""The text column of a CSV file, as spreadsheets and scripts write them.

The standard library parses it, because its strict mode refuses a stray quote with which pyarrow would swallow rows.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TextIO

from langdit.config.corpus.text_file import MAX_DOCUMENT_CHARACTERS, whole_lines
from langdit.errors import InputError, suggest

_DELIMITERS = (",", ";", "\t", "|")
_NO_DELIMITER = "\x1f"
_HEADER_SEARCH_LINES = 20
_SWALLOWED = "the text that ends here seems to hold further rows. Look for a stray quote at its start."
_JOINED = "this row looks like another header, but is read as a document. If files were joined here, give them apart."


def find_column(wanted: str, columns: Iterable[str]) -> str | None:
    """The column of that name, or else the only one that differs just in case and spaces, or None."""
    columns = list(columns)
    if wanted in columns:
        return wanted
    loose = [column for column in columns if column.strip().casefold() == wanted.strip().casefold()]
    return loose[0] if len(loose) == 1 else None


def text_column(wanted: str, columns: Iterable[str], where: object) -> str:
    """Like `find_column`, but a missing column is an InputError that starts with `where`."""
    found = find_column(wanted, columns)
    if found is None:
        raise InputError(f"{where}: there is no text column '{wanted}' (data.text_column). {suggest(wanted, columns)}")
    return found


class _Header(NamedTuple):
    line: int
    delimiter: str
    fields: list[str]


def _header(lines: Iterator[str], name: object, wanted: str) -> _Header | None:
    """The row that names the text column. Only narrower rows may stand above it."""
    widest: list[str] = []
    above = dict.fromkeys(_DELIMITERS, 0)
    for number, line in enumerate(islice(lines, _HEADER_SEARCH_LINES), 1):
        if not line.strip() or re.fullmatch(r"sep=.\s*", line):
            continue
        for delimiter in _DELIMITERS:
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            filled = sum(bool(field.strip()) for field in fields)
            if find_column(wanted, fields) is not None and filled > above[delimiter]:
                # With one column, nothing shows which delimiter was meant, so none may cut the text.
                delimiter = delimiter if len(fields) > 1 else _NO_DELIMITER
                while not fields[-1].strip():
                    fields.pop()
                return _Header(number, delimiter, fields)
            above[delimiter] = max(above[delimiter], filled)
            if len(fields) > len(widest) and (not widest or number <= 2):
                widest = fields
    if widest:
        text_column(wanted, [field for field in widest if find_column(wanted, [field]) is None], f"{name}:1")
    return None


def _swallows_rows(row: list[str], index: int, delimiter: str) -> bool:
    """Two stray quotes make valid CSV. The sign is a numbered row whose text holds the start of another."""
    return row[0].isdigit() and re.search(rf"\n\d+{re.escape(delimiter)}", row[index]) is not None


def _is_another_header(row: list[str], index: int, column: str) -> bool:
    return len(row) > 1 and row[index].strip().isidentifier() and find_column(column, row) is not None


class CsvColumn:
    """Iterates over the texts in one column of a CSV file. `warn` is told of rows that look wrong."""

    def __init__(self, file: TextIO, name: object, wanted: str, warn: Callable[[str], None]) -> None:
        self._lines = whole_lines(file, name)
        self._name = name
        self._wanted = wanted
        self._warn = warn
        self.has_header_like_rows = False
        """Whether a document so far equalled a lone header, or a header came again in another order."""
        self._warned: set[str] = set()

    def _warn_once(self, line: int, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self._warn(f"{self._name}:{line}: {warning}")

    def __iter__(self) -> Iterator[str]:
        csv.field_size_limit(MAX_DOCUMENT_CHARACTERS)
        found = _header(self._lines, self._name, self._wanted)
        if found is None:
            return
        header_line, delimiter, header = found
        column = text_column(self._wanted, header, self._name)
        if header.count(column) > 1:
            raise InputError(f"{self._name}:{header_line}: two columns are called '{column}'. Rename one.")
        index = header.index(column)
        spaced = delimiter != _NO_DELIMITER
        reader = csv.reader(self._lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        try:
            for row in reader:
                if not "".join(row).strip():
                    continue
                if column in row and sorted(row) == sorted(header):
                    self.has_header_like_rows |= len(header) == 1 or row != header
                    if len(header) > 1:  # Files were joined here.
                        index = row.index(column)
                        continue
                if len(row) <= index or "".join(row[len(header) :]).strip():
                    raise csv.Error(f"it has {len(row)} fields, and the header {len(header)}")
                if delimiter == "\t" and "\n" in row[index] and "\t" in row[index]:
                    raise csv.Error("a quote at the start of a text seems to swallow the rows after it")
                if _swallows_rows(row, index, delimiter):
                    self._warn_once(header_line + reader.line_num, _SWALLOWED)
                if _is_another_header(row, index, column):
                    self._warn_once(header_line + reader.line_num, _JOINED)
                yield row[index]
        except csv.Error as error:
            raise InputError(
                f"{self._name}:{header_line + reader.line_num}: cannot read this row ({error}). "
                "Quote text that holds a delimiter or quote."
            ) from None
