"""Results as DataFrames, for an analysis of your own.

Example:
    tables = langdit.analysis.load("runs")
    print(langdit.analysis.ladder_table(tables).to_markdown())
"""

from langdit.api.ladder import ladder_table
from langdit.api.loading import load, load_probes
from langdit.workspace.tables import Tables

__all__ = ["Tables", "ladder_table", "load", "load_probes"]
