"""A table of text, and its forms. Whatever a cell holds stays text in each of them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import pandas as pd

from langdit.text import printable

_TEXT_COLUMNS = re.compile(
    r"Rung|Variant|Change|Against|Term|Flag|Sample \d|Status|Cause|Continues|Item|Value|Best|Device|Sampler"
    r"|Measure$|Comparison$|Finding$|Needs$|Added$|Source$|Evaluated on$|Remark$"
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
    "−": "$-$",
    "γ": r"$\gamma$",
}
_LATEX_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


@dataclass(frozen=True)
class Table:
    """A table of text. Each row maps a column's heading to its cell.

    Example:
        table = langdit.analysis.ladder_table(tables)
        print(table.to_markdown())
    """

    name: str
    """For file names."""
    title: str
    rows: list[dict[str, str]]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Those of its study, for a table that stands alone."""

    @property
    def columns(self) -> list[str]:
        """The headings in order of first appearance, without those that are empty throughout."""
        names = dict.fromkeys(column for row in self.rows for column in row)
        return [name for name in names if any(row.get(name) for row in self.rows)]

    @property
    def cells(self) -> list[list[str]]:
        """The rows as lists, with control characters spelt out."""
        columns = self.columns
        return [[printable(row.get(column, "")) for column in columns] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        """Which columns are aligned right."""
        return [_TEXT_COLUMNS.match(column) is None for column in self.columns]

    def to_frame(self) -> pd.DataFrame:
        """The table as a DataFrame of text, with its warnings in `attrs["warnings"]`."""
        frame = pd.DataFrame(self.cells, columns=self.columns)
        frame.attrs["warnings"] = list(self.warnings)
        return frame

    def to_markdown(self) -> str:
        """The table as Markdown, with its title, warnings and notes."""
        rule = ["---:" if numeric else "---" for numeric in self.numeric]
        grid = [list(map(markdown_text, self.columns)), rule, *(map(markdown_text, row) for row in self.cells)]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in grid)
        notes = [*(f"Warning: {warning}" for warning in self.warnings), *self.notes]
        return "\n\n".join([f"### {markdown_text(self.title)}", lines, *map(markdown_text, notes)]) + "\n"

    def latex_tabular(self) -> str:
        """The table as a booktabs `tabular`, with its warnings as comments."""
        alignment = "".join("r" if numeric else "l" for numeric in self.numeric)
        rows = [list(map(latex_text, row)) for row in (self.columns, *self.cells)]
        return "\n".join([*latex_comments(self.warnings), tabular(alignment, rows)]) + "\n"


def tabular(alignment: str, rows: Sequence[Sequence[str]], ruled: bool = True) -> str:
    """A LaTeX `tabular` of cells that are LaTeX already. The first row is its head."""
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [r"\toprule", head, r"\midrule", *body, r"\bottomrule"] if ruled else [head, *body]
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *lines, r"\end{tabular}"])


def markdown_text(text: str) -> str:
    """Text escaped for Markdown. A bracket is escaped only where it could start a link, to keep intervals plain."""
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
    """Text escaped for LaTeX. Hyphens are kept apart, so that they do not join into a dash."""
    return "{}".join("".join(map(_latex_character, part)) for part in re.split("(?<=-)(?=-)", printable(text)))


def latex_comments(warnings: Iterable[str]) -> list[str]:
    """Warnings as lines of LaTeX comment."""
    return [f"% Warning: {latex_text(warning)}" for warning in warnings]
