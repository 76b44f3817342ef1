"""Results as DataFrames, statistics and reports. `load`, `Tables` and `ladder_table` are public."""

from langdit.analysis.frames import Tables, load
from langdit.analysis.ladder import ladder_table

__all__ = ["Tables", "ladder_table", "load"]
