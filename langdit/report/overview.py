"""Every comparison under the headline metric alone: the main table."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from langdit.report import cells
from langdit.report.table import Table
from langdit.stats.comparisons import all_comparisons
from langdit.stats.contrasts import Row, headline_row
from langdit.stats.results import Study
from langdit.sweep.comparison import Comparison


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
