"""Copies run folders into MLflow. It can stop at any point and start again, and it sends only what is new."""

import json
import math
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.entities import Run as MlflowRun
from mlflow.exceptions import RestException

from langdit.config.dotted import show
from langdit.config.identity import is_training_setting
from langdit.registry.metrics import ERROR_UNITS
from langdit.sweep.run import EvalKey, Run
from langdit.tracking.client import (
    CURRENT_TAG,
    EVALUATION_ARTIFACTS,
    EVALUATION_PREFIX,
    HEADLINE_KEYS_TAG,
    RUN_ARTIFACT,
    WORKSPACE_TAG,
    active_experiments,
    connect,
    open_experiment,
    search_runs,
)
from langdit.tracking.locations import artifact_root, experiment_name, has_database
from langdit.tracking.sync_state import MirroredRun, journal_position
from langdit.values import fingerprint
from langdit.workspace.results import StoredRun
from langdit.workspace.run_folders.folder import MANIFEST, RunFolder
from langdit.workspace.run_folders.journal import JournalEntry
from langdit.workspace.stores.documents import encode_json
from langdit.workspace.workspace import Workspace

_ADDRESS_TAG = "langdit.trial"
_FOLDER_TAG = "langdit.folder_created"
_CURSOR_TAG = "langdit.journal_cursor"
_DIGEST_TAG = "langdit.mirrored"
_HEADLINE_TAG = "langdit.headline"
_TAG_LENGTH = 4000
COPIED_TOKENS = 2**15
"""An evaluation with more sampled tokens gets a link to them, and no copy."""


def _address(run: Run) -> str:
    return fingerprint({"address": run.address}) + (run.generation or "")


def _train_seconds(folder: RunFolder, step: int) -> float:
    manifest = folder.store.read_json_if_valid(f"{folder.checkpoint_path(step)}/{MANIFEST}") or {}
    return float(manifest.get("train_seconds", 0))


def _metrics(values: Mapping[str, float], step: int, seconds: float, prefix: str = "") -> list[Metric]:
    # MLflow would hand infinity back as a large number that looks real.
    return [
        Metric(prefix + name, value if math.isfinite(value) else math.nan, int(seconds * 1000), step)
        for name, value in values.items()
    ]


def _identity_params(run: Run) -> dict[str, Any]:
    """The run's params. MLflow never lets them change, so they hold just what its identity rests on."""
    params = {key: value for key, value in run.settings.items() if is_training_setting(key)}
    params |= {key: digest for key, digest in run.content_hashes.items() if key in params}
    params["data.mix"] = run.identity.get("data.mix")
    params |= run.start.identity
    return params | {"seed": run.seed} | ({"parent_run_id": run.parent_run_id} if run.parent_run_id else {})


