"""`load` and `load_probes`: the tables of a workspace, a pack, an export or MLflow."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from operator import index
from pathlib import Path

import pandas as pd

from langdit.api.study_lookup import require_study, with_finished_rounds
from langdit.errors import InputError
from langdit.files import user_path
from langdit.sweep.run import Run
from langdit.workspace.export import read_exported
from langdit.workspace.packs.archive import is_pack
from langdit.workspace.packs.reading import open_pack
from langdit.workspace.results import RunRows, read_run_rows
from langdit.workspace.studies.merging import merged
from langdit.workspace.tables import Tables, build_probes, build_tables
from langdit.workspace.workspace import Workspace


def _runs_of_studies(workspace: Workspace, names: Iterable[str]) -> list[Run]:
    """A run that two of the studies share under one name is read once, with the evaluations of both."""
    plans = [plan for name in names for plan in require_study(workspace, name).plans]
    runs = merged(run for plan in plans for run in with_finished_rounds(workspace, plan).runs)
    trainings = Counter(run.address for run in runs)
    for run in runs:
        if trainings[run.address] > 1:
            raise InputError(
                f"one of these studies retrained {run.label}, so their rows could not be told apart. Load them singly."
            )
    return runs


def _current_runs(workspace: Workspace) -> list[Run]:
    recorded = workspace.recorded_runs()
    left_out = {run.key for run in recorded.superseded}
    left_out -= {run.key for run in recorded.current}
    if left_out:
        studies = workspace.studies.all()
        names = [each.name for each in studies if any(run.key in left_out for run in each.runs)]
        warnings.warn(
            f"{len(left_out)} run(s) are left out, since a later command ran their sweep with other settings, or "
            f"retrained them. To read them, give study= one of: {', '.join(names)}.",
            stacklevel=4,
        )
    return recorded.current


def _source(
    location: str, study: str | Iterable[str] | None, samples: bool, steps: Collection[int] | None
) -> Path | Iterable[RunRows]:
    """The folder of an export, or else the rows of each run."""
    studies = [study] if isinstance(study, str) else study
    if location.endswith(".db") and "://" not in location:
        location = f"sqlite:///{Path(location).resolve()}"
    is_mlflow = "://" in location and not location.startswith("s3://")
    if studies is None and is_mlflow:
        from langdit.tracking.reader import read_mlflow

        return read_mlflow(location, samples, steps)
    if studies is None and ((export := user_path(location)) / "runs.parquet").exists():
        return export
    if not is_mlflow and is_pack(location):
        pack = open_pack(location)
        runs = _runs_of_studies(pack.workspace, studies or [pack.study.name])
        return (read_run_rows(pack.workspace, run, samples=samples, steps=steps) for run in runs)
    workspace = None if is_mlflow else Workspace(location)
    if workspace is None or not workspace.exists:
        others = ", a pack, an export or an MLflow address" if studies is None else ", and only a workspace has studies"
        raise InputError(f"{location} is not a workspace{others}.")
    runs = _current_runs(workspace) if studies is None else _runs_of_studies(workspace, studies)
    return (read_run_rows(workspace, run, samples=samples, steps=steps) for run in runs)


def load(
    path: str | Path,
    study: str | Iterable[str] | None = None,
    *,
    samples: bool = True,
    steps: int | Iterable[int] | None = None,
) -> Tables:
    """Reads the runs, metrics, evaluations and samples of a workspace, a pack, an export or an MLflow address.

    Args:
        path: A workspace's folder or s3:// address, a pack, the folder of an export, or an MLflow address.
        study: One or several of a workspace's studies. By default every sweep comes as it was last run, with a
            warning if that leaves runs out.
        samples: False leaves the table of samples without rows, and does not read them.
        steps: The steps whose evaluations and samples to read. By default all.

    Returns:
        The four tables, as DataFrames.

    Example:
        >>> runs, metrics, evaluations, samples = langdit.analysis.load("runs", study="slow-rate", steps=2000)
        >>> evaluations.groupby("variant")["nelbo"].mean()
    """
    chosen = None
    if steps is not None:
        try:
            chosen = set(map(index, steps if isinstance(steps, Iterable) else [steps]))
        except TypeError:
            raise InputError(f"steps={steps!r}: give a whole number or a list of them.") from None
    source = _source(str(path), study, samples, chosen)
    if isinstance(source, Path):
        read_at = {"runs": None, "metrics": None, "evaluations": chosen, "samples": chosen if samples else ()}
        tables = Tables(**{name: read_exported(source, name, at) for name, at in read_at.items()})
    else:
        tables = build_tables(source)
    if missing := sorted((chosen or set()) - set(tables.evaluations["step"])):
        warnings.warn(f"Nothing was evaluated at step {', '.join(map(str, missing))}.", stacklevel=2)
    return tables


def load_probes(path: str | Path, study: str | Iterable[str] | None = None) -> pd.DataFrame:
    """Reads the probes' curves of a workspace, a pack, an export or an MLflow address.

    Args:
        path: A workspace's folder or s3:// address, a pack, the folder of an export, or an MLflow address.
        study: One or several of a workspace's studies. By default every sweep comes as it was last run.

    Returns:
        A row for each point, with its run's keys, `step`, `probe`, `series`, `x` and `value`. `axis` says what x is,
        `family` is the formulation's, and `probe_id` differs with a probe's options, plugin or `eval.seed`.

    Example:
        >>> probes = langdit.analysis.load_probes("runs", study="slow-rate")
        >>> probes.query("series == 'cross_entropy'").groupby(["variant", "step"])["value"].mean()
    """
    source = _source(str(path), study, False, None)
    if not isinstance(source, Path):
        return build_probes(source)
    # An export by an earlier release has no such file.
    return read_exported(source, "probes") if (source / "probes.parquet").exists() else build_probes([])
