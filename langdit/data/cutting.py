"""Cuts a stream of text or tokens into documents, in flat memory."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TextIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from langdit.config.corpus.text_file import BLOCK_CHARACTERS, MAX_DOCUMENT_CHARACTERS, without_marks

Ids = NDArray[Any]
Document = str | Ids
D = TypeVar("D", str, Ids)
Fragments = Iterator[tuple[D, bool]]
"""Parts of documents, each with whether it is its document's last."""
_LEAST_PIECE = 64
PIECE_SIZE = 2**16
"""The most characters or ids in a piece of a document that is cut."""
_PIECES_OF_A_LONE_DOCUMENT = 100


def _joined(parts: list[D]) -> D:
    if isinstance(parts[0], str):
        return "".join(parts)
    return np.concatenate(parts)


def _pieces(whole: D, size: int) -> list[D]:
    """Cuts a document into pieces of at most `size`. Text is cut before a space where it can be."""
    pieces: list[D] = []
    start = 0
    while len(whole) - start > size:
        space = whole.rfind(" ", start + size // 2 + 1, start + size + 1) if isinstance(whole, str) else -1
        end = space if space > 0 else start + size
        pieces.append(whole[start:end])
        start = end
    pieces.append(whole[start:])
    return pieces


def _assemble(fragments: Fragments[D]) -> Iterator[D]:
    """Joins fragments into documents. One that is over the limit comes in pieces, which count as documents."""
    parts: list[D] = []
    size = 0
    limit = MAX_DOCUMENT_CHARACTERS
    for fragment, is_last in fragments:
        parts.append(fragment)
        size += len(fragment)
        if size > limit:
            pieces = _pieces(_joined(parts), PIECE_SIZE)
            yield from pieces[:-1]
            parts = pieces[-1:]
            size = len(pieces[-1])
            limit = PIECE_SIZE
        if is_last:
            yield _joined(parts)
            parts = []
            size = 0
            limit = MAX_DOCUMENT_CHARACTERS


def cut_if_only_one(documents: Iterator[D], warn: Callable[[str], None]) -> Iterator[D]:
    """Cuts a corpus of one document into pieces, since nothing could be held out of it otherwise."""
    first = list(islice(documents, 2))
    if len(first) == 1:
        size = max(len(first[0]) // _PIECES_OF_A_LONE_DOCUMENT, _LEAST_PIECE)
        first = _pieces(first[0], min(size, PIECE_SIZE))
        if len(first) > 1:
            warn(
                f"The corpus is one document, so it is cut into {len(first):,} pieces that count as documents. "
                "If it holds several, set data.separator or data.document."
            )
    return chain(first, documents)


def line_fragments(file: TextIO) -> Iterator[str]:
    """Yields each line with its newline, and a long line in several parts."""
    starts_a_line = True
    while part := file.readline(BLOCK_CHARACTERS):
        yield without_marks(part) if starts_a_line else part
        starts_a_line = part.endswith("\n")


def split_by_layout(parts: Iterable[str], document: str) -> Iterator[str]:
    """Splits text into documents, each of which is a line, a paragraph or the file, as `document` says."""

    def fragments() -> Fragments[str]:
        starts_a_line = True
        for part in parts:
            ends_a_line = part.endswith("\n")
            if document == "paragraph" and starts_a_line and part.isspace():
                yield "", True
            else:
                yield part, document == "line" and ends_a_line
            starts_a_line = ends_a_line
        yield "", True

    return (text.strip("\n") for text in _assemble(fragments()))


def split_by_separator(parts: Iterable[str], separator: str, on_separator: Callable[[], None]) -> Iterator[str]:
    """Splits text into documents at a separator, and drops the white space around it."""

    def fragments() -> Fragments[str]:
        rest = ""
        for part in parts:
            *ended, rest = (rest + part).split(separator)
            for text in ended:
                on_separator()
                yield text, True
            safe = max(len(rest) - len(separator) + 1, 0)  # A separator may go on in the next part.
            yield rest[:safe], False
            rest = rest[safe:]
        yield rest, True

    return (text.strip() for text in _assemble(fragments()))


def split_by_end_token(blocks: Iterable[Ids], end: int) -> Iterator[Ids]:
    """Splits blocks of token ids into documents at the id `end`, which is dropped."""

    def fragments() -> Fragments[Ids]:
        for block in blocks:
            start = 0
            for place in np.flatnonzero(block == end).tolist():
                yield block[start:place], True
                start = place + 1
            yield block[start:], False
        yield np.empty(0, np.uint16), True

    return _assemble(fragments())
