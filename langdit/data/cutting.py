"""Cutting a stream of text or tokens into documents, in flat memory."""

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
_LEAST_PIECE, _PIECE = 64, 2**16
_PIECES_OF_A_LONE_DOCUMENT = 100


def _joined(parts: list[D]) -> D:
    if isinstance(parts[0], str):
        return "".join(parts)
    return np.concatenate(parts)


def _pieces(whole: D, size: int) -> list[D]:
    """Text is cut before a space where there is one, so that no word is broken."""
    pieces: list[D] = []
    start = 0
    while len(whole) - start > size:
        space = whole.rfind(" ", start + size // 2 + 1, start + size + 1) if isinstance(whole, str) else -1
        end = space if space > 0 else start + size
        pieces.append(whole[start:end])
        start = end
    pieces.append(whole[start:])
    return pieces


def assembled(fragments: Fragments[D]) -> Iterator[D]:
    """A document that is over the limit comes in pieces, which count as documents."""
    parts: list[D] = []
    size, limit = 0, MAX_DOCUMENT_CHARACTERS
    for fragment, is_last in fragments:
        parts.append(fragment)
        size += len(fragment)
        if size > limit:
            pieces = _pieces(_joined(parts), _PIECE)
            yield from pieces[:-1]
            parts, size, limit = pieces[-1:], len(pieces[-1]), _PIECE
        if is_last:
            yield _joined(parts)
            parts, size, limit = [], 0, MAX_DOCUMENT_CHARACTERS


def with_a_lone_one_cut(documents: Iterator[D], warn: Callable[[str], None]) -> Iterator[D]:
    """Nothing could be held out of a corpus that is one document."""
    first = list(islice(documents, 2))
    if len(first) == 1:
        first = _pieces(first[0], min(max(len(first[0]) // _PIECES_OF_A_LONE_DOCUMENT, _LEAST_PIECE), _PIECE))
        if len(first) > 1:
            warn(
                f"The corpus is one document, so it is cut into {len(first):,} pieces that count as documents. "
                "If it holds several, set data.separator or data.document."
            )
    return chain(first, documents)


def line_fragments(file: TextIO) -> Iterator[str]:
    """Each line with its newline, and a long one in several parts."""
    starts_a_line = True
    while part := file.readline(BLOCK_CHARACTERS):
        yield without_marks(part) if starts_a_line else part
        starts_a_line = part.endswith("\n")


def by_layout(parts: Iterable[str], document: str) -> Iterator[str]:
    """`document` is line, paragraph or file."""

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

    return (text.strip("\n") for text in assembled(fragments()))


def by_separator(parts: Iterable[str], separator: str) -> Iterator[str]:
    """The white space around a separator belongs to it."""

    def fragments() -> Fragments[str]:
        rest = ""
        for part in parts:
            *ended, rest = (rest + part).split(separator)
            yield from ((text, True) for text in ended)
            safe = max(len(rest) - len(separator) + 1, 0)  # A separator may go on in the next part.
            yield rest[:safe], False
            rest = rest[safe:]
        yield rest, True

    return (text.strip() for text in assembled(fragments()))


def by_end_token(blocks: Iterable[Ids], end: int) -> Iterator[Ids]:
    def fragments() -> Fragments[Ids]:
        for block in blocks:
            start = 0
            for place in np.flatnonzero(block == end).tolist():
                yield block[start:place], True
                start = place + 1
            yield block[start:], False
        yield np.empty(0, np.uint16), True

    return assembled(fragments())
