"""Writing to the terminal. Results go to standard output, and the rest to standard error.

Users' text is never read as markup.
"""

import os
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from langdit.credentials import without_credentials
from langdit.text import printable

UNWRAPPED = 10_000
_NOTE_WIDTH = 120
messages = Console(stderr=True, force_jupyter=False, markup=False, emoji=False, highlight=False)


def say(message: str, style: str = "") -> None:
    """Writes a message to standard error."""
    lines = without_credentials(message).split("\n")
    messages.print(Text("\n".join(map(printable, lines)), style), soft_wrap=True)


def results_console() -> Console:
    """A console for results, on standard output."""
    # A file or a pipe has no width, so its rows are not wrapped unless COLUMNS gives it one.
    has_width = sys.stdout.isatty() or "COLUMNS" in os.environ
    return Console(markup=False, emoji=False, highlight=False, width=None if has_width else UNWRAPPED)


def print_line(text: str = "", style: str = "") -> None:
    """Writes a line of results, wrapped to the terminal."""
    console = results_console()
    console.print(Text(printable(text), style), width=min(console.width, _NOTE_WIDTH) if console.is_terminal else None)


def print_unbroken(text: str, style: str = "") -> None:
    """Writes a line that is never wrapped, such as a path or a command that will be copied."""
    results_console().print(Text(printable(text), style), soft_wrap=True)


def _key_columns(cells: Sequence[Sequence[str]], before: int) -> list[int]:
    """The first column, and each further one before `before` that tells more rows apart."""

    def distinct(columns: Sequence[int]) -> int:
        return len({tuple(row[index] for index in columns) for row in cells})

    keys = [0]
    for index in range(1, before):
        if distinct([*keys, index]) > distinct(keys):
            keys.append(index)
    return keys


def _column_groups(cells: Sequence[Sequence[str]], widths: Sequence[int], room: int) -> list[list[int]]:
    """On a narrow terminal a table continues below, with its rows' names again, so that no number is broken."""
    leading = sum(end <= 2 * room / 3 for end in accumulate(width + 2 for width in widths))
    groups = [[0]]
    for index in range(1, len(widths)):
        if len(groups[-1]) > 1 and sum(widths[column] + 2 for column in (*groups[-1], index)) - 2 > room:
            groups.append(_key_columns(cells, leading))
        groups[-1].append(index)
    return groups


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[str]) -> None:
    """Writes a table of results. The columns named in `left` are aligned to the left."""
    console = results_console()
    cells = [list(map(printable, row)) for row in rows]
    print_line(title, "bold")
    widths = [max(map(cell_len, column)) for column in zip(columns, *cells, strict=True)]
    groups = _column_groups(cells, widths, console.width)
    for place, group in enumerate(groups):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for index in group:
            table.add_column(
                Text(printable(columns[index])), justify="left" if columns[index] in left else "right", overflow="fold"
            )
        for row in cells:
            if not place or any(row[index] for index in group if index not in groups[0]):
                table.add_row(*(Text(row[index]) for index in group))
        if place:
            console.print()
        console.print(table)
