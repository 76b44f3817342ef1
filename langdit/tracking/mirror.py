"""Copies run folders into MLflow. It can stop at any point and start again, and it sends only what is new."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from langdit.spec.dotted import show
from langdit.spec.identity import is_training_setting
from langdit.spec.run import Run, Slot
from langdit.spec.values import fingerprint
from langdit.tracking.client import (
    CURRENT_TAG,
    EVALUATION_ARTIFACTS,
    EVALUATION_PREFIX,
    RUN_ARTIFACT,
    artifact_root,
    connect,
    search_runs,
)
from langdit.workspace.journal import Row
from langdit.workspace.results import run_row
from langdit.workspace.run import RunFolder
from langdit.workspace.standing import shown_slots, standing
from langdit.workspace.store import encode_json
from langdit.workspace.workspace import Workspace

_WORKSPACE_TAG, _TRIAL_TAG, _FOLDER_TAG = "langdit.workspace", "langdit.trial", "langdit.folder_created"
_CURSOR_TAG, _MIRRORED_TAG = "langdit.journal_cursor", "langdit.mirrored"
_STATUSES = {"new": "SCHEDULED", "partial": "KILLED", "done": "FINISHED", "failed": "FAILED", "diverged": "FAILED"}
_TAG_LENGTH = 4000


def _metrics(values: Mapping[str, float], step: int, time: float, prefix: str = "") -> list[Metric]:
    # MLflow would hand infinity back as a large number that looks real.
    return [
        Metric(prefix + name, value if math.isfinite(value) else math.nan, int(time * 1000), step)
        for name, value in values.items()
    ]


def _identity_params(trial: Run) -> dict[str, Any]:
    """Params can never change, so they hold just what the run's identity rests on."""
    params = {key: value for key, value in trial.settings.items() if is_training_setting(key)}
    params |= {key: pin for key, pin in trial.pins.items() if key in params}
    return params | {"seed": trial.seed} | ({"parent_run_id": trial.parent_run_id} if trial.parent_run_id else {})


class Mirror:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._connected: MlflowClient | None = None

    @property
    def _client(self) -> MlflowClient:
        self._connected = self._connected or connect(self._workspace)
        return self._connected

    def sync(self, trials: Iterable[Run], active: Collection[str] = ()) -> None:
        """`active` holds the ids of runs that are known to be training now."""
        experiments = defaultdict(list)
        for trial in trials:
            experiments[f"{trial.sweep}/{trial.scale}"].append(trial)
        with self._workspace.lock("mlflow"):
            for name, members in experiments.items():
                experiment = self._experiment(name)
                runs = search_runs(self._client, [experiment], _WORKSPACE_TAG, self._workspace.id)
                known = {run.data.tags[_TRIAL_TAG]: (run.info.run_id, run.data.tags) for run in runs}
                for trial in members:
                    self._sync_trial(experiment, trial, known, active)

    def _experiment(self, name: str) -> str:
        found = self._client.get_experiment_by_name(name)
        if found is None:
            kind = {"mlflow.experimentKind": "custom_model_development"}  # Opens on the runs, not on GenAI traces.
            return self._client.create_experiment(name, artifact_root(self._workspace), kind)
        if found.lifecycle_stage == "deleted":
            self._client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def _run_for(
        self, experiment: str, trial: Run, created: str, known: Mapping[str, tuple[str, dict[str, str]]]
    ) -> tuple[str, dict[str, str]]:
        address = fingerprint({"address": trial.address})
        if address in known:
            if known[address][1][_FOLDER_TAG] == created:
                return known[address]
            self._client.delete_run(known[address][0])  # Set aside by --retrain. MLflow keeps it among the deleted.
        tags = {_WORKSPACE_TAG: self._workspace.id, _TRIAL_TAG: address, _FOLDER_TAG: created}
        run = self._client.create_run(experiment, tags=tags, run_name=f"{trial.variant}-seed{trial.seed}")
        return run.info.run_id, tags

    def _sync_trial(
        self,
        experiment: str,
        trial: Run,
        known: Mapping[str, tuple[str, dict[str, str]]],
        active: Collection[str],
    ) -> None:
        folder = self._workspace.find_run(trial.run_id)
        now = standing(trial, folder)
        row, slots = run_row(trial, folder, now), shown_slots(trial, now)
        running = now.status != "done" and (trial.run_id in active or self._workspace.is_locked(trial.run_id))
        status = "RUNNING" if running else _STATUSES[now.status]
        run_id, tags = self._run_for(experiment, trial, folder.about()["created"] if folder else "", known)
        cursor = tuple(json.loads(tags.get(_CURSOR_TAG, "[0, 0]")))
        fresh = (
            [entry for entry in folder.journal.read() if (entry["attempt"], entry["step"]) > cursor] if folder else []
        )
        if fresh:
            self._send_journal(run_id, fresh)
        mirrored = fingerprint({"row": row, "slots": slots, "status": status, "current": trial.current})
        if tags.get(_MIRRORED_TAG) == mirrored:
            return
        params = _identity_params(trial)
        if _MIRRORED_TAG not in tags:
            logged = self._client.get_run(run_id).data.params
            self._client.log_batch(run_id, params=[Param(k, show(v)) for k, v in params.items() if k not in logged])
        if folder is not None:
            self._send_evaluations(run_id, folder, slots)
        self._client.log_text(run_id, encode_json(row, indent=1).decode(), RUN_ARTIFACT)
        if status in ("SCHEDULED", "RUNNING"):
            self._client.update_run(run_id, status)
        else:
            ended = folder.progress().get("time") if folder else None
            self._client.set_terminated(run_id, status, int(ended * 1000) if ended else None)
        described = {key: value for key, value in row.items() if key == "seed" or key not in params}
        described |= {"data.location": trial.settings["data.source"], CURRENT_TAG: trial.current}
        self._client.log_batch(
            run_id, tags=[RunTag(key, show(value)[:_TAG_LENGTH]) for key, value in described.items()]
        )
        self._client.set_tag(run_id, _MIRRORED_TAG, mirrored)

    def _send_journal(self, run_id: str, rows: list[Row]) -> None:
        # MLflow ignores identical rows, so a batch that is sent twice does no harm.
        metrics = [metric for row in rows for metric in _metrics(row["values"], row["step"], row["time"])]
        self._client.log_batch(run_id, metrics=metrics)
        self._client.set_tag(run_id, _CURSOR_TAG, json.dumps(max((row["attempt"], row["step"]) for row in rows)))

    def _send_evaluations(self, run_id: str, folder: RunFolder, slots: list[Slot]) -> None:
        sent = {entry.path for entry in self._client.list_artifacts(run_id, EVALUATION_ARTIFACTS)} if slots else set()
        for slot in slots:
            record = folder.evaluation(slot)
            # The time is in the name, so that an evaluation redone after a damaged checkpoint is sent again.
            name = record["label"] if "settings" in record else slot[1]  # A further metric has its evaluation's label.
            path = f"{EVALUATION_ARTIFACTS}/{slot[0]:09d}-{name}-{record['time']:.0f}.json"
            if path not in sent:
                prefix = f"{EVALUATION_PREFIX}{record['label']}/"
                self._client.log_batch(run_id, metrics=_metrics(record["metrics"], slot[0], record["time"], prefix))
                self._client.log_text(
                    run_id, encode_json({"record": record, "samples": folder.samples(slot)}).decode(), path
                )
