"""What `langdit.run` gives."""

from collections.abc import Sequence
from functools import cached_property
from html import escape

import pandas as pd

from langdit.orchestration.session import Failure
from langdit.report.summary import Summary, all_contrasts
from langdit.workspace.results import read_run_rows
from langdit.workspace.tables import Tables, build_tables
from langdit.workspace.workspace import Workspace


class Result:
    """The outcome of `langdit.run`. A notebook shows its findings and main table.

    Attributes:
        study: The study's name, for `langdit show` and `langdit report`.
        findings: What the comparisons found, as sentences.
        warnings: The reasons to read them with care.
        failures: A line for each run that failed or diverged.
        left_open: What each sweep still lacks, if its `budget` stopped it.

    Example:
        result = langdit.run("ladder", scale="smoke")
        print(result.findings[0])
        result.contrasts.query("headline and metric == 'nelbo'")
    """

    def __init__(
        self,
        workspace: Workspace,
        study_name: str,
        summaries: Sequence[Summary],
        failures: Sequence[Failure],
        left_open: Sequence[str] = (),
    ) -> None:
        self._workspace = workspace
        self.summaries = summaries
        self.failed_runs = failures
        self.study = study_name
        self.findings = [text for summary in summaries for text in summary.sentences]
        self.warnings = [text for summary in summaries for text in summary.warnings]
        self.failures = [f"{each.label} {each.status}: {each.cause}" for each in failures]
        self.left_open = list(left_open)

    @cached_property
    def table(self) -> pd.DataFrame:
        """Every comparison under the headline metric, as text."""
        frame = pd.concat([summary.overview.to_frame() for summary in self.summaries], ignore_index=True).fillna("")
        frame.attrs["warnings"] = self.warnings
        return frame

    @cached_property
    def contrasts(self) -> pd.DataFrame:
        """Every contrast, unrounded, as in a report's contrasts.csv."""
        return all_contrasts(self.summaries)

    @cached_property
    def tables(self) -> Tables:
        """The study's four tables, as from `langdit.analysis.load`. They are read when first asked for."""
        runs = (run for summary in self.summaries for run in summary.plan.runs)
        return build_tables(read_run_rows(self._workspace, run) for run in runs)

    def __repr__(self) -> str:
        lines = [*self.findings, *self.left_open, *(f"Warning: {text}" for text in (*self.warnings, *self.failures))]
        return "\n".join([f"Study {self.study}", *(f"- {line}" for line in lines)])

    def _repr_html_(self) -> str:
        parts = []
        for summary in self.summaries:
            table = summary.overview
            parts += [
                f"<h4>{escape(summary.plan.heading)} (study {escape(self.study)})</h4>",
                f"<ul>{''.join(f'<li>{escape(text)}</li>' for text in summary.sentences)}</ul>",
                *(f"<p><b>Warning:</b> {escape(text)}</p>" for text in summary.warnings),
                table.to_frame().to_html(index=False, border=0) if table.rows else "",
                *(f"<p><small>{escape(text)}</small></p>" for text in (*table.notes, summary.scale_note) if text),
            ]
        parts += [f"<p>{escape(text)}</p>" for text in self.left_open]
        parts += [f"<p><b>Failed:</b> {escape(text)}</p>" for text in self.failures]
        # The classes keep a notebook from reading dollar signs in users' text as maths.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
