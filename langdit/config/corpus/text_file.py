"""Reading the bytes of a user's file as text."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO

from langdit.errors import InputError

HEAD_BYTES = 4096
MAX_DOCUMENT_CHARACTERS = 16 * 2**20
BLOCK_CHARACTERS = 2**20
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_UNPRINTED = re.compile(r"[\x01-\x08\x0b\x0e-\x1a\x1c-\x1f]|(?<!\x00)\x00(?!\x00)")
"""Control characters but for layout and colours, and zero bytes but for runs of them."""


def head_of(raw: IO[bytes]) -> bytes:
    """Reads a file's first bytes, and rewinds it."""
    head = raw.read(HEAD_BYTES)
    raw.seek(0)
    return head


def usual_encoding(head: bytes) -> str:
    """Guesses UTF-8, -16 or -32, by the byte-order mark or else by where most characters have their zero bytes."""
    first = json.detect_encoding(head)
    if 0 not in head or first in _MARKED:
        return first
    groups = (head[start : start + 4] for start in range(0, len(head), 4))
    votes = Counter(json.detect_encoding(group) for group in groups if any(group))
    return votes.most_common(1)[0][0] if votes else "utf-8"


def is_garbled(head: bytes) -> bool:
    """Whether a file's first bytes abound in control characters, as in a binary file or UTF-16 without a mark."""
    text = head.decode(usual_encoding(head), errors="replace")
    return len(_UNPRINTED.findall(text)) > 4 + len(text) // 20


def _undecodable_line(raw: IO[bytes], encoding: str) -> int:
    raw.seek(0)
    text = io.TextIOWrapper(raw, encoding, errors="replace")
    line = 1
    while block := text.read(BLOCK_CHARACTERS):
        before, found, _ = block.partition("\ufffd")
        line += before.count("\n")
        if found:
            break
    return line


@contextmanager
def decoded(raw: IO[bytes], name: object, encoding: str | None = None, fix: str = "") -> Iterator[TextIO]:
    """Opens bytes as text, with every line ending as a newline. Bytes that are not text are an InputError.

    `fix` is what else the user can do about a file that is not Unicode.
    """
    head = head_of(raw)
    advice = f"Save it as UTF-8{fix}."
    if encoding is None and is_garbled(head):
        raise InputError(f"{name}: this is not a text file, or it is UTF-16 without a byte-order mark. {advice}")
    text = io.TextIOWrapper(raw, encoding or usual_encoding(head))
    try:
        yield text
    except UnicodeDecodeError:
        line = _undecodable_line(raw, text.encoding)
        raise InputError(f"{name}:{line}: the file is not valid {encoding or 'UTF-8 or UTF-16'}. {advice}") from None
    except UnicodeError:
        raise InputError(f"{name}: it has no byte-order mark, so say {encoding}-le or {encoding}-be.") from None


def whole_lines(file: TextIO, name: object) -> Iterator[str]:
    """Yields the lines of a format in which a line is a record, and refuses one that is too long."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_DOCUMENT_CHARACTERS:
            raise InputError(
                f"{name}:{number}: it is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters. Split it."
            )
        yield without_marks(line)


def without_marks(line: str) -> str:
    """Strips the byte-order mark that files joined with `cat` keep, and the Ctrl-Z that DOS tools end with."""
    return "" if line == "\x1a" else line.removeprefix("\ufeff")
