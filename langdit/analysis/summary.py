"""A sweep's results, read from the workspace and worked into tables."""

from dataclasses import dataclass

import pandas as pd

from langdit.analysis import doubts
from langdit.analysis.contrasts import contrast_frame
from langdit.analysis.frames import build_tables
from langdit.analysis.study import Study
from langdit.analysis.table import Table
from langdit.analysis.tables import result_tables
from langdit.spec.sweep import Sweep
from langdit.workspace.results import read_results
from langdit.workspace.workspace import Workspace


@dataclass(frozen=True)
class Summary:
    sweep: Sweep
    study: Study
    contrasts: pd.DataFrame
    tables: list[Table]
    """The results, and last the runs that are missing."""
    warnings: list[str]
    scale_note: str


def summarise(workspace: Workspace, sweep: Sweep, step: int | None = None) -> Summary:
    frames = build_tables(
        read_results(workspace, run, metrics=False, samples=False) for run in workspace.runs_of(sweep)
    )
    study = Study(frames.runs, frames.evaluations, sweep.comparisons, step)
    contrasts, missing = contrast_frame(study), doubts.missing_table(study)
    tables = result_tables(study, contrasts) + ([missing] if missing.rows else [])
    return Summary(sweep, study, contrasts, tables, doubts.warnings(study), doubts.scale_note(study))
