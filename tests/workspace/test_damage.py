"""One damaged or stray file affects only what it belongs to, and the same command mends it."""

import json
import os
import shutil
import stat
import subprocess
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import langdit
from langdit.training.checkpoint import Checkpoint
from langdit.training.step import TrainStep
from langdit.workspace.stores.base import LocalStore
from tests.processes import isolated
from tests.support import (
    assert_identical,
    evaluation_keys,
    langdit_here,
    langdit_process,
    logged,
    run_folder,
    run_here,
    write_sweep,
)

LADDER = {"R1": {}, "R2": {"model.norm": "rms"}}
DAMAGES = {"empty": lambda data: b"", "cut": lambda data: data[: len(data) // 2].rstrip(b"} \n")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, scorer):
    folder = tmp_path_factory.mktemp("finished")
    sweep = write_sweep(folder, scorer, {"eval.steps": [4, 8, 12], "model.dropout": 0.1}, ladder=LADDER)
    run_here(sweep, "--workspace", folder / "runs")
    return SimpleNamespace(sweep=sweep, workspace=folder / "runs")


@pytest.fixture
def sweep(finished, workspace):
    shutil.copytree(finished.workspace, workspace)
    return finished.sweep


@pytest.fixture
def steps(monkeypatch):
    """Those that are trained."""
    taken, step = [], TrainStep.step
    monkeypatch.setattr(
        TrainStep, "step", lambda self, number, tokens: taken.append(number) or step(self, number, tokens)
    )
    return taken


def statuses(sweep):
    return [run["status"] for run in json.loads(langdit_here("status", sweep, "--json")[1])["runs"]]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    ("pattern", "status"),
    [
        ("workspace.json", "done"),
        ("studies/*", "done"),
        ("trials/R1*/run.json", "done"),
        ("trials/R1*/state.json", "done"),
        ("trials/R1*/evaluations/000000012-[0-9a-f]*", "partial"),
        ("trials/R1*/evaluations/000000012-probe_*", "done"),
        ("trials/R1*/stages/000000012-samples-*", "partial"),
        ("trials/R1*/stages/000000008-scores-*", "partial"),
    ],
)
def test_a_damaged_record_stops_nothing_and_is_mended(pattern, status, damage, sweep, workspace, finished, steps):
    (file,) = workspace.glob(pattern)
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert statuses(sweep) == [status, "done"]
    said = ""
    for words in (["sweep", "plan", sweep], ["show", sweep], ["list"], ["prune", "--dry-run"]):
        code, _, errors = langdit_here(*words)
        assert code == 0, errors
        assert errors.count(f"{file} is damaged") <= 1
        said += errors
    assert f"{file} is damaged" in said
    assert "elete" not in said
    run_here(sweep)
    assert steps == []
    assert_identical(run_folder(workspace, "R1"), run_folder(finished.workspace, "R1"))
    assert "damaged" not in langdit_here("show", sweep)[2] + langdit_here("list")[2]
    assert len(json.loads(langdit_here("list", "--json")[1])["studies"]) == 1


def test_everything_that_can_be_made_again_is_damaged_at_once(sweep, workspace, finished, steps, tmp_path):
    for file in workspace.rglob("*.json"):
        if not {"checkpoints", "journal"} & set(file.parts):
            file.write_bytes(b"")
    run_here(sweep)
    assert steps == []
    assert_identical(run_folder(workspace, "R2"), run_folder(finished.workspace, "R2"))
    assert langdit_here("report", sweep, "--out", tmp_path / "report")[0] == 0
    digests = [langdit.analysis.load(each).runs["code_digest"] for each in (workspace, finished.workspace)]
    pd.testing.assert_series_equal(*digests)


def test_a_run_whose_label_was_deleted_is_still_that_run(sweep, workspace, steps):
    next(workspace.glob("trials/R1*/run.json")).unlink()
    assert statuses(sweep) == ["done", "done"]
    run_here(sweep)
    assert steps == []
    assert len(list(workspace.glob("trials/*/run.json"))) == 2


def test_what_cannot_be_made_again_is_left_out_with_a_warning(sweep, workspace, finished, tmp_path):
    (folder,) = workspace.glob("trials/R1*")
    shutil.rmtree(folder / "checkpoints")
    for file in (*folder.glob("stages/000000012-scores-*"), *folder.glob("journal/*")):
        file.write_bytes(b"")
    code, _, errors = langdit_here("report", sweep, "--out", tmp_path / "report")
    assert code == 0
    assert "samples are left out" in errors
    assert "curves lack" in langdit_here("export", sweep, "--out", tmp_path / "export")[2]
    assert (
        langdit_here("show", sweep)[1].split("\n")[:4]
        == langdit_here("show", sweep, "--workspace", finished.workspace)[1].split("\n")[:4]
    )


def test_deleted_samples_leave_their_evaluations_standing(sweep, workspace, finished):
    shutil.rmtree(next(workspace.glob("trials/R1*/stages")))
    assert statuses(sweep) == ["done", "done"]
    run_here(sweep, "--name", "whole")
    run_here(sweep, "--set", "eval.samples=4")
    with pytest.warns(UserWarning, match="damaged or missing. Its samples are left out"):
        tables = langdit.analysis.load(workspace, "whole")
    pd.testing.assert_frame_equal(tables.evaluations, langdit.analysis.load(finished.workspace).evaluations)
    assert set(tables.samples["variant"]) == {"R2"}


def test_an_evaluation_is_mended_without_training_up_to_deleted_checkpoints(sweep, workspace, finished, steps):
    folder = run_folder(workspace, "R1")
    for step in (8, 12):
        shutil.rmtree(workspace / folder.checkpoint_path(step))
    next(workspace.glob("trials/R1*/stages/000000004-samples-*")).write_bytes(b"")
    run_here(sweep)
    assert steps == []
    assert logged(folder) == logged(run_folder(finished.workspace, "R1"))


def test_a_further_metric_is_never_measured_on_lost_samples(sweep, workspace, tmp_path):
    further = ["--set", "eval.metrics=[mmd]"]
    shutil.copytree(workspace, tmp_path / "sound")
    run_here(sweep, *further, "--workspace", tmp_path / "sound")
    (file,) = workspace.glob("trials/R1*/stages/000000012-samples-*")
    file.write_bytes(file.read_bytes().replace(b"token_ids", bytes(9)))
    shutil.copytree(workspace, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    errors = run_here(sweep, *further, "--workspace", tmp_path / "bare", expect=1)[1]
    assert "mmd needs the samples of step 12" in errors
    run_here(sweep, *further)
    assert_identical(run_folder(workspace, "R1"), run_folder(tmp_path / "sound", "R1"))


def test_samples_that_are_drawn_again_get_their_own_scores(sweep, workspace, finished):
    (other,), (own,) = (workspace.glob(f"trials/{name}*/stages/000000012-scores-*") for name in ("R1", "R2"))
    shutil.copy(other.with_name(other.name.replace("000000012", "000000004")), own)  # As if from another device.
    next(workspace.glob("trials/R2*/stages/000000012-samples-*")).write_bytes(b"")
    run_here(sweep)
    assert_identical(run_folder(workspace, "R2"), run_folder(finished.workspace, "R2"))


def test_stray_files_are_passed_over_and_never_removed(sweep, workspace):
    (run,) = workspace.glob("trials/R1*")
    folders = [each for each in workspace.rglob("*") if each.is_dir() and "plugins" not in each.parts]
    before = langdit_here("show", sweep)
    for file in [*workspace.glob("s*/*.json"), *run.glob("*/*.json")]:
        shutil.copy(file, file.with_name(f"{file.stem} copy.json"))
    for folder in folders:
        for name in ("Thumbs.db", "mine.yaml", "notes.json"):
            (folder / name).write_text("mine")
    assert langdit_here("show", sweep) == before
    assert "Warning" not in run_here(sweep)[1].replace("Warning: tiny", "")
    (study,) = json.loads(langdit_here("list", "--json")[1])["studies"]
    assert [langdit_here(*words, "--yes")[0] for words in (["prune"], ["rm", study["name"]])] == [0, 0]
    assert all((workspace / top / "mine.yaml").exists() for top in ("data", "backups", "studies", "trials"))


@pytest.mark.parametrize("pattern", ["{}.bak", "old-{}", "A"])
def test_a_backup_never_stands_in_for_a_retrained_run(pattern, sweep, workspace, steps):
    (folder,) = workspace.glob("trials/R1*")
    backup = shutil.copytree(folder, folder.with_name(pattern.format(folder.name)))
    contents = {file: file.read_bytes() for file in backup.rglob("*") if file.is_file()}
    run_here(sweep, "--retrain", "R1")
    assert steps == [*range(1, 13)]
    (study,) = json.loads(langdit_here("list", "--json")[1])["studies"]
    langdit_here("rm", study["name"], "--yes")
    assert statuses(sweep) == ["new", "new"]
    assert {file: file.read_bytes() for file in backup.rglob("*") if file.is_file()} == contents
    backup.rename(folder)
    assert statuses(sweep) == ["done", "new"]


def test_a_run_that_nothing_names_any_more_is_retrained_too(sweep, workspace, steps):
    for file in (*workspace.glob("trials/R1*/run.json"), *workspace.glob("studies/*"), *workspace.glob("backups/*")):
        file.write_bytes(b"")
    run_here(sweep, "--retrain", "R1")
    assert steps == [*range(1, 13)]
    assert len(list(workspace.glob("trials/R1*/evaluations"))) == 2


def test_a_renamed_run_is_found(sweep, workspace):
    next(workspace.glob("trials/R1*")).rename(workspace / "trials" / "my best")
    assert statuses(sweep) == ["done", "done"]


@pytest.mark.parametrize(("damaged", "redone"), [([8], [5, 6, 7, 8]), ([4, 8], [*range(1, 9)])])
def test_a_damaged_earlier_checkpoint_is_trained_again(damaged, redone, sweep, workspace, finished, steps, tmp_path):
    shutil.copytree(finished.workspace, tmp_path / "sound")
    run_here(sweep, "--set", "eval.nfe=2", "--workspace", tmp_path / "sound")
    ours, sound = run_folder(workspace, "R1"), run_folder(tmp_path / "sound", "R1")
    for step in damaged:
        (workspace / ours.checkpoint_path(step) / "ema.safetensors").write_bytes(b"")
    assert "It is trained again" in run_here(sweep, "--set", "eval.nfe=2")[1]
    assert steps == redone
    assert_identical(ours, sound)
    Checkpoint.of(ours, 8).verify()
    assert statuses(sweep) == ["done", "done"]


def test_a_stop_while_a_redone_checkpoint_is_put_in_place(sweep, workspace, finished, monkeypatch):
    folder, move = run_folder(workspace, "R1"), LocalStore.move

    def interrupted(self, source, target):
        if source.endswith("redone"):
            raise KeyboardInterrupt
        move(self, source, target)

    (workspace / folder.checkpoint_path(4) / "ema.safetensors").write_bytes(b"")
    with monkeypatch.context() as patches:
        patches.setattr(LocalStore, "move", interrupted)
        run_here(sweep, "--set", "eval.nfe=2", expect=130)
    assert 4 not in folder.checkpoint_steps()
    run_here(sweep, "--set", "eval.nfe=2")
    run_here(sweep)
    ours, sound = (Checkpoint.of(each, 4).state() for each in (folder, run_folder(finished.workspace, "R1")))
    torch.testing.assert_close(ours, sound, rtol=0, atol=0)
    assert folder.state().redo == ()


def test_other_weights_at_a_redone_step_take_its_evaluations_with_them(sweep, workspace):
    folder = run_folder(workspace, "R1")
    (workspace / folder.checkpoint_path(8) / "ema.safetensors").write_bytes(b"")
    run_here(sweep, "--set", "eval.nfe=2", "--set", "resources.micro_batch=1")  # Other dropout masks.
    assert sorted(step for step, _ in evaluation_keys(folder)) == [4, 4, 8, 12, 12]


def test_a_damaged_earlier_checkpoint_of_a_parent_is_trained_again(tmp_path, scorer, workspace):
    variants = {
        "base": {"set": {"resources.keep": 4}},
        "more": {"set": {"train.continue_from": {"variant": "base", "step": 4}}},
    }
    path = write_sweep(tmp_path, scorer, ladder={}, variants=variants)
    run_here(path, "--workspace", tmp_path / "sound")
    run_here(path, "--only", "base")
    (workspace / run_folder(workspace, "base").checkpoint_path(4) / "optimizer.safetensors").write_bytes(b"")
    run_here(path)
    assert_identical(run_folder(workspace, "more"), run_folder(tmp_path / "sound", "more"))


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_every_file_follows_the_umask(umask, mode, tmp_path, scorer, workspace):
    sweep, before = write_sweep(tmp_path, scorer), os.umask(umask)
    try:
        run_here(sweep)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(file.stat().st_mode) for file in workspace.rglob("*") if file.is_file()} == {mode}


@pytest.mark.slow
@isolated
def test_a_read_only_workspace_can_be_read(sweep, workspace, tmp_path):
    run_here(sweep, "--set", "train.steps=13", "--set", "train.stop_at=2")
    subprocess.run(["mount", "--bind", "-o", "ro", workspace, workspace], check=True)
    try:
        assert "partial" in langdit_process("status", sweep, "--set", "train.steps=13").stdout
        assert "--out" in langdit_here("report", sweep)[2]
        assert "cannot write to the workspace" in run_here(sweep, expect=2)[1]
        model = next(each for each in workspace.glob("trials/R1*") if list(each.glob("evaluations/*")))
        for words in (
            ["list"],
            ["sample", model],
            ["report", sweep, "--out", tmp_path / "out"],
            ["export", sweep, "--out", tmp_path / "out"],
        ):
            assert langdit_here(*words)[0] == 0
    finally:
        subprocess.run(["umount", "--lazy", workspace], check=True)
