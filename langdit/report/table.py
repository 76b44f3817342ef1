"""A table of text, and its forms. Whatever a cell holds stays text in each of them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from langdit.text import printable

_TEXT_COLUMNS = re.compile(
    r"Rung|Variant|Change|Verdict|Against|Term|Flag|Sample \d|Status|Cause|Continues|Item|Value|Best|Device|Sampler"
    r"|Measure$|Comparison$|Finding$|Needs$|Added$"
)
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "×": r"$\times$",
    "±": r"$\pm$",
    "–": "--",
}
_LATEX_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


@dataclass(frozen=True)
class Table:
    name: str
    """For file names."""
    title: str
    rows: list[dict[str, str]]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Those of its study, for a table that stands alone."""

    @property
    def columns(self) -> list[str]:
        """In order of first appearance, without those that are empty throughout."""
        names = dict.fromkeys(column for row in self.rows for column in row)
        return [name for name in names if any(row.get(name) for row in self.rows)]

    @property
    def cells(self) -> list[list[str]]:
        columns = self.columns
        return [[printable(row.get(column, "")) for column in columns] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        """Which columns are aligned right."""
        return [_TEXT_COLUMNS.match(column) is None for column in self.columns]

    def to_frame(self) -> pd.DataFrame:
        frame = pd.DataFrame(self.cells, columns=self.columns)
        frame.attrs["warnings"] = list(self.warnings)
        return frame

    def to_markdown(self) -> str:
        rule = ["---:" if numeric else "---" for numeric in self.numeric]
        grid = [list(map(markdown_text, self.columns)), rule, *(map(markdown_text, row) for row in self.cells)]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in grid)
        notes = [*(f"Warning: {warning}" for warning in self.warnings), *self.notes]
        return "\n\n".join([f"### {markdown_text(self.title)}", lines, *map(markdown_text, notes)]) + "\n"

    def latex_tabular(self) -> str:
        head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in (self.columns, *self.cells))
        alignment = "".join("r" if numeric else "l" for numeric in self.numeric)
        return (
            "\n".join(
                [
                    *latex_comments(self.warnings),
                    rf"\begin{{tabular}}{{{alignment}}}",
                    r"\toprule",
                    head,
                    r"\midrule",
                    *body,
                    r"\bottomrule",
                    r"\end{tabular}",
                ]
            )
            + "\n"
        )


def markdown_text(text: str) -> str:
    """A bracket is escaped only where it could start a link, so that intervals stay readable."""
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_|$~#]|\](?=[(\[:])", lambda found: f"\\{found[0]}", text)


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _LATEX_ACCENTS:
        return f"\\{_LATEX_ACCENTS[marks[0]]}{{{base}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"  # pdfLaTeX stops at a character that it has no glyph for.


def latex_text(text: str) -> str:
    return "".join(map(_latex_character, re.sub("-(?=-)", "-\0", printable(text)))).replace("\0", "{}")


def latex_comments(warnings: Iterable[str]) -> list[str]:
    return [f"% Warning: {latex_text(warning)}" for warning in warnings]


def csv_text(frame: pd.DataFrame) -> str:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe stands before it."""

    def guarded(value: Any) -> Any:
        if isinstance(value, float) and math.isnan(value):
            return None
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    return frame.map(guarded).to_csv(index=False, lineterminator="\n")
