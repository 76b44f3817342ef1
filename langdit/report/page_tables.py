"""Lays tables out for the page, so that none needs scrolling sideways in a window of 1,200 pixels."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress
from typing import Literal, NamedTuple

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from langdit.report.tables.table import Table
from langdit.text import printable

# In pixels. The first three follow from the page's style sheet.
_PAGE_WIDTH = 1140
_FONT_SIZE = 13
_PADDING = 14
_LONGEST_WORD = 170
_LONGEST_FIGURE = 240
_PROSE_WIDTH = 110


class Column(NamedTuple):
    """A column on the page. A number never wraps, and text does."""

    heading: str
    cells: list[str]
    kind: Literal["number", "text"]
    width: int
    """The least that it needs, in pixels."""


class PageTable(NamedTuple):
    """A table as blocks of columns, one under the other, with the notes that no table above it has."""

    table: Table
    blocks: list[list[Column]]
    notes: list[str]


@cache
def _character_width(character: str, is_bold: bool) -> float:
    """In DejaVu Sans, which is the widest font that a system is likely to choose."""
    if not character.isascii():
        return _FONT_SIZE
    font = FontProperties(family=["DejaVu Sans"], weight="bold" if is_bold else "normal", size=_FONT_SIZE)
    # Between two others, so that the room on either side of it counts.
    with_it = text_to_path.get_text_width_height_descent(f"|{character}|", font, ismath=False)[0]
    return with_it - text_to_path.get_text_width_height_descent("||", font, ismath=False)[0]


def _widest(texts: Iterable[str], separator: str, is_bold: bool = False) -> int:
    pieces = {piece for text in texts for piece in text.split(separator)}
    return 1 + math.ceil(max(sum(_character_width(each, is_bold) for each in piece) for piece in pieces))


def _column(heading: str, cells: Sequence[str], is_numeric: bool, stacked: bool) -> Column:
    """With `stacked`, an interval goes under its estimate."""
    least = min(_widest([printable(heading)], " ", is_bold=True), _LONGEST_WORD)
    lines = [cell.replace(" [", "\n[").replace(" vs ", "\nvs ") if stacked else cell for cell in cells]
    if is_numeric and _widest(lines, "\n") <= _LONGEST_FIGURE:
        return Column(heading, lines, "number", max(least, _widest(lines, "\n")))
    word = min(_widest(cells, " "), _LONGEST_WORD)
    return Column(heading, list(cells), "text", max(least, word, min(_widest(cells, "\n"), _PROSE_WIDTH)))


def _fits(columns: Sequence[Column]) -> bool:
    return sum(column.width + _PADDING for column in columns) <= _PAGE_WIDTH


def _without_empty_rows(block: Sequence[Column], keys: int) -> list[Column]:
    is_filled = list(map(any, zip(*(column.cells for column in block[keys:]), strict=True)))
    return [column._replace(cells=list(compress(column.cells, is_filled))) for column in block]


def _blocks(table: Table) -> list[list[Column]]:
    """The whole table if it fits. Otherwise each block repeats the leading columns that tell the rows apart."""
    parts = list(zip(table.columns, zip(*table.cells, strict=True), table.numeric, strict=True))
    for stacked in (False, True):
        columns = [_column(*part, stacked) for part in parts]
        if _fits(columns):
            return [columns]
    count = 1
    while len({tuple(row[:count]) for row in table.cells}) < len(table.rows) and _fits(2 * columns[: count + 1]):
        count += 1
    keys = columns[:count]
    blocks = [list(keys)]
    for column in columns[count:]:
        if not _fits([*blocks[-1], column]):
            blocks.append(list(keys))
        blocks[-1].append(column)
    return [blocks[0], *(_without_empty_rows(block, count) for block in blocks[1:])]


def page_tables(tables: Iterable[Table]) -> list[PageTable]:
    """The tables, in the order in which the page shows them."""
    said: set[str] = set()
    laid_out = []
    for table in tables:
        laid_out.append(PageTable(table, _blocks(table), [note for note in table.notes if note not in said]))
        said.update(table.notes)
    return laid_out
