"""A summary in the terminal: the findings, a forest plot, the main table in 80 columns, and then the other tables."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import filterfalse

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from langdit.console import UNWRAPPED, messages, print_line, print_table, results_console
from langdit.registry.metrics import ENTROPY, TRANSITION_KL
from langdit.report import formatting, wording
from langdit.report.summary import Summary
from langdit.report.tables import published
from langdit.report.tables.comparisons import FAMILY_TABLES
from langdit.report.tables.table import Table
from langdit.report.tables.variants import ERRORS_NOTE, UNITS_NOTE
from langdit.stats.findings import Findings
from langdit.text import printable

_WIDTH = 80
_PLOT_WIDTH = 38
_IN_THE_MAIN_TABLE = ("table4", *(name for name, _ in FAMILY_TABLES.values()))
_WRAPPED = ("Comparison", "Step", "Finding", "Variant", "Best value", "Measure", "Remark")
_NEVER_SPLIT = ("best", "trends", "multipliers")
"""Their first column alone does not tell their rows apart."""


def _forest_lines(findings: Findings) -> Iterator[tuple[str, str]]:
    """(label, plot) for each contrast, and last the axis."""
    estimates = [contrast.estimate for contrast in findings.headlines]
    spans = [(each.low, each.high) if each.n > 1 else (each.mean, each.mean) for each in estimates]
    low = min(0, *(start for start, _ in spans))
    high = max(0, *(end for _, end in spans))

    def column(value: float) -> int:
        return round((value - low) / (high - low or 1) * (_PLOT_WIDTH - 1))

    for contrast, (start, end) in zip(findings.headlines, spans, strict=True):
        plot = ["-" if column(start) <= place <= column(end) else " " for place in range(_PLOT_WIDTH)]
        plot[column(0)] = "|"
        plot[column(contrast.estimate.mean)] = "o" if contrast.finding == "open" else "#"
        comparison = contrast.comparison
        yield f"{wording.title(findings, comparison)}  {wording.rung_change(findings, comparison)}", "".join(plot)
    left, right = (formatting.signed(findings.metric, end) for end in (low, high))
    yield "(o open, # settled, | no difference)", left + right.rjust(_PLOT_WIDTH - len(left))


def _print_forest(console: Console, summary: Summary) -> None:
    grid = Grid.grid(padding=(0, 1))
    grid.add_column(overflow="fold")
    grid.add_column(no_wrap=True)
    for label, plot in _forest_lines(summary.findings):
        grid.add_row(Text(printable(label.strip())), Text(plot))
    console.print(grid, width=min(console.width, _WIDTH))


def _print_narrow(console: Console, table: Table, title: str) -> None:
    """Names and reasons wrap, and numbers never do."""
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column, numeric in zip(table.columns, table.numeric, strict=True):
        whole = column not in _WRAPPED
        grid.add_column(Text(printable(column)), justify="right" if numeric else "left", overflow="fold", no_wrap=whole)
    for row in table.cells:
        grid.add_row(*map(Text, row))
    console.print(Text(printable(title), "bold"), grid, width=min(console.width, _WIDTH))


def print_provisional(summary: Summary) -> None:
    """Prints the main table among the messages, while runs are still going."""
    title = f"Provisional, while other seeds run. {summary.plan.name}: {summary.overview.title}"
    _print_narrow(messages, summary.overview, title)


def _each_variant(findings: Findings, quality: Table) -> Table:
    """The headline with its interval, and the means of the few others that say whether to trust it."""
    # Repetition cannot win the KL, so that needs no entropy beside it, and the excess says more than the NELBO.
    usual = () if findings.metric == TRANSITION_KL else (findings.likelihood, ENTROPY)
    others = [each.label for each in (*usual, *findings.further_metrics)]
    left_out = [ERRORS_NOTE] if usual else [ERRORS_NOTE, UNITS_NOTE]
    columns = dict.fromkeys(["Variant", "Step", "Seeds", findings.metric.label, *others, "Calls", "Sampling FLOPs"])
    rows = [{column: row.get(column, "") for column in columns} for row in quality.rows]
    for row in rows:
        row |= {column: re.sub(r" \[.*\]", "", row[column]) for column in others if column != findings.metric.label}
    return Table(quality.name, "Each variant", rows, [note for note in quality.notes if note not in left_out])


def _further_tables(summary: Summary) -> Iterator[Table]:
    """What the main table has not said. The report has them all, whole."""
    for table in filterfalse(summary.is_background, summary.tables):
        if table.name == "quality":
            yield _each_variant(summary.findings, table)
        elif published.COLUMN in table.columns or not table.name.startswith(_IN_THE_MAIN_TABLE):
            yield table


def _print_sentences(console: Console, sentences: Sequence[str]) -> None:
    width = None if console.width == UNWRAPPED else min(console.width, _WIDTH)
    for sentence in map(printable, sentences):
        lines = textwrap.wrap(sentence, width - 2, break_on_hyphens=False) if width else [sentence]
        console.print(Text("- " + "\n  ".join(lines)))


def print_summary(summary: Summary) -> None:
    """Prints a sweep's findings, warnings and tables."""
    console = results_console()
    said = set(summary.overview.notes)
    print_line(summary.plan.heading, "bold")
    _print_sentences(console, summary.sentences)
    if summary.findings.headlines:
        print_line(summary.terms, "dim")
    for warning in summary.warnings:
        print_line(f"Warning: {warning}", "yellow")
    if summary.findings.headlines:
        print_line()
        _print_forest(console, summary)
    if summary.overview.rows:
        print_line()
        _print_narrow(console, summary.overview, summary.overview.title)
        for note in summary.overview.notes:
            print_line(note, "dim")
    for table in _further_tables(summary):
        print_line()
        if table.name in _NEVER_SPLIT:
            _print_narrow(console, table, table.title)
        else:
            left = [column for column, numeric in zip(table.columns, table.numeric, strict=True) if not numeric]
            print_table(table.title, table.columns, table.cells, left)
        for note in table.notes:
            if note not in said:
                print_line(note, "dim")
        said.update(table.notes)
    if summary.scale_note:
        print_line()
        print_line(summary.scale_note, "dim")
