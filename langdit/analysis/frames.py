"""The four tables, from a workspace, an export or MLflow."""

import json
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
from langdit.workspace.results import TrialResults, read_results
from langdit.workspace.store import FORMAT, LocalStore, check_format
from langdit.workspace.workspace import Workspace

TRIAL_KEYS = ["sweep", "variant", "seed", "run_id"]
_EVALUATION_KEYS = ["step", "nfe", "temperature", "protocol", "scorer", "evaluation_id"]
_LEADING_COLUMNS = {
    "runs": ["status", "parameters", "scale"],
    "metrics": ["step", "metric", "value", "scale"],
    "evaluations": [*_EVALUATION_KEYS[:-1], "gen_ppl", "gen_ppl_byte", "entropy", "nelbo", "evaluation_id", "scale"],
    "samples": [*_EVALUATION_KEYS, "sample_id", "token_ids", "text", "nll_sum", "scored_tokens", "scale"],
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
    frame, leading = pd.DataFrame(rows), TRIAL_KEYS + _LEADING_COLUMNS[name]
    return frame.reindex(columns=leading + [column for column in frame if column not in leading])


def _evaluation_row(record: dict[str, Any]) -> dict[str, Any]:
    settings = dict(record["settings"])
    settings["eval_seed"] = settings.pop("seed")
    curves = {f"curve_{name}": values for name, values in record["curves"].items()}
    named = {"step": record["step"], "evaluation_id": record["id"], "label": record["label"]}
    return {**named, **settings, **record["metrics"], **record["cost"], **curves, **record["provenance"]}


def build_tables(results: Iterable[TrialResults]) -> Tables:
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in _LEADING_COLUMNS}
    for trial in results:
        keys = {key: trial.row[key] for key in (*TRIAL_KEYS, "scale")}
        rows["runs"].append(trial.row)
        rows["metrics"] += [
            keys | {"step": step, "metric": name, "value": value} for step, name, value in sorted(trial.metrics)
        ]
        for record, samples in trial.evaluations:
            evaluation = _evaluation_row(record)
            rows["evaluations"].append(keys | evaluation)
            named = keys | {key: evaluation[key] for key in _EVALUATION_KEYS}
            rows["samples"] += [
                named | sample | {"token_ids": np.array(sample["token_ids"], np.int32)} for sample in samples
            ]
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


def load(path: str | Path, *, samples: bool = True) -> Tables:
    """The runs, metrics, evaluations and samples of a workspace, an export or an MLflow address.

    A workspace or an address gives every sweep, as it was last run. `samples=False` spares a workspace's samples.
    """
    location = str(path)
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
    trials = (trial for trial in workspace.recorded_trials() if trial.current)
    return build_tables(read_results(workspace, trial, samples=samples) for trial in trials)
