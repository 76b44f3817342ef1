"""The main table for a paper: as wide as one column, never scaled, and in need of booktabs alone."""

import re
from collections.abc import Sequence

from langdit.report import wording
from langdit.report.tables.notes import on_unusual_runs
from langdit.report.tables.table import latex_comments, latex_text, tabular
from langdit.report.tuning import on_tuned_values
from langdit.report.warnings import on_failed_runs
from langdit.stats.contrasts import Contrast
from langdit.stats.findings import Findings

_LONGEST_PIECE = 14


def _breakable(text: str) -> str:
    """A long word may break, so that no name can widen the table."""
    pieces = list(map(latex_text, re.split(rf"(\S{{{_LONGEST_PIECE}}})(?=\S{{3}})", text)))
    pieces[1::2] = [piece + r"\allowbreak{}" for piece in pieces[1::2]]
    return "".join(pieces)


def _figures(contrast: Contrast) -> list[str]:
    effect, _, interval = wording.effect(contrast).replace("%", "").partition(" ")
    return [
        str(contrast.estimate.n),
        f"${effect}$",
        f"${interval}$" if interval else "",
        latex_text(wording.finding(contrast)),
    ]


def compact_latex(findings: Findings, warnings: Sequence[str]) -> str:
    """The headline contrasts, as LaTeX to `\\input`."""
    metric = findings.metric
    steps = {contrast: wording.step_text(findings, contrast.steps) for contrast in findings.headlines}
    shared_step = steps[findings.headlines[0]] if len(set(steps.values())) == 1 else ""
    head = ["$n$", r"$\Delta$ (\%)" if metric.logarithmic else r"$\Delta$", r"95\% interval", "Finding"]
    rows = []
    for contrast, step in steps.items():
        name = wording.row_title(findings, contrast.comparison) + ("" if shared_step else f", step {step}")
        rows.append([r"\raggedright " + _breakable(name), *_figures(contrast)])
    _, *widest = (max(column, key=len) for column in zip(*rows, strict=True))
    note = (
        f"Difference in {metric.label}{f' at step {shared_step}' if shared_step else ''}; {metric.better} is better. "
        f"{findings.interval.capitalize()} t intervals over n seeds. Findings are Holm-corrected; negligible is within "
        f"{wording.margin(findings)}."
    )
    if any(contrast.open_by_correction for contrast in findings.headlines):
        note += " *Open only after that correction."
    remarks = [*on_tuned_values(findings), *on_failed_runs(findings), *on_unusual_runs(findings, findings.headlines)]
    note = " ".join([note, *remarks])
    lines = [
        *latex_comments(warnings),
        r"\noindent\begin{minipage}{\columnwidth}\footnotesize\setlength{\tabcolsep}{3pt}%",
        "% The names get the width that the other columns leave.",
        r"\sbox0{%",
        tabular("rrrl", [head, widest], ruled=False) + "%",
        r"}\edef\nameswidth{\the\dimexpr\linewidth-\wd0-2pt}%",
        tabular(r"@{}p{\nameswidth}rrrl@{}", [["Comparison", *head], *rows]) + "%",
        rf"\par\smallskip\scriptsize\raggedright {latex_text(note)}",
        r"\end{minipage}",
    ]
    return "\n".join(lines) + "\n"
