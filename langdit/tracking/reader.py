"""Results read back from MLflow."""

import json
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import Run

from langdit.credentials import with_escaped_credentials
from langdit.errors import InputError, first_line
from langdit.tracking.client import (
    CURRENT_TAG,
    EVALUATION_ARTIFACTS,
    EVALUATION_PREFIX,
    HEADLINE_KEYS_TAG,
    RUN_ARTIFACT,
    active_experiments,
    search_runs,
)
from langdit.workspace.results import RunRows, StoredEvaluation, TableRow, result_rows
from langdit.workspace.run_folders.folder import RunFolder
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.stores.locations import open_store


def _history(client: MlflowClient, run: Run) -> Iterator[tuple[int, str, float]]:
    repeated = json.loads(run.data.tags.get(HEADLINE_KEYS_TAG, "[]"))
    for name in run.data.metrics:
        if name not in repeated and not name.startswith(EVALUATION_PREFIX):
            # After a resume the history holds both attempts. The later one is the run's.
            points = sorted(client.get_metric_history(run.info.run_id, name), key=lambda point: point.timestamp)
            yield from ((step, name, value) for step, value in {point.step: point.value for point in points}.items())


def _linked_samples(record: Mapping[str, Any], link: Mapping[str, str]) -> list[TableRow]:
    with suppress(OSError, InputError):
        folder = RunFolder(open_store(link["workspace"]), link["folder"])
        eval_key = record["step"], record["id"]
        if folder.evaluation(eval_key)["time"] == record["time"]:  # Else the run was retrained since.
            return folder.samples(eval_key)
    warnings.warn(
        f"Samples are left out: MLflow only links to large ones, and {link['workspace']} does not give them here.",
        stacklevel=2,
    )
    return []


def _results(client: MlflowClient, run: Run, samples: bool, steps: Collection[int] | None) -> RunRows:
    def artifact(path: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="langdit-") as folder:
            file = Path(client.download_artifacts(run.info.run_id, path, folder))
            return LocalStore(file.parent).read_json(file.name)

    def stored(entry: dict[str, Any]) -> StoredEvaluation:
        if not samples:
            return entry["record"], list
        if "in" in entry:
            return entry["record"], partial(_linked_samples, entry["record"], entry["in"])
        for sample in entry["samples"]:  # Python's own numbers would take several times the memory.
            sample["token_ids"] = np.array(sample["token_ids"], np.int32)
        return entry["record"], entry["samples"].copy

    paths = sorted(entry.path for entry in client.list_artifacts(run.info.run_id, EVALUATION_ARTIFACTS))
    chosen = (path for path in paths if steps is None or int(Path(path).name.partition("-")[0]) in steps)
    latest = {(each[0]["step"], each[0]["id"]): each for each in map(stored, map(artifact, chosen))}
    return result_rows(
        artifact(RUN_ARTIFACT), list(_history(client, run)), [latest[eval_key] for eval_key in sorted(latest)]
    )


def read_mlflow(address: str, samples: bool, steps: Collection[int] | None) -> list[RunRows]:
    """The rows of every current run at an MLflow address."""
    address = with_escaped_credentials(address)
    if address.startswith("sqlite:///") and not Path(address.removeprefix("sqlite:///")).is_file():
        raise InputError(f"there is no database at {address}.")  # MLflow would make an empty one.
    try:
        client = MlflowClient(address)
        experiments = active_experiments(client)
        runs = sorted(search_runs(client, experiments, {CURRENT_TAG: "true"}), key=lambda run: run.info.start_time)
        # Two workspaces may have mirrored the same run. It counts once: the later, finished if one is.
        runs.sort(key=lambda run: run.info.status == "FINISHED")
        chosen = {
            tuple(run.data.tags[key] for key in ("sweep", "scale", "variant", "seed", "run_id")): run for run in runs
        }
        superseded = {run.data.tags["run_id"] for run in search_runs(client, experiments, {CURRENT_TAG: "false"})}
        if left_out := superseded - {run.data.tags["run_id"] for run in runs}:
            warnings.warn(
                f"{len(left_out)} run(s) are left out, since a later command ran their sweep with other settings. "
                "To read them, give their workspace and study=.",
                stacklevel=4,
            )
        ordered = sorted(chosen.values(), key=lambda run: run.info.start_time)
        return [_results(client, run, samples, steps) for run in ordered]
    except Exception as error:  # MLflow, its HTTP client and its database each raise their own, with the URI in it.
        raise InputError(f"cannot read MLflow at {address}: {first_line(error)[:300]}") from None
