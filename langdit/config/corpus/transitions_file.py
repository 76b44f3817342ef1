"""Reads a chain from a square table of counts or probabilities, as spreadsheets and scripts write one."""

import csv
import math
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from langdit.config.corpus.chain import Chain
from langdit.config.corpus.files import CorpusFile
from langdit.config.corpus.text_file import whole_lines
from langdit.errors import InputError, suggest

_DELIMITERS = ("\t", ";", "|", ",")
"""The comma is last, so that it loses a tie: it may be the decimal mark."""
_SPELLINGS = {
    point: re.compile(
        rf"(?P<whole>[+-]?(?:\d+|[1-9]\d{{0,2}}(?:[{group}'’ \xa0\u202f]\d{{3}})+)|[+-]?(?=[{point}]\d))"
        rf"(?:[{point}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?\s*(?P<percent>%)?"
    )
    for point, group in (".,", ",.")
}
"""A number under each decimal mark. The other mark may then group thousands."""
_LEAST_SHARE = 1e-30
_SUM_ROUNDING = 0.02
_LAYOUT = "The table needs a header of the states' names, and a row for each, which may start with its name."


class _Row(NamedTuple):
    line: int
    cells: list[str]


def _number(cell: str, point: str) -> float | None:
    found = _SPELLINGS[point].fullmatch(cell)
    if found is None:
        return None
    whole = re.sub(r"[^\d+-]", "", found["whole"])
    value = float(f"{whole}.{found['fraction'] or 0}{found['exponent'] or ''}")
    return value / 100 if found["percent"] else value


def _is_number(cell: str) -> bool:
    return any(spelling.fullmatch(cell) for spelling in _SPELLINGS.values())


def _split(lines: list[str], delimiter: str) -> list[_Row]:
    """The table's rows, without titles above it, blank rows and blank columns."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows: list[_Row] = []
    for fields in reader:
        cells = [field.strip() for field in fields]
        while cells and not cells[-1]:
            cells.pop()
        if cells and (rows or sum(map(bool, cells)) > 1):
            rows.append(_Row(reader.line_num, cells))
    filled = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    return [_Row(line, [cell for column, cell in enumerate(cells) if column in filled]) for line, cells in rows]


def _states(header: _Row, rows: list[_Row], path: Path) -> tuple[list[str], bool]:
    """The states, and whether each row starts with a name. The header may or may not have a cell above those."""
    names = header.cells
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    starts_with_words = 2 * sum(not _is_number(row.cells[0]) for row in rows) > len(rows)
    starts_with_states = sorted(row.cells[0] for row in rows) == sorted(names[1:])
    has_corner = not names[0] or (width == len(names) and (starts_with_words or starts_with_states))
    states = names[1:] if has_corner else names
    where = f"{path}:{header.line}"
    if len(states) != len(rows):
        raise InputError(f"{where}: the header names {len(states)} states, and {len(rows)} row(s) follow. {_LAYOUT}")
    for state, times in Counter(states).items():
        if not state or times > 1:
            raise InputError(f"{where}: the header has {f'{state!r} twice' if state else 'a blank name'}. {_LAYOUT}")
    return states, has_corner or (width == len(states) + 1 and len({row.cells[0] for row in rows}) == len(rows))


def _in_header_order(states: list[str], rows: list[_Row], path: Path) -> list[_Row]:
    """Named rows in the order of the states, without their names."""
    names = [row.cells[0] for row in rows]
    # pandas and R number the rows that have no names.
    is_counting = any(names == [str(start + index) for index in range(len(rows))] for start in (0, 1))
    if is_counting and set(names).isdisjoint(states):
        names = states
    by_name: dict[str, _Row] = {}
    for name, row in zip(names, rows, strict=True):
        if name not in states:
            raise InputError(f"{path}:{row.line}: the row {name!r} is no state of the header. {suggest(name, states)}")
        if name in by_name:
            raise InputError(f"{path}:{row.line}: {name!r} has a row already, at line {by_name[name].line}.")
        by_name[name] = _Row(row.line, row.cells[1:])
    return [by_name[state] for state in states]


def _decimal_mark(rows: list[_Row], delimiter: str, path: Path) -> str:
    """The mark under which most cells are numbers. A table that can be read in two ways is refused."""
    cells = [(row.line, cell) for row in rows for cell in row.cells]
    read = {point: [_number(cell, point) for _, cell in cells] for point in _SPELLINGS}
    if None not in read["."] + read[","]:
        for (line, cell), one, other in zip(cells, *read.values(), strict=True):
            if one != other and (delimiter != "," or "," in cell):
                raise InputError(
                    f"{path}:{line}: {cell!r} could be {one:g} or {other:g}. Save the numbers without separators of "
                    "thousands, or with other than three decimals."
                )
    return min(read, key=lambda point: read[point].count(None))


def _weights(states: list[str], rows: list[_Row], point: str, path: Path) -> NDArray[np.float64]:
    table = []
    for state, row in zip(states, rows, strict=True):
        where = f"{path}:{row.line}: the row of {state!r} has"
        if len(row.cells) != len(states):
            raise InputError(f"{where} {len(row.cells)} value(s), and there are {len(states)} states.")
        values = []
        for following, cell in zip(states, row.cells, strict=True):
            value = _number(cell, point)
            if value is None or not 0 < value < math.inf:
                fix = " Give a transition that never occurs a small one, such as 0.001." if value == 0 else ""
                raise InputError(
                    f"{where} {repr(cell) if cell else 'a blank'} under {following!r}, where a number above zero is "
                    f"needed.{fix}"
                )
            values.append(value)
        if not min(values) / sum(values) >= _LEAST_SHARE:
            raise InputError(f"{where} a value under {_LEAST_SHARE:g} of its sum, which is as good as zero. Raise it.")
        table.append(values)
    return np.array(table)


def _refuse_other_tables(states: list[str], weights: NDArray[np.float64], path: Path) -> None:
    """Refuses two tables that are square and positive, and would be read as another chain than was meant."""
    are_totals = [np.allclose(side[:-1].sum(0), side[-1]) for side in (weights, weights.T)]
    if len(states) > 2 and all(are_totals):
        raise InputError(f"{path}: the last row and column, {states[-1]!r}, are the others' totals. Remove them.")
    for whole in (1, 100):
        columns, rows = (np.allclose(weights.sum(axis), whole, rtol=_SUM_ROUNDING) for axis in (0, 1))
        if columns and not rows:
            raise InputError(
                f"{path}: its columns add up to {whole}, and its rows do not. A row must hold what follows its state, "
                "so transpose the table."
            )


def read_chain(path: Path, encoding: str | None = None) -> Chain:
    """Reads the file of `data.transitions`. Whatever is wrong with it is an InputError that names the line."""
    with CorpusFile.at(path).open_text(encoding, ", or set data.encoding") as file:
        lines = list(whole_lines(file, path))
    try:
        tables = {delimiter: _split(lines, delimiter) for delimiter in _DELIMITERS}
    except csv.Error as error:
        raise InputError(f"{path}: it cannot be read as CSV ({error}).") from None
    delimiter = max(tables, key=lambda each: sum(_is_number(cell) for row in tables[each] for cell in row.cells))
    if len(tables[delimiter]) < 3:
        raise InputError(f"{path}: it holds no CSV table of two states or more. {_LAYOUT}")
    header, *rows = tables[delimiter]
    states, are_named = _states(header, rows, path)
    if are_named:
        rows = _in_header_order(states, rows, path)
    weights = _weights(states, rows, _decimal_mark(rows, delimiter, path), path)
    _refuse_other_tables(states, weights, path)
    return Chain.of(states, weights)
