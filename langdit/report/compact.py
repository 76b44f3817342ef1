"""The main table for a paper: as wide as one column, never scaled, and in need of booktabs alone."""

import re
from collections.abc import Sequence

from langdit.report import cells, formatting
from langdit.report.overview import Headline, title_of
from langdit.report.table import latex_comments, latex_text
from langdit.stats.contrasts import Row, shown
from langdit.stats.results import Study

_LONGEST_PIECE = 14


def _breakable(text: str) -> str:
    """A long word may break, so that no name can widen the table."""
    pieces = re.split(rf"(\S{{{_LONGEST_PIECE}}})(?=\S{{3}})", text)
    return "".join(latex_text(piece) + r"\allowbreak{}" * (place % 2) for place, piece in enumerate(pieces))


def _figures(study: Study, row: Row) -> list[str]:
    effect, _, interval = formatting.change(study.metric, shown(row)).replace("%", "").partition(" ")
    return [str(row["n"]), f"${effect}$", f"${interval}$" if interval else "", latex_text(cells.finding(row))]


def _note(study: Study, rows: Sequence[Row], step: str) -> str:
    metric = study.metric
    return (
        f"Difference in {metric.label}{f' at step {step}' if step else ''}; {metric.better} is better. "
        f"{study.interval.capitalize()} t intervals over n seeds. Findings are Holm-corrected; negligible is within "
        f"±{formatting.amount(metric, study.margin)}."
    ) + " *Open only after that correction." * any(map(cells.open_by_correction, rows))


def _tabular(columns: str, rows: Sequence[Sequence[str]], ruled: bool = False) -> list[str]:
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [r"\toprule", head, r"\midrule", *body, r"\bottomrule"] if ruled else [head, *body]
    return [rf"\begin{{tabular}}{{{columns}}}", *lines, r"\end{tabular}%"]


def compact_latex(study: Study, headlines: Sequence[Headline], warnings: Sequence[str]) -> str:
    found = [(each.comparison, each.row) for each in headlines if each.row]
    steps = [cells.step_text(study, study.steps_for(comparison)) for comparison, _ in found]
    shared_step = steps[0] if len(set(steps)) == 1 else ""
    head = ["$n$", r"$\Delta$" + r" (\%)" * study.metric.logarithmic, r"95\% interval", "Finding"]
    figures = [_figures(study, row) for _, row in found]
    names = [
        r"\raggedright " + _breakable(title_of(study, comparison) + ("" if shared_step else f", step {step}"))
        for (comparison, _), step in zip(found, steps, strict=True)
    ]
    widest = [max(column, key=len) for column in zip(*figures, strict=True)]
    rows = [[name, *own] for name, own in zip(["Comparison", *names], [head, *figures], strict=True)]
    note = latex_text(_note(study, [row for _, row in found], shared_step))
    lines = [
        *latex_comments(warnings),
        r"\noindent\begin{minipage}{\columnwidth}\footnotesize\setlength{\tabcolsep}{3pt}%",
        "% The names get the width that the other columns leave.",
        r"\sbox0{%",
        *_tabular("rrrl", [head, widest]),
        r"}\edef\nameswidth{\the\dimexpr\linewidth-\wd0-2pt}%",
        *_tabular(r"@{}p{\nameswidth}rrrl@{}", rows, ruled=True),
        rf"\par\smallskip\scriptsize\raggedright {note}",
        r"\end{minipage}",
    ]
    return "\n".join(lines) + "\n"
