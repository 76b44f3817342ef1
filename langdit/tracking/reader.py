"""Results read back from MLflow."""

import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from langdit.errors import InputError, first_line
from langdit.tracking.client import (
    CURRENT_TAG,
    EVALUATION_ARTIFACTS,
    EVALUATION_PREFIX,
    HEADLINE_KEYS_TAG,
    RUN_ARTIFACT,
    search_runs,
)
from langdit.workspace.results import Rows, result_rows
from langdit.workspace.store import LocalStore


def _history(client: MlflowClient, run: Run) -> Iterator[tuple[int, str, float]]:
    repeated = json.loads(run.data.tags.get(HEADLINE_KEYS_TAG, "[]"))
    for name in run.data.metrics:
        if name not in repeated and not name.startswith(EVALUATION_PREFIX):
            # After a resume the history holds both attempts. The later one is the run's.
            points = sorted(client.get_metric_history(run.info.run_id, name), key=lambda point: point.timestamp)
            yield from ((step, name, value) for step, value in {point.step: point.value for point in points}.items())


def _results(client: MlflowClient, run: Run) -> Rows:
    with tempfile.TemporaryDirectory(prefix="langdit-") as folder:
        store = LocalStore(Path(client.download_artifacts(run.info.run_id, "", folder)))
        stored = [store.read_json(f"{EVALUATION_ARTIFACTS}/{name}") for name in store.files(EVALUATION_ARTIFACTS)]
        latest = {(entry["record"]["step"], entry["record"]["id"]): entry for entry in stored}
        evaluations = [(entry["record"], entry["samples"]) for _, entry in sorted(latest.items())]
        return result_rows(store.read_json(RUN_ARTIFACT), list(_history(client, run)), evaluations)


def read_mlflow(address: str) -> list[Rows]:
    if address.startswith("sqlite:///") and not Path(address.removeprefix("sqlite:///")).is_file():
        raise InputError(f"there is no database at {address}.")  # MLflow would make an empty one.
    try:
        client = MlflowClient(address)
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        runs = sorted(search_runs(client, experiments, {CURRENT_TAG: "true"}), key=lambda run: run.info.start_time)
        # Two workspaces may have mirrored the same trial. It counts once: the later, finished if one is.
        runs.sort(key=lambda run: run.info.status == "FINISHED")
        chosen = {
            tuple(run.data.tags[key] for key in ("sweep", "scale", "variant", "seed", "run_id")): run for run in runs
        }
        superseded = {run.data.tags["run_id"] for run in search_runs(client, experiments, {CURRENT_TAG: "false"})}
        if left_out := superseded - {run.data.tags["run_id"] for run in runs}:
            warnings.warn(
                f"{len(left_out)} run(s) are left out, since a later command ran their sweep with other settings. "
                "To read them, give their workspace and study=.",
                stacklevel=3,
            )
        return [_results(client, run) for run in sorted(chosen.values(), key=lambda run: run.info.start_time)]
    except (MlflowException, FileNotFoundError) as error:
        raise InputError(f"cannot read MLflow at {address}: {first_line(error)[:300]}") from None
