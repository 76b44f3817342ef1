"""The four tables, from a workspace, an export or MLflow."""

import json
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import parquet

from langdit.errors import InputError, first_line
from langdit.spec.contents import user_path
from langdit.spec.metrics import METRICS
from langdit.workspace.results import EVALUATION_KEYS, RUN_KEYS, Rows, read_results
from langdit.workspace.rounds import as_far_as_done
from langdit.workspace.store import FORMAT, LocalStore, check_format
from langdit.workspace.studies import find_study, studies_of
from langdit.workspace.workspace import Workspace

_ALWAYS_MEASURED = [name for name, metric in METRICS.items() if metric.stage != "bounds"]
_LEADING_COLUMNS = {
    "runs": ["status", "parameters", "scale"],
    "metrics": ["step", "metric", "value", "scale"],
    "evaluations": [*EVALUATION_KEYS[:-1], *_ALWAYS_MEASURED, "evaluation_id", "scale"],
    "samples": [*EVALUATION_KEYS, "sample_id", "token_ids", "text", "nll_sum", "scored_tokens", "scale"],
}
_FORMAT_KEY = b"langdit_format"


@dataclass(frozen=True)
class Tables:
    """Read them as `tables.runs` or `tables["runs"]`, or unpack them in this order."""

    runs: pd.DataFrame
    metrics: pd.DataFrame
    evaluations: pd.DataFrame
    samples: pd.DataFrame

    def keys(self) -> list[str]:
        return [field.name for field in fields(self)]

    def __getitem__(self, name: str) -> pd.DataFrame:
        frame: pd.DataFrame = vars(self)[name]
        return frame

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return iter(vars(self).values())


def _frame(name: str, rows: list[dict[str, Any]]) -> pd.DataFrame:
    frame, leading = pd.DataFrame(rows), RUN_KEYS + _LEADING_COLUMNS[name]
    for curve in frame.filter(regex="^curve_"):  # A baseline has none, which an export gives as None.
        frame[curve] = frame[curve].where(frame[curve].notna(), None)
    return frame.reindex(columns=leading + [column for column in frame if column not in leading])


def build_tables(results: Iterable[Rows]) -> Tables:
    rows: Rows = {name: [] for name in _LEADING_COLUMNS}
    for of_one_run in results:
        for sample in of_one_run["samples"]:
            sample["token_ids"] = np.array(sample["token_ids"], np.int32)
        for name, members in of_one_run.items():
            rows[name] += members
    return Tables(**{name: _frame(name, members) for name, members in rows.items()})


def _storable(frame: pd.DataFrame) -> pyarrow.Table:
    """Plugins may give one setting values of several types, which Parquet can hold only as JSON."""
    frame = frame.copy()
    for column in frame.columns[frame.dtypes == object]:  # noqa: E721
        try:
            pyarrow.array(frame[column], from_pandas=True)
        except pyarrow.ArrowException:
            frame[column] = frame[column].map(json.dumps)
    table = pyarrow.Table.from_pandas(frame, preserve_index=False)
    return table.replace_schema_metadata(table.schema.metadata | {_FORMAT_KEY: str(FORMAT).encode()})


def write_export(tables: Tables, folder: Path) -> None:
    for name in tables.keys():  # noqa: SIM118
        with LocalStore(folder).writing(f"{name}.parquet") as file:
            parquet.write_table(_storable(tables[name]), file)


def _read_exported(file: Path) -> pd.DataFrame:
    try:
        table = parquet.read_table(file, partitioning=None)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {file} of the export: {type(error).__name__}: {first_line(error)}") from None
    check_format(int((table.schema.metadata or {}).get(_FORMAT_KEY, FORMAT)), file)
    frame: pd.DataFrame = table.to_pandas()
    return frame


def _load_study(location: str, name: str, samples: bool) -> Tables:
    workspace = None if "://" in location and not location.startswith("s3://") else Workspace(location)
    if workspace is None or not workspace.exists:
        raise InputError(f"{location} is not a workspace, and only a workspace has studies.")
    layouts = [as_far_as_done(workspace, each) for each in find_study(workspace, name).layouts]
    runs = (run for layout in layouts for run in layout.runs)
    return build_tables(read_results(workspace, run, samples=samples) for run in runs)


def load(path: str | Path, study: str | None = None, *, samples: bool = True) -> Tables:
    """The runs, metrics, evaluations and samples of a workspace, an export or an MLflow address.

    A workspace or an address gives every sweep as it was last run, with a warning if that leaves runs out. `study`
    chooses one of a workspace's studies instead. `samples=False` spares a workspace's samples.
    """
    location = str(path)
    if study is not None:
        return _load_study(location, study, samples)
    if location.endswith(".db") and "://" not in location:
        location = f"sqlite:///{Path(location).resolve()}"
    if "://" in location and not location.startswith("s3://"):
        from langdit.tracking.reader import read_mlflow

        return build_tables(read_mlflow(location))
    export = user_path(location)
    if (export / "runs.parquet").exists():
        return Tables(**{name: _read_exported(export / f"{name}.parquet") for name in _LEADING_COLUMNS})
    workspace = Workspace(location)
    if not workspace.exists:
        raise InputError(f"{location} is not a workspace, an export or an MLflow address.")
    recorded = workspace.recorded_runs()
    runs = [run for run in recorded if run.current]
    if left_out := {run.run_id for run in recorded} - {run.run_id for run in runs}:
        names = [each.name for each in studies_of(workspace) if each.has_any(left_out)]
        warnings.warn(
            f"{len(left_out)} run(s) are left out, since a later command ran their sweep with other settings. "
            f"To read them, give study= one of: {', '.join(names)}.",
            stacklevel=2,
        )
    return build_tables(read_results(workspace, run, samples=samples) for run in runs)
