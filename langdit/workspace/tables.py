"""The four tables and the probes' curves, as DataFrames."""

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields

import pandas as pd

from langdit.config.evaluations import Evaluation
from langdit.registry.metrics import ERROR_UNITS, METRICS, is_possible_bound
from langdit.text import listed
from langdit.workspace.results import EVALUATION_KEYS, RUN_KEYS, RunRows, TableRow
from langdit.workspace.stores.documents import DamageWarning

_ALWAYS_MEASURED = [name for name, metric in METRICS.items() if metric.stage != "bounds"]
_LEADING_COLUMNS = {
    "runs": ["status", "parameters", "scale"],
    "metrics": ["step", "metric", "value", "scale"],
    "evaluations": [*EVALUATION_KEYS[:-1], *_ALWAYS_MEASURED, "evaluation_id", "scale"],
    "samples": [*EVALUATION_KEYS, "sample_id", "token_ids", "text", "nll_sum", "scored_tokens", "scale"],
    "probes": ["step", "probe", "series", "x", "value", "axis", "family", "probe_id", "scale"],
}
_BOUNDS = ("nelbo", "ode_bound")
_MOST_NAMED = 6
TABLES = tuple(_LEADING_COLUMNS)
IMPOSSIBLE = "impossible_bound"
"""The column of `evaluations` that names a bound which was blanked. It exists only if there is one."""


@dataclass(frozen=True)
class Tables:
    """The four DataFrames that `langdit.analysis.load` gives.

    Attributes:
        runs: A row for each variant and seed, with its status and settings.
        metrics: A row for each value that was logged in training.
        evaluations: A row for each evaluation of a checkpoint. `gen_ppl_se` and `gen_ppl_byte_se` are in ln units.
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


def _without_impossible(evaluations: pd.DataFrame, name: str) -> pd.DataFrame:
    """Blanks a stored bound that no model can have, with its terms, its error and its figure a byte."""
    figures = evaluations.reindex(columns=[name, f"{name}_se"]).to_numpy(float, na_value=math.nan)
    is_wrong = [not math.isnan(value) and not is_possible_bound(value, error) for value, error in figures]
    if not any(is_wrong):
        return evaluations
    runs = dict.fromkeys(f"{row.variant} seed {row.seed}" for row in evaluations[is_wrong].itertuples())
    warnings.warn(
        f"The stored {METRICS[name].label} of {listed(list(runs), _MOST_NAMED)} is negative or infinite, which no "
        "bound on −ln p can be. It is left out.",
        DamageWarning,
        stacklevel=2,
    )
    terms = [
        each for each in map(str, evaluations) if each.startswith(f"{name}_") and each not in Evaluation.model_fields
    ]
    blanked = evaluations.copy()
    blanked.loc[is_wrong, [name, *terms]] = math.nan
    blanked.loc[is_wrong, IMPOSSIBLE] = METRICS[name].label
    return blanked


def checked_evaluations(evaluations: pd.DataFrame) -> pd.DataFrame:
    """The `evaluations` table as it is shown: without impossible bounds, and with the units of its errors."""
    for name in _BOUNDS:
        evaluations = _without_impossible(evaluations, name)
    return evaluations.assign(**ERROR_UNITS)


def frame_of(name: str, rows: list[TableRow]) -> pd.DataFrame:
    """The rows of one of the tables as a DataFrame, with its key columns first."""
    frame = pd.DataFrame(rows)
    leading = RUN_KEYS + _LEADING_COLUMNS[name]
    for curve in frame.filter(regex="^curve_"):  # A baseline has none, which an export gives as None.
        frame[curve] = frame[curve].where(frame[curve].notna(), None)
    frame = frame.reindex(columns=leading + [column for column in frame if column not in leading])
    return checked_evaluations(frame) if name == "evaluations" else frame


def build_tables(results: Iterable[RunRows]) -> Tables:
    """The four tables, from the rows of each run."""
    names = [field.name for field in fields(Tables)]
    rows: dict[str, list[TableRow]] = {name: [] for name in names}
    for of_one_run in results:
        for name in names:
            rows[name] += of_one_run[name]
    return Tables(**{name: frame_of(name, rows.pop(name)) for name in names})


def build_probes(results: Iterable[RunRows]) -> pd.DataFrame:
    """The probes' curves, from the rows of each run. `axis` says what a row's x is."""
    return frame_of("probes", [row for of_one_run in results for row in of_one_run["probes"]])
