"""Results as DataFrames, statistics and reports. `load`, `Tables` and `ladder_table` are public."""

from langdit.analysis.frames import Tables
from langdit.analysis.ladder import ladder_table
from langdit.analysis.loading import load

__all__ = ["Tables", "ladder_table", "load"]
