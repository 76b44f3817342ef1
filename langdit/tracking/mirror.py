"""Copies run folders into MLflow. It can stop at any point and start again, and it sends only what is new."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.entities import Run as MlflowRun

from langdit.config.dotted import show
from langdit.config.identity import is_training_setting
from langdit.sweep.run import EvalKey, Run
from langdit.tracking.client import (
    CURRENT_TAG,
    EVALUATION_ARTIFACTS,
    EVALUATION_PREFIX,
    HEADLINE_KEYS_TAG,
    RUN_ARTIFACT,
    connect,
    search_runs,
)
from langdit.tracking.locations import artifact_root, has_database
from langdit.tracking.sync_state import position, wanted_of
from langdit.values import fingerprint
from langdit.workspace.runs.folder import MANIFEST, RunFolder
from langdit.workspace.runs.journal import Row
from langdit.workspace.stores.documents import encode_json
from langdit.workspace.workspace import Workspace

_WORKSPACE_TAG, _TRIAL_TAG, _FOLDER_TAG = "langdit.workspace", "langdit.trial", "langdit.folder_created"
_CURSOR_TAG, _MIRRORED_TAG, _HEADLINE_TAG = "langdit.journal_cursor", "langdit.mirrored", "langdit.headline"
_TAG_LENGTH = 4000
_COPIED_TOKENS = 2**15
"""An evaluation with more sampled tokens gets a link to them, and no copy."""


def _experiment_name(trial: Run) -> str:
    return f"{trial.sweep}/{trial.scale}"


def _address(trial: Run) -> str:
    return fingerprint({"address": trial.address})


def _metrics(values: Mapping[str, float], step: int, seconds: float, prefix: str = "") -> list[Metric]:
    # MLflow would hand infinity back as a large number that looks real.
    return [
        Metric(prefix + name, value if math.isfinite(value) else math.nan, int(seconds * 1000), step)
        for name, value in values.items()
    ]


def _identity_params(trial: Run) -> dict[str, Any]:
    """Params can never change, so they hold just what the run's identity rests on."""
    params = {key: value for key, value in trial.settings.items() if is_training_setting(key)}
    params |= {key: pin for key, pin in trial.content_hashes.items() if key in params}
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
            experiments[_experiment_name(trial)].append(trial)
        with self._workspace.lock("mlflow"):
            for name, members in experiments.items():
                experiment = self._experiment(name)
                runs = search_runs(self._client, [experiment], {_WORKSPACE_TAG: self._workspace.id})
                known = {run.data.tags[_TRIAL_TAG]: run for run in runs}
                for trial in members:
                    self._sync_trial(experiment, trial, known.get(_address(trial)), active)

    def sync_few(self, trials: Iterable[Run], active: Collection[str]) -> None:
        """Its cost does not grow with the other runs of their experiments."""
        with self._workspace.lock("mlflow"):
            for trial in trials:
                experiment = self._experiment(_experiment_name(trial))
                self._sync_trial(experiment, trial, self._find(experiment, trial), active)

    def forget(self, trials: Iterable[Run]) -> None:
        """MLflow keeps them among its deleted runs."""
        with self._workspace.lock("mlflow"):
            for trial in trials if has_database(self._workspace) else ():
                experiment = self._client.get_experiment_by_name(_experiment_name(trial))
                if run := experiment and self._find(experiment.experiment_id, trial):
                    self._client.delete_run(run.info.run_id)

    def mark(self, trials: Sequence[Run], tag: str, experiment_tags: Mapping[str, str]) -> str:
        """Tags the mirrored runs of one sweep, so that a filter can choose them. Gives their experiment's id."""
        with self._workspace.lock("mlflow"):
            experiment, wanted = self._experiment(_experiment_name(trials[0])), set(map(_address, trials))
            for run in list(search_runs(self._client, [experiment], {_WORKSPACE_TAG: self._workspace.id})):
                if run.data.tags[_TRIAL_TAG] in wanted and tag not in run.data.tags:
                    self._client.set_tag(run.info.run_id, tag, "true")
            for key, value in experiment_tags.items():
                self._client.set_experiment_tag(experiment, key, value)
        return experiment

    def _find(self, experiment: str, trial: Run) -> MlflowRun | None:
        tags = {_TRIAL_TAG: _address(trial), _WORKSPACE_TAG: self._workspace.id}
        return next(search_runs(self._client, [experiment], tags), None)

    def _experiment(self, name: str) -> str:
        found = self._client.get_experiment_by_name(name)
        if found is None:
            kind = {"mlflow.experimentKind": "custom_model_development"}  # Opens on the runs, not on GenAI traces.
            return self._client.create_experiment(name, artifact_root(self._workspace), kind)
        if found.lifecycle_stage == "deleted":
            self._client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def _run_for(self, experiment: str, trial: Run, created: str, known: MlflowRun | None) -> MlflowRun:
        if known is not None:
            if known.data.tags[_FOLDER_TAG] == created:
                return known
            self._client.delete_run(known.info.run_id)  # Set aside by --retrain. MLflow keeps it among the deleted.
        tags = {_WORKSPACE_TAG: self._workspace.id, _TRIAL_TAG: _address(trial), _FOLDER_TAG: created}
        return self._client.create_run(experiment, tags=tags, run_name=f"{trial.variant}-seed{trial.seed}")

    def _seconds_worked(self, trial: Run, folder: RunFolder, eval_keys: list[EvalKey]) -> float:
        """Training and evaluating, without the time in the queue, between attempts, or of a run that it continues."""

        def trained(of: RunFolder | None, step: int | None) -> float:
            manifest = of.store.read_json_if_valid(f"{of.checkpoint_path(step)}/{MANIFEST}") if of and step else None
            return float((manifest or {}).get("train_seconds", 0))

        costs = [record["cost"] for record in map(folder.evaluation, eval_keys) if "cost" in record]
        latest = trained(folder, max(folder.checkpoint_steps(), default=None))
        total = max([latest, *(cost["train_seconds"] for cost in costs)])
        parent = self._workspace.find_parent(trial)
        return float(max(total - trained(parent, trial.first_step), 0) + sum(cost["eval_seconds"] for cost in costs))

    def _sync_trial(self, experiment: str, trial: Run, known: MlflowRun | None, active: Collection[str]) -> None:
        folder, created, row, eval_keys, status, journal, mirrored = wanted_of(self._workspace, trial, active)
        run = self._run_for(experiment, trial, created, known)
        run_id, tags = run.info.run_id, run.data.tags
        cursor = tuple(json.loads(tags.get(_CURSOR_TAG, "[0, 0]")))
        if fresh := [entry for entry in journal if (entry["attempt"], entry["step"]) > cursor]:
            self._send_journal(run_id, fresh)
        if tags.get(_MIRRORED_TAG) == mirrored:
            return
        params = _identity_params(trial)
        if _MIRRORED_TAG not in tags:
            logged = self._client.get_run(run_id).data.params
            self._client.log_batch(run_id, params=[Param(k, show(v)) for k, v in params.items() if k not in logged])
        if folder is not None:
            self._send_evaluations(run_id, trial, folder, eval_keys)
            self._send_headline(run, trial, folder, eval_keys)
        self._client.log_text(run_id, encode_json(row, indent=1).decode(), RUN_ARTIFACT)
        if status in ("SCHEDULED", "RUNNING"):
            self._client.update_run(run_id, status)
        else:
            # MLflow shows the end minus the start, and a start cannot be moved.
            worked = self._seconds_worked(trial, folder, eval_keys) if folder else 0
            self._client.set_terminated(run_id, status, run.info.start_time + round(worked * 1000))
        described = {key: value for key, value in row.items() if key == "seed" or key not in params}
        described |= {"data.location": trial.settings["data.source"], CURRENT_TAG: True}
        self._client.log_batch(
            run_id, tags=[RunTag(key, show(value)[:_TAG_LENGTH]) for key, value in described.items()]
        )
        self._client.set_tag(run_id, _MIRRORED_TAG, mirrored)

    def _send_journal(self, run_id: str, rows: list[Row]) -> None:
        # MLflow ignores identical rows, so a batch that is sent twice does no harm.
        metrics = [metric for row in rows for metric in _metrics(row["values"], row["step"], row["time"])]
        self._client.log_batch(run_id, metrics=metrics)
        self._client.set_tag(run_id, _CURSOR_TAG, json.dumps(position(rows)))

    def _send_headline(self, run: MlflowRun, trial: Run, folder: RunFolder, eval_keys: list[EvalKey]) -> None:
        """The sweep's first evaluation again, under keys that fit a column and a chart's title."""
        ids = (trial.evaluations[0].id, trial.early_evaluations[0].id)
        own = [
            eval_key
            for eval_key in eval_keys
            if eval_key in trial.required_evals and eval_key[1].partition(".")[0] in ids
        ]
        # MLflow shows a step's latest value, and ignores a row that it has. So the stamp moves with the headline alone.
        label, _, stamp = run.data.tags.get(_HEADLINE_TAG, "").partition(" ")
        stamp = stamp if label == ids[0] else str(time.time())
        # A name that a plugin logs in training stays its own.
        logged = {name for row in folder.journal.read()[-1:] for name in row["values"]}
        metrics = []
        for eval_key in own:
            record = folder.evaluation(eval_key)
            values = {name: value for name, value in record["metrics"].items() if name not in logged}
            metrics += _metrics(values, eval_key[0], max(record["time"], float(stamp)))
        keys = sorted({*json.loads(run.data.tags.get(HEADLINE_KEYS_TAG, "[]")), *(metric.key for metric in metrics)})
        tags = [
            RunTag("headline", trial.evaluations[0].label),
            RunTag(_HEADLINE_TAG, f"{ids[0]} {stamp}"),
            RunTag(HEADLINE_KEYS_TAG, json.dumps(keys)),
        ]
        self._client.log_batch(run.info.run_id, metrics=metrics, tags=tags)

    def _send_evaluations(self, run_id: str, trial: Run, folder: RunFolder, eval_keys: list[EvalKey]) -> None:
        sent = (
            {entry.path for entry in self._client.list_artifacts(run_id, EVALUATION_ARTIFACTS)} if eval_keys else set()
        )
        for eval_key in eval_keys:
            record = folder.evaluation(eval_key)
            # The time is in the name, so that an evaluation redone after a damaged checkpoint is sent again.
            name = (
                record["label"] if "settings" in record else eval_key[1]
            )  # A further metric has its evaluation's label.
            path = f"{EVALUATION_ARTIFACTS}/{eval_key[0]:09d}-{name}-{record['time']:.0f}.json"
            if path not in sent:
                prefix = f"{EVALUATION_PREFIX}{record['label']}/"
                self._client.log_batch(run_id, metrics=_metrics(record["metrics"], eval_key[0], record["time"], prefix))
                tokens = record.get("settings", {}).get("samples", 0) * trial.settings["data.length"]
                link = {"workspace": self._workspace.location, "folder": folder.path}
                samples = (
                    {"samples": folder.samples(eval_key)} if tokens <= _COPIED_TOKENS else {"samples": [], "in": link}
                )
                self._client.log_text(run_id, encode_json({"record": record, **samples}).decode(), path)
