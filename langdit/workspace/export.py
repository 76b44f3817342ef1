"""An export: the tables as Parquet files, written in memory that does not grow with the samples or the curves."""

import json
import tempfile
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow
from pyarrow import parquet

from langdit.errors import InputError, first_line
from langdit.workspace.results import RunRows, TableRow
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.stores.documents import FORMAT, check_format
from langdit.workspace.tables import TABLES, checked_evaluations, frame_of

_FORMAT_KEY = b"langdit_format"
ROWS_AT_ONCE = {"metrics": 50_000, "samples": 1024, "probes": 50_000}
"""The tables that are too large to hold."""


def _storable(frame: pd.DataFrame) -> pyarrow.Table:
    """Plugins may give one setting values of several types, which Parquet can hold only as JSON."""
    for column in frame.columns[frame.dtypes == object]:  # noqa: E721
        try:
            pyarrow.array(frame[column], from_pandas=True)
        except pyarrow.ArrowException:
            frame[column] = frame[column].map(json.dumps)
    return pyarrow.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata(None)


class _Parts:
    """A table's parts wait on disk, since a later run may bring a column that the file's schema must have."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._folder = folder
        self._files: list[Path] = []
        self._schema = pyarrow.schema([])
        self._waiting: list[TableRow] = []
        self.count = 0

    def add(self, rows: Iterable[TableRow]) -> None:
        most = ROWS_AT_ONCE.get(self._name)
        remaining = iter(rows)
        while True:
            self._waiting += islice(remaining, None if most is None else most - len(self._waiting))
            if len(self._waiting) != most:
                return
            self._spill()

    def _spill(self) -> None:
        table = _storable(frame_of(self._name, self._waiting))
        self._schema = pyarrow.unify_schemas([self._schema, table.schema], promote_options="permissive")
        self._files.append(self._folder / f"{self._name}-{len(self._files)}")
        parquet.write_table(table, self._files[-1])
        self.count += len(table)
        self._waiting = []

    def write(self, file: Path) -> None:
        if self._waiting or not self._files:
            self._spill()
        schema = self._schema.with_metadata({_FORMAT_KEY: str(FORMAT)})
        with parquet.ParquetWriter(file, schema) as writer:
            for part in self._files:
                tables = [schema.empty_table(), parquet.ParquetFile(part).read(use_threads=False)]
                writer.write_table(pyarrow.concat_tables(tables, promote_options="permissive").cast(schema))
                part.unlink()


def _refuse_foreign_files(folder: Path) -> None:
    for file in (folder / f"{name}.parquet" for name in TABLES):
        metadata = None
        with suppress(OSError, pyarrow.ArrowException):
            metadata = parquet.read_schema(file).metadata
        if file.exists() and _FORMAT_KEY not in (metadata or {}):
            raise InputError(f"{file} is not from an export, so it is not written over. Choose another --out.")


def write_export(results: Iterable[RunRows], folder: Path) -> dict[str, int]:
    """Writes the Parquet files, and gives the number of rows in each."""
    _refuse_foreign_files(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".langdit-", dir=folder) as scratch:
        tables = {name: _Parts(name, Path(scratch)) for name in TABLES}
        for of_one_run in results:
            for name, rows in of_one_run.items():
                tables[name].add(rows)
        for name, parts in tables.items():
            with LocalStore(folder).writing(f"{name}.parquet") as file:
                parts.write(file)
    return {name: parts.count for name, parts in tables.items()}


def read_exported(folder: Path, name: str, steps: Collection[int] | None = None) -> pd.DataFrame:
    """One table of an export. Only the rows of `steps` are read, if they are given."""
    file = folder / f"{name}.parquet"
    try:
        schema = parquet.read_schema(file)
        check_format(int((schema.metadata or {}).get(_FORMAT_KEY, FORMAT)), file)
        if steps is None:
            table = parquet.read_table(file, partitioning=None)
        elif steps:
            table = parquet.read_table(file, partitioning=None, filters=[("step", "in", list(steps))])
        else:
            table = schema.empty_table()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {file} of the export: {type(error).__name__}: {first_line(error)}") from None
    frame: pd.DataFrame = table.to_pandas()
    return checked_evaluations(frame) if name == "evaluations" else frame
