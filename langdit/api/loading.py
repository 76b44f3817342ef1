"""`load`: the four tables from a workspace, an export or MLflow."""

import warnings
from collections.abc import Collection, Iterable
from operator import index
from pathlib import Path

from langdit.errors import InputError
from langdit.files import user_path
from langdit.sweep.run import Run
from langdit.workspace.export import read_exported
from langdit.workspace.results import read_results
from langdit.workspace.rounds import as_far_as_done
from langdit.workspace.studies import find_study, studies_of
from langdit.workspace.tables import Tables, build_tables
from langdit.workspace.workspace import Workspace


def _runs_of_studies(workspace: Workspace, names: Iterable[str]) -> list[Run]:
    """A run that two of them share under one name is read once, with the evaluations of both."""
    runs: dict[object, Run] = {}
    for name in names:
        for layout in find_study(workspace, name).layouts:
            for run in as_far_as_done(workspace, layout).runs:
                if earlier := runs.get(run.address):
                    eval_keys = {
                        *earlier.earlier_slots,
                        *(eval_key for eval_key, due in earlier.required_evals.items() if not due.metric),
                    }
                    metrics = (each for each in (*earlier.metrics, *earlier.earlier_metrics) if each not in run.metrics)
                    run = run.model_copy(update={"earlier_slots": tuple(eval_keys), "earlier_metrics": tuple(metrics)})
                runs[run.address] = run
    return list(runs.values())


def _current_runs(workspace: Workspace) -> list[Run]:
    recorded = workspace.recorded_runs()
    runs = [run for run in recorded]
    if left_out := {run.run_id for run in recorded} - {run.run_id for run in runs}:
        names = [each.name for each in studies_of(workspace) if each.has_any(left_out)]
        warnings.warn(
            f"{len(left_out)} run(s) are left out, since a later command ran their sweep with other settings. "
            f"To read them, give study= one of: {', '.join(names)}.",
            stacklevel=4,
        )
    return runs


def _load(location: str, studies: list[str] | None, samples: bool, steps: Collection[int] | None) -> Tables:
    if location.endswith(".db") and "://" not in location:
        location = f"sqlite:///{Path(location).resolve()}"
    is_mlflow = "://" in location and not location.startswith("s3://")
    if studies is None and is_mlflow:
        from langdit.tracking.reader import read_mlflow

        return build_tables(read_mlflow(location, samples, steps))
    if studies is None and ((export := user_path(location)) / "runs.parquet").exists():
        chosen = {"runs": None, "metrics": None, "evaluations": steps, "samples": steps if samples else ()}
        return Tables(**{name: read_exported(export, name, at) for name, at in chosen.items()})
    workspace = None if is_mlflow else Workspace(location)
    if workspace is None or not workspace.exists:
        others = ", an export or an MLflow address" if studies is None else ", and only a workspace has studies"
        raise InputError(f"{location} is not a workspace{others}.")
    runs = _current_runs(workspace) if studies is None else _runs_of_studies(workspace, studies)
    return build_tables(read_results(workspace, run, samples=samples, steps=steps) for run in runs)


def load(
    path: str | Path,
    study: str | Iterable[str] | None = None,
    *,
    samples: bool = True,
    steps: int | Iterable[int] | None = None,
) -> Tables:
    """The runs, metrics, evaluations and samples of a workspace, an export or an MLflow address.

    A workspace or an address gives every sweep as it was last run, with a warning if that leaves runs out. `study`
    chooses one or several of a workspace's studies instead. `steps` chooses evaluations and their samples, and
    `samples=False` leaves all samples out. What is not chosen is not read.
    """
    studies = None if study is None else [study] if isinstance(study, str) else list(study)
    try:
        chosen = None if steps is None else set(map(index, steps if isinstance(steps, Iterable) else [steps]))
    except TypeError:
        raise InputError(f"steps={steps!r}: give a whole number or a list of them.") from None
    tables = _load(str(path), studies, samples, chosen)
    if missing := sorted((chosen or set()) - set(tables.evaluations["step"])):
        warnings.warn(f"Nothing was evaluated at step {', '.join(map(str, missing))}.", stacklevel=2)
    return tables
