"""A sweep's findings as text: what the terminal, a report and a notebook show."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from langdit.registry.metrics import CHAIN_METRICS
from langdit.report import evidence, rounds
from langdit.report.sentences import finding_sentences, terms, untold
from langdit.report.tables import appendix, budgets, comparisons, frames, outside, published, variants
from langdit.report.tables.ladder import table_4
from langdit.report.tables.table import Table
from langdit.report.warnings import warnings_for
from langdit.stats.adaptive import Progress
from langdit.stats.findings import Findings
from langdit.sweep.plan import SweepPlan
from langdit.text import listed


@dataclass(frozen=True)
class Summary:
    """One sweep's findings, with their sentences, warnings and tables. Each is made when it is first asked for."""

    plan: SweepPlan
    findings: Findings
    progress: Progress | None
    """None without an `until` rule."""

    @property
    def is_empty(self) -> bool:
        """Whether there is no result, and no failure to explain."""
        failed = self.findings.shown_runs["status"].isin(["failed", "diverged"]).any()
        has_tried = any(curve.means or curve.failed for curve in self.findings.searches.values())
        return not (failed or has_tried) and not any(self.findings.history[name] for name in self.findings.shown)

    @cached_property
    def sentences(self) -> list[str]:
        """The findings, as sentences."""
        sentences = finding_sentences(self.findings)
        if self.progress:
            sentences.append(rounds.outcome(self.plan, self.findings, self.progress))
        return sentences

    @cached_property
    def terms(self) -> str:
        """Explains the words that the sentences use."""
        return terms(self.findings)

    @cached_property
    def warnings(self) -> list[str]:
        """The reasons to read the findings with care."""
        found = warnings_for(self.findings)
        # Seeds that are picked once their results are known can make any finding.
        if left_out := sorted(self.plan.seeds_left_out):
            every = ",".join(map(str, sorted({*left_out, *self.plan.all_seeds})))
            found.append(
                f"This leaves out results of the same sweep at seed {listed(list(map(str, left_out)))}, so its "
                f"findings are not the whole study's. --seeds {every} takes them in."
            )
        return found

    @cached_property
    def scale_note(self) -> str:
        """Says that the models are not the paper's, unless they are."""
        return published.scale_note(self.findings)

    @cached_property
    def overview(self) -> Table:
        """The main table: every comparison under the headline metric."""
        return comparisons.overview_table(self.findings)

    @cached_property
    def tables(self) -> list[Table]:
        """The other tables of results that have rows, and last the runs that are missing."""
        findings = self.findings
        tables = [
            evidence.evidence_table(findings, untold(findings)),
            comparisons.trend_table(findings),
            budgets.multiplier_table(findings),
            budgets.tuning_table(findings),
            *(table_4(findings, ladder) for ladder in findings.ladders),
            *comparisons.family_tables(findings),
            comparisons.measures_table(findings),
            variants.best_table(findings),
            variants.extended_table(findings),
            variants.quality_table(findings),
            outside.outside_table(findings),
            variants.sampling_table(findings),
            appendix.corpora_table(self.plan, findings),
        ]
        if not any(published.COLUMN in table.columns for table in tables):
            tables.append(published.published_table(findings))
        if self.progress:
            tables.append(rounds.rounds_table(self.plan, findings, self.progress.rule))
        tables.append(appendix.missing_table(findings))
        return [table for table in tables if table.rows]

    def is_background(self, table: Table) -> bool:
        """Whether few readers need it. The table of measures is an answer only if the sweep asked for more."""
        return table.name == "measures" and set(self.findings.further_metrics) <= set(CHAIN_METRICS)

    @cached_property
    def contrasts(self) -> pd.DataFrame:
        """Every contrast, unrounded, as in contrasts.csv."""
        return frames.contrasts_frame(self.plan.name, self.findings)

    @cached_property
    def seeds(self) -> pd.DataFrame:
        """Every run's values, unrounded, as in seeds.csv."""
        return frames.seeds_frame(self.plan.name, self.findings)

    @cached_property
    def outside(self) -> pd.DataFrame:
        """The outside samples' values, unrounded, as in outside.csv."""
        return frames.outside_frame(self.plan.name, self.findings)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """Every contrast of curves, unrounded, as in curves.csv."""
        return frames.curves_frame(self.plan.name, self.findings)

    @cached_property
    def trends(self) -> pd.DataFrame:
        """Every trend with size, unrounded, as in trends.csv."""
        return frames.trends_frame(self.plan.name, self.findings)

    @cached_property
    def multipliers(self) -> pd.DataFrame:
        """Every compute multiplier, unrounded, as in multipliers.csv."""
        return frames.multipliers_frame(self.plan.name, self.findings)


def all_contrasts(summaries: Sequence[Summary]) -> pd.DataFrame:
    """The contrasts of several sweeps, as one table."""
    found = [summary.contrasts for summary in summaries if len(summary.contrasts)]
    return pd.concat(found or [summaries[0].contrasts], ignore_index=True)
