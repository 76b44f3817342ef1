"""Run folders of formats 1 and 3."""

import re
from collections.abc import Iterator
from typing import Any

from langdit.config.evaluations import Evaluation
from langdit.registry.metrics import LIKELIHOOD, REFERENCES
from langdit.workspace.run_folders.folder import EVALUATION_FILE, RUN_FILE, SET_ASIDE_FILE, RunFolder
from langdit.workspace.run_folders.index import RunIndex
from langdit.workspace.run_folders.stages import held_out_stages, stage_name
from langdit.workspace.stores.base import Store
from langdit.workspace.studies.record import Studies


def _set_aside_paths(store: Store) -> Iterator[str]:
    """The folders that are where and as `--retrain` left them."""
    for time in store.children("set-aside"):
        if re.fullmatch(r"\d{8}T\d{6}\.\d{3}", time):
            for name in store.children(f"set-aside/{time}"):
                if re.search(r"-seed\d+-[0-9a-f]{8}$", name):
                    yield f"set-aside/{time}/{name}"


def mark_set_aside_runs(store: Store) -> None:
    """Lets `prune` remove the runs that were set aside.

    `--retrain` also set aside the runs of other studies. One that a study has no replacement for is left unmarked.
    """
    held = {folder.label.run_id for folder in RunIndex(store, list).all()}
    lacking = {run.run_id for study in Studies(store).all() for run in study.runs} - held
    for path in _set_aside_paths(store):
        label = store.read_json_if_valid(f"{path}/{RUN_FILE}")
        if label and label["run_id"] not in lacking:
            store.write_json(f"{path}/{SET_ASIDE_FILE}", {"path": path})


def record_divergence_steps(store: Store) -> None:
    """The step at which a run diverged stood only in a sentence, so it held for studies that stop before it too."""
    for folder in RunIndex(store, list).all():
        state = folder.state()
        step = re.search(r"at step (\d+)", state.cause)
        if state.fault == "diverged" and step:
            folder.update_state(fault=None, cause="", diverged_at=int(step[1]))


def _write_rows(folder: RunFolder, record: dict[str, Any], name: str, stage: dict[str, Any]) -> str:
    """Stores a stage of rows and gives its name, which is one of its own if other rows have the usual name."""
    rows = stage["rows"]
    stored_rows = (folder.stage(record["step"], name) or {"rows": []})["rows"]
    if rows[: len(stored_rows)] != stored_rows[: len(rows)]:
        name = f"{name}-{record['id']}"
    elif len(stored_rows) >= len(rows):
        return name
    folder.write_stage(record["step"], name, stage)
    return name


def _held_out_values(record: dict[str, Any]) -> dict[str, Any]:
    """By stage. The metrics are in this order: those of the samples, the likelihood, further bounds, the references."""
    metrics = [(name, value) for name, value in record["metrics"].items() if not name.startswith(REFERENCES)]
    names = [name for name, _ in metrics]
    first = names.index(LIKELIHOOD.name)
    end = names.index("held_out_rows") + 1
    return {"likelihood": dict(metrics[first:end]), "bounds": dict(metrics[end:]), "curves": record["curves"]}


def _split(folder: RunFolder, record: dict[str, Any], samples: list[dict[str, Any]]) -> None:
    evaluation = Evaluation(**record["settings"])
    provenance = dict(record["provenance"])
    revision = provenance.pop("scorer_revision")
    made = {"provenance": [provenance]}
    for kind in held_out_stages(evaluation):
        name = stage_name(kind, evaluation)
        if folder.stage(record["step"], name) is None:
            folder.write_stage(record["step"], name, made | {"values": _held_out_values(record)[kind]})

    cost = record["cost"]
    drawn = [{"token_ids": sample["token_ids"], "calls": cost["denoiser_calls"]} for sample in samples]
    scores = [{key: sample[key] for key in sample if key not in ("sample_id", "token_ids")} for sample in samples]
    stages = {
        "samples": made | {"rows": drawn, "flops": cost["flops"], "train_seconds": cost["train_seconds"]},
        "scores": made | {"rows": scores},
    }
    names = {
        kind: _write_rows(folder, record, stage_name(kind, evaluation, revision), stage)
        for kind, stage in stages.items()
    }
    folder.write_evaluation((record["step"], record["id"]), record | {"stages": names})


def split_whole_evaluations(store: Store) -> None:
    """Format 1 stored an evaluation in one piece, with its samples in `samples/`. This stores it as stages."""
    for path in [*(f"trials/{name}" for name in store.children("trials")), *_set_aside_paths(store)]:
        names = [name for name in store.children(f"{path}/evaluations") if re.fullmatch(EVALUATION_FILE, name)]
        converted = []
        for name in names:
            record = store.read_json_if_valid(f"{path}/evaluations/{name}")
            stored = store.read_json_if_valid(f"{path}/samples/{name}")
            if record and "settings" in record and "stages" not in record:
                _split(RunFolder(store, path), record, stored["samples"] if stored else [])
            if record and stored:
                converted.append(f"{path}/samples/{name}")
        store.delete_files(converted, within=f"{path}/samples")
