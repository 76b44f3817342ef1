"""Opening the text files that users give us, in whichever Unicode form they were saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from langdit.errors import InputError

# UTF-32's marks come first, since its little-endian one starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_GZIP_MARK = b"\x1f\x8b"
_SNIFFED_BYTES = 4096


def _encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Zero bytes are valid UTF-8, so UTF-16 without a mark would otherwise be garbled in silence.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if even + odd <= 1 + len(head) // 100:
        # Without a mark, Cyrillic or Greek UTF-16 has few zeros, but every other byte is a control character.
        return "utf-8" if sum(byte < 9 for byte in head) <= 1 + len(head) // 10 else None
    if max(even, odd) < len(head) // 4 or min(even, odd) > max(even, odd) // 8:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == _GZIP_MARK
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def _undecodable_line(path: Path, encoding: str) -> int:
    with io.TextIOWrapper(_open_bytes(path), encoding, errors="replace") as lines:
        return next((number for number, line in enumerate(lines, 1) if "\ufffd" in line), 1)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens UTF-8, -16 or -32, gzipped or not, with every line ending read as a newline."""
    encoding = None
    try:
        with _open_bytes(path) as raw:
            encoding = _encoding(raw.read(_SNIFFED_BYTES))
            if encoding is None:
                raise InputError(f"{path}: this is not a text file. Save it as UTF-8.")
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding)
    except UnicodeError:
        line = _undecodable_line(path, encoding or "utf-8")
        raise InputError(f"{path}:{line}: the file is not valid UTF-8 or UTF-16. Save it as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged ({error}).") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}.") from None
