"""Every comparison under the headline metric alone: the terminal's main table, and a paper's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from langdit.analysis import cells, formatting
from langdit.analysis.comparisons import all_comparisons
from langdit.analysis.contrasts import Row, headline_row, shown
from langdit.analysis.study import Study
from langdit.analysis.table import Table, latex_comments, latex_text
from langdit.spec.sweep import Comparison


@dataclass(frozen=True)
class Headline:
    comparison: Comparison
    row: Row | None
    """None while it has no contrast."""


def headlines_of(study: Study, contrasts: pd.DataFrame) -> list[Headline]:
    """The whole ladder comes before its rungs."""
    comparisons = sorted(all_comparisons(study), key=lambda each: each.family != "total")
    return [Headline(each, headline_row(study, contrasts, each)) for each in comparisons]


def title_of(study: Study, comparison: Comparison, between: str = " vs ") -> str:
    """It tells apart the comparisons of the same two variants."""
    ending = {"final": ", at their ends", "tuned": ", each at its best"}.get(comparison.family, "")
    return study.title(comparison, between) + ending


def change_of(study: Study, comparison: Comparison) -> str:
    """What a rung adds, where that is one setting and no label says it."""
    variant = study.variants[comparison.variant] if comparison.family == "ladder" else None
    return variant["change"] if variant and not variant["variant_label"] and ", " not in variant["change"] else ""


def overview_table(study: Study, headlines: Sequence[Headline]) -> Table:
    rows = [
        {
            "Comparison": title_of(study, each.comparison),
            "Step": cells.step_text(study, study.steps_for(each.comparison)),
            "Seeds": cells.seeds_of(study, each.comparison.weights, each.row["n"] if each.row else 0),
            study.metric.label: cells.contrast(study.metric, each.row),
            "Finding": cells.finding(each.row)
            if each.row
            else cells.why_no_contrast(study, each.comparison, study.metric),
            "Needs": cells.needs(each.row),
        }
        for each in headlines
    ]
    title = f"Differences in {study.metric.label} ({study.metric.better} is better)"
    judged = [each.row for each in headlines]
    return Table("overview", title, rows, [*cells.flag_notes(study, judged), *cells.findings_notes(study, judged)])


def _breakable(text: str) -> str:
    """A name may break after its signs, so that a long one cannot widen the table."""
    return r"\allowbreak{}".join(map(latex_text, re.findall(r"[^-_=,./]{1,16}[-_=,./]*|[-_=,./]+", text)))


def compact_latex(study: Study, headlines: Sequence[Headline], warnings: Sequence[str]) -> str:
    """As wide as one column of a paper, and never scaled. It needs booktabs alone."""
    metric, found = study.metric, [(each.comparison, each.row) for each in headlines if each.row]
    steps = [cells.step_text(study, study.steps_for(comparison)) for comparison, _ in found]
    lines = []
    for (comparison, row), step in zip(found, steps, strict=True):
        name = title_of(study, comparison) + (f", step {step}" if len(set(steps)) > 1 else "")
        effect, _, interval = formatting.change(metric, shown(row)).replace("%", "").partition(" ")
        numbers = (f"${text}$" if text else "" for text in (effect, interval))
        lines.append([rf"\raggedright {_breakable(name)}", str(row["n"]), *numbers, latex_text(cells.finding(row))])
    margin = formatting.amount(metric, study.margin)
    note = (
        f"Change in {metric.label}{f' at step {steps[0]}' * (len(set(steps)) == 1)}; {metric.better} is better. "
        f"{study.interval.capitalize()} t intervals over n seeds. Findings are Holm-corrected; negligible is within "
        f"±{margin}." + " *Open only after that correction." * any(cells.open_by_correction(row) for _, row in found)
    )
    unit = r" (\%)" * metric.logarithmic
    return "\n".join(
        [
            *latex_comments(warnings),
            r"\begingroup\footnotesize\setlength{\tabcolsep}{2pt}\noindent",
            r"\begin{tabular*}{\columnwidth}{@{\extracolsep{\fill}}p{\dimexpr\columnwidth-19em}rrrl@{}}",
            r"\toprule",
            rf"Comparison & $n$ & $\Delta${unit} & 95\% interval & Finding \\",
            r"\midrule",
            *(" & ".join(line) + r" \\" for line in lines),
            r"\bottomrule",
            rf"\multicolumn{{5}}{{@{{}}p{{\columnwidth}}@{{}}}}{{\scriptsize\raggedright {latex_text(note)}}}",
            r"\end{tabular*}\endgroup",
            "",
        ]
    )