class Mirror:
    """The writer of a workspace's MLflow."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._connected: MlflowClient | None = None

    @property
    def _client(self) -> MlflowClient:
        self._connected = self._connected or connect(self._workspace)
        return self._connected

    def sync(self, runs: Iterable[MirroredRun]) -> None:
        """Brings MLflow up to date with all runs of the workspace."""
        wanted = {_address(each.stored.run): each for each in runs}
        if not wanted:
            return
        with self._workspace.lock("mlflow"):
            names = {address: experiment_name(each.stored.run) for address, each in wanted.items()}
            experiments = {name: self._experiment(name) for name in dict.fromkeys(names.values())}
            found = self._search(active_experiments(self._client))
            found.sort(key=lambda mlflow_run: mlflow_run.info.start_time)
            latest = {(each.info.experiment_id, each.data.tags[_ADDRESS_TAG]): each for each in found}
            synced = set()
            for address, each in wanted.items():
                experiment = experiments[names[address]]
                known = latest.get((experiment, address))
                self._sync_run(experiment, each, known)
                synced.add(known and known.info.run_id)
            recorded = {(run.sweep, run.scale, run.run_id) for run in (each.stored.run for each in wanted.values())}
            for mlflow_run in found:
                if mlflow_run.info.run_id not in synced:
                    with suppress(RestException):  # It may be in a colleague's experiment.
                        self._retire(mlflow_run, recorded, mlflow_run.info.experiment_id in experiments.values())

    def sync_few(self, runs: Iterable[MirroredRun]) -> None:
        """Brings some runs up to date, at a cost that does not grow with the others of their experiments."""
        with self._workspace.lock("mlflow"):
            for each in runs:
                experiment = self._experiment(experiment_name(each.stored.run))
                self._sync_run(experiment, each, next(iter(self._search([experiment], each.stored.run)), None))

    def forget(self, runs: Iterable[Run]) -> None:
        """Deletes runs from MLflow, which keeps them among its deleted runs."""
        if not has_database(self._workspace):
            return
        with self._workspace.lock("mlflow"):
            experiments = active_experiments(self._client)
            for run in runs:
                for mlflow_run in self._search(experiments, run):
                    self._client.delete_run(mlflow_run.info.run_id)

    def tag(self, runs: Sequence[Run], tag: str, experiment_tags: Mapping[str, str]) -> str:
        """Tags exactly these runs of one sweep, so that a filter can choose them. Gives their experiment's id."""
        addresses = set(map(_address, runs))
        with self._workspace.lock("mlflow"):
            experiment = self._experiment(experiment_name(runs[0]))
            for mlflow_run in self._search([experiment]):
                belongs = mlflow_run.data.tags[_ADDRESS_TAG] in addresses
                if belongs and tag not in mlflow_run.data.tags:
                    self._client.set_tag(mlflow_run.info.run_id, tag, "true")
                elif not belongs and tag in mlflow_run.data.tags:
                    self._client.delete_tag(mlflow_run.info.run_id, tag)
            for key, value in experiment_tags.items():
                self._client.set_experiment_tag(experiment, key, value)
        return experiment

    def _retire(self, mlflow_run: MlflowRun, recorded: Collection[tuple[str, str, str]], is_in_use: bool) -> None:
        """Marks a run that is mirrored here no more. `is_in_use` says whether other runs still go to its experiment.

        There, one that was retrained or renamed is deleted. Any other is only superseded.
        """
        tags = mlflow_run.data.tags
        if is_in_use and (tags.get("sweep"), tags.get("scale"), tags.get("run_id")) in recorded:
            self._client.delete_run(mlflow_run.info.run_id)
        elif tags.get(CURRENT_TAG) == "true":
            self._client.log_batch(mlflow_run.info.run_id, tags=[RunTag(CURRENT_TAG, "false"), RunTag(_DIGEST_TAG, "")])

    def _search(self, experiments: list[str], run: Run | None = None) -> list[MlflowRun]:
        """The workspace's MLflow runs in these experiments, or only those of one run."""
        tags = {WORKSPACE_TAG: self._workspace.id} | ({_ADDRESS_TAG: _address(run)} if run else {})
        return list(search_runs(self._client, experiments, tags))

    def _experiment(self, name: str) -> str:
        return open_experiment(self._client, name, artifact_root(self._workspace))

    def _run_for(self, experiment: str, run: Run, created: str, known: MlflowRun | None) -> MlflowRun:
        if known is not None:
            if known.data.tags[_FOLDER_TAG] == created:
                return known
            self._client.delete_run(known.info.run_id)  # Its folder was made anew.
        tags = {WORKSPACE_TAG: self._workspace.id, _ADDRESS_TAG: _address(run), _FOLDER_TAG: created}
        return self._client.create_run(experiment, tags=tags, run_name=f"{run.variant}-seed{run.seed}")

    def _seconds_worked(self, stored: StoredRun) -> float:
        """The time of training and evaluating. That in the queue, between attempts and of a parent is left out."""
        folder = stored.folder
        if folder is None:
            return 0
        costs = [record["cost"] for record in map(folder.evaluation, stored.eval_keys) if "cost" in record]
        latest = _train_seconds(folder, max(folder.checkpoint_steps(), default=0))
        total = max([latest, *(cost["train_seconds"] for cost in costs)])
        parent = self._workspace.find_parent(stored.run)
        inherited = _train_seconds(parent, stored.run.first_step) if parent else 0
        return float(max(total - inherited, 0) + sum(cost["eval_seconds"] for cost in costs))

    def _sync_run(self, experiment: str, wanted: MirroredRun, known: MlflowRun | None) -> None:
        stored = wanted.stored
        run = stored.run
        mlflow_run = self._run_for(experiment, run, wanted.folder_created, known)
        mlflow_id = mlflow_run.info.run_id
        tags = mlflow_run.data.tags
        cursor = tuple(json.loads(tags.get(_CURSOR_TAG, "[0, 0]")))
        if fresh := [entry for entry in wanted.journal if (entry["attempt"], entry["step"]) > cursor]:
            self._send_journal(mlflow_id, fresh)
        if tags.get(_DIGEST_TAG) == wanted.digest:
            return
        params = _identity_params(run)
        if _DIGEST_TAG not in tags:
            logged = self._client.get_run(mlflow_id).data.params
            missing = [Param(key, show(value)) for key, value in params.items() if key not in logged]
            self._client.log_batch(mlflow_id, params=missing)
        if stored.folder is not None:
            self._send_evaluations(mlflow_id, run, stored.folder, stored.eval_keys)
            self._send_headline(mlflow_run, run, stored.folder, stored.eval_keys)
        self._client.log_text(mlflow_id, encode_json(stored.row, indent=1).decode(), RUN_ARTIFACT)
        if wanted.status in ("SCHEDULED", "RUNNING"):
            self._client.update_run(mlflow_id, wanted.status)
        else:
            # MLflow shows the end minus the start, and a start cannot be moved.
            end = mlflow_run.info.start_time + round(self._seconds_worked(stored) * 1000)
            self._client.set_terminated(mlflow_id, wanted.status, end)
        described = {key: value for key, value in stored.row.items() if key == "seed" or key not in params}
        location = stored.row["data.mix"] or run.settings["data.source"]
        described |= {"data.location": location, CURRENT_TAG: wanted.is_current} | ERROR_UNITS
        new_tags = [RunTag(key, show(value)[:_TAG_LENGTH]) for key, value in described.items()]
        self._client.log_batch(mlflow_id, tags=new_tags)
        self._client.set_tag(mlflow_id, _DIGEST_TAG, wanted.digest)

    def _send_journal(self, mlflow_id: str, rows: list[JournalEntry]) -> None:
        # MLflow ignores identical rows, so a batch that is sent twice does no harm.
        metrics = [metric for row in rows for metric in _metrics(row["values"], row["step"], row["time"])]
        self._client.log_batch(mlflow_id, metrics=metrics)
        self._client.set_tag(mlflow_id, _CURSOR_TAG, json.dumps(journal_position(rows)))

    def _send_headline(self, mlflow_run: MlflowRun, run: Run, folder: RunFolder, eval_keys: list[EvalKey]) -> None:
        """Sends the first evaluation and the validation curve again, under keys that fit a column and a title."""
        required = run.model_copy(update={"others": ()}).required_evals
        ids = (run.evaluations[0].id, run.early_evaluations[0].id)
        own = [eval_key for eval_key in eval_keys if eval_key in required and eval_key[1].partition(".")[0] in ids]
        probe_ids = {probe.id for probe in run.shown_probes}
        own += [eval_key for eval_key in eval_keys if eval_key[1] in probe_ids]
        # MLflow shows a step's latest value, and ignores a row that it has. So the stamp moves with the headline alone.
        label, _, stamp = mlflow_run.data.tags.get(_HEADLINE_TAG, "").partition(" ")
        stamp = stamp if label == ids[0] else str(time.time())
        # A name that a plugin logs in training stays its own.
        logged = {name for row in folder.journal.read()[-1:] for name in row["values"]}
        metrics = []
        for eval_key in own:
            record = folder.evaluation(eval_key)
            values = {name: value for name, value in record["metrics"].items() if name not in logged}
            metrics += _metrics(values, eval_key[0], max(record["time"], float(stamp)))
        keys = sorted(
            {*json.loads(mlflow_run.data.tags.get(HEADLINE_KEYS_TAG, "[]")), *(metric.key for metric in metrics)}
        )
        tags = [
            RunTag("headline", run.evaluations[0].label),
            RunTag(_HEADLINE_TAG, f"{ids[0]} {stamp}"),
            RunTag(HEADLINE_KEYS_TAG, json.dumps(keys)),
        ]
        self._client.log_batch(mlflow_run.info.run_id, metrics=metrics, tags=tags)

    def _send_evaluations(self, mlflow_id: str, run: Run, folder: RunFolder, eval_keys: list[EvalKey]) -> None:
        sent = (
            {entry.path for entry in self._client.list_artifacts(mlflow_id, EVALUATION_ARTIFACTS)}
            if eval_keys
            else set()
        )
        for eval_key in eval_keys:
            record = folder.evaluation(eval_key)
            # The label of a further metric or a probe is not its own, so it goes by its id.
            name = record["label"] if "settings" in record else eval_key[1]
            # The time is in the name, so that an evaluation redone after a damaged checkpoint is sent again.
            path = f"{EVALUATION_ARTIFACTS}/{eval_key[0]:09d}-{name}-{record['time']:.0f}.json"
            if path not in sent:
                prefix = f"{EVALUATION_PREFIX}{record['label']}/"
                self._client.log_batch(
                    mlflow_id, metrics=_metrics(record["metrics"], eval_key[0], record["time"], prefix)
                )
                tokens = record.get("settings", {}).get("samples", 0) * run.settings["data.length"]
                link = {"workspace": self._workspace.location, "folder": folder.path}
                samples = (
                    {"samples": folder.samples(eval_key)} if tokens <= COPIED_TOKENS else {"samples": [], "in": link}
                )
                self._client.log_text(mlflow_id, encode_json({"record": record, **samples}).decode(), path)
