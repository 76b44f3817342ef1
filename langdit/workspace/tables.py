"""The four tables, as DataFrames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields

import pandas as pd

from langdit.registry.metrics import METRICS
from langdit.workspace.results import EVALUATION_KEYS, RUN_KEYS, RunRows, TableRow

_ALWAYS_MEASURED = [name for name, metric in METRICS.items() if metric.stage != "bounds"]
_LEADING_COLUMNS = {
    "runs": ["status", "parameters", "scale"],
    "metrics": ["step", "metric", "value", "scale"],
    "evaluations": [*EVALUATION_KEYS[:-1], *_ALWAYS_MEASURED, "evaluation_id", "scale"],
    "samples": [*EVALUATION_KEYS, "sample_id", "token_ids", "text", "nll_sum", "scored_tokens", "scale"],
}
TABLES = tuple(_LEADING_COLUMNS)


@dataclass(frozen=True)
class Tables:
    """The four DataFrames that `langdit.analysis.load` gives.

    Attributes:
        runs: A row for each variant and seed, with its status and settings.
        metrics: A row for each value that was logged in training.
        evaluations: A row for each evaluation of a checkpoint.
        samples: A row for each generated text.

    Example:
        >>> tables = langdit.analysis.load("runs", study="slow-rate")
        >>> tables.runs is tables["runs"]
        True
        >>> runs, metrics, evaluations, samples = tables
    """

    runs: pd.DataFrame
    metrics: pd.DataFrame
    evaluations: pd.DataFrame
    samples: pd.DataFrame

    def keys(self) -> list[str]:
        """The names of the four tables."""
        return [field.name for field in fields(self)]

    def __getitem__(self, name: str) -> pd.DataFrame:
        frame: pd.DataFrame = vars(self)[name]
        return frame

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return iter(vars(self).values())


def frame_of(name: str, rows: list[TableRow]) -> pd.DataFrame:
    """The rows of one of the four tables as a DataFrame, with its key columns first."""
    frame = pd.DataFrame(rows)
    leading = RUN_KEYS + _LEADING_COLUMNS[name]
    for curve in frame.filter(regex="^curve_"):  # A baseline has none, which an export gives as None.
        frame[curve] = frame[curve].where(frame[curve].notna(), None)
    return frame.reindex(columns=leading + [column for column in frame if column not in leading])


def build_tables(results: Iterable[RunRows]) -> Tables:
    """The four tables, from the rows of each run."""
    rows: dict[str, list[TableRow]] = {name: [] for name in TABLES}
    for of_one_run in results:
        for name, members in of_one_run.items():
            rows[name] += members
    return Tables(**{name: frame_of(name, rows.pop(name)) for name in TABLES})
