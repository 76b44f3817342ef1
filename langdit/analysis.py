"""Results as DataFrames, statistics and reports. `load`, `Tables` and `ladder_table` are public."""

from langdit.api.loading import load
from langdit.report.ladder import ladder_table
from langdit.workspace.tables import Tables

__all__ = ["Tables", "ladder_table", "load"]
