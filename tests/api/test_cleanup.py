"""`rm` and `prune` free disk, and never take a result that a study shows."""

import io
import json
import shutil
from unittest.mock import patch

import pytest

from langdit.analysis import load
from langdit.workspace.cleanup.removals import to_prune
from langdit.workspace.stores.base import LocalStore
from langdit.workspace.workspace import Workspace
from tests.support import InProcessScheduler, assert_identical, langdit_here, run_folder, run_here, shown, write_sweep

LADDER = {"ladder": {"R1": {}, "R2": {"model.norm": "rms"}, "R3": {"model.qk_norm": True}}}


def held(workspace, folder="trials"):
    return sorted(name.partition("-")[0] for name in Workspace(workspace).store.children(folder))


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def anywhere(request, workspace, monkeypatch):
    location = f"s3://{request.getfixturevalue('aws')}/runs" if request.param == "s3" else str(workspace)
    monkeypatch.setenv("LANGDIT_WORKSPACE", location)
    return location


def test_rm_keeps_what_another_study_shows_or_judges_by(tmp_path, scorer, anywhere):
    path = write_sweep(tmp_path, scorer, **LADDER)
    run_here(path, "--name", "all")
    run_here(path, "--only", "R2,R3", "--name", "two")
    run_here(path, "--only", "R3", "--name", "one")
    before = shown("two")
    assert langdit_here("rm", "all", "--yes")[0] == 0
    assert held(anywhere) == ["R1", "R2", "R3"]
    assert shown("two") == before
    assert "trials/R1-seed1" in langdit_here("rm", "two", "--dry-run")[1]
    for answer, code in (("n\n", 1), ("", 2), ("y\n", 0)):
        assert held(anywhere) == ["R1", "R2", "R3"]
        with patch("sys.stdin", io.StringIO(answer)):
            assert langdit_here("rm", "two")[0] == code
    assert held(anywhere) == ["R3"]
    assert len(held(anywhere, "data")) == 1
    assert langdit_here("rm", "one", "--yes")[0] == 0
    assert [held(anywhere, folder) for folder in ("trials", "data", "backups", "studies")] == [[]] * 4


def test_a_removal_that_is_cut_short_anywhere_can_be_finished_or_undone(tmp_path, scorer, workspace):
    run_here(write_sweep(tmp_path, scorer), "--name", "mine")
    shutil.copytree(workspace, tmp_path / "whole")
    delete = LocalStore.delete

    def killed_at_the_journal(store, path):
        if "/journal/" in path:
            raise KeyboardInterrupt
        delete(store, path)

    for undone in (False, True):
        with patch.object(LocalStore, "delete", killed_at_the_journal):
            assert langdit_here("rm", "mine", "--yes")[0] != 0
        assert json.loads(langdit_here("list", "--json")[1])["studies"][0]["done"] == 0
        if undone:
            run_here("mine")
            assert_identical(run_folder(workspace, "R1"), run_folder(tmp_path / "whole", "R1"))
        else:
            assert langdit_here("rm", "mine", "--yes")[0] == 0
            assert held(workspace) == []
            shutil.copytree(tmp_path / "whole", workspace, dirs_exist_ok=True)


def test_nothing_is_taken_from_a_running_sweep(tmp_path, scorer, workspace):
    path, answers = write_sweep(tmp_path, scorer, {"eval.steps": [4, 8]}, **LADDER), []
    run_here(path, "--only", "R1", "--name", "old")

    class Meddled(InProcessScheduler):
        def send(self, plan):
            answers.append(langdit_here("rm", "new", "--yes")[2])
            answers.append(langdit_here("prune", "--optimizer-state", "--earlier-checkpoints", "--yes")[1])
            answers.append(langdit_here("rm", "old", "--yes")[0])
            super().send(plan)

    assert "1 done already" in run_here(path, "--name", "new", scheduler=Meddled)[1]
    assert "is running" in answers[0]
    assert "nothing to remove" in answers[1]
    assert answers[2] == 0
    with Workspace(workspace).locks.shared("starting"):
        assert "is preparing its runs" in langdit_here("rm", "new", "--yes")[2]
    assert held(workspace) == ["R1", "R2", "R3"]


def test_prune_keeps_every_result_and_what_a_run_continues_from(tmp_path, scorer, anywhere):
    child = {"from": "R1", "compare": False, "set": {"train.continue_from": {"variant": "R1", "step": 4}}}
    settings = {"eval.steps": [6, 8], "train.steps": 8}
    path = write_sweep(tmp_path, scorer, settings, variants={"child": child})
    run_here(path, "--name", "mine")
    run_here("mine", "--retrain", "child")
    assert langdit_here("data", "prepare", path, "--set", "data.held_out_every=7")[0] == 0
    before, opened = shown("mine"), Workspace(anywhere)
    sizes = {top: opened.store.sizes(top) for top in ("trials", "set-aside", "data")}
    planned = to_prune(opened, optimizer_state=False, earlier_checkpoints=False)
    assert langdit_here("prune", "--yes")[0] == 0
    freed = sum(sum(was.values()) - sum(opened.store.sizes(top).values()) for top, was in sizes.items())
    assert freed == sum(each.size for each in planned)
    assert opened.store.sizes("trials") == sizes["trials"]
    assert held(anywhere, "set-aside") == []
    assert len(held(anywhere, "data")) == 1
    assert langdit_here("prune", "--optimizer-state", "--earlier-checkpoints", "--yes")[0] == 0
    files = [name.split("/") for name in opened.store.files("trials") if name.endswith(".safetensors")]
    kept = {(run.partition("-")[0], int(step[5:]), name) for run, _, step, name in files if name != "ema.safetensors"}
    assert kept == {
        *(("R1", 4, "model.safetensors"), ("R1", 4, "optimizer.safetensors")),
        *(("R1", 8, "model.safetensors"), ("child", 8, "model.safetensors")),
    }
    assert shown("mine") == before
    assert "only to evaluate" in run_here("mine", "--set", "eval.steps=8", "--set", "eval.nfe=2")[1]
    child["set"]["train.continue_from"]["step"], child["set"]["train.steps"] = 8, 12
    errors = run_here(write_sweep(tmp_path, scorer, settings, variants={"child": child}), expect=2)[1]
    assert "`langdit prune --optimizer-state` removed" in errors


def test_mlflow_forgets_a_removed_study(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer)
    run_here(path, "--name", "gone")
    run_here(path, "--seeds", "2", mirror=True)
    assert langdit_here("rm", "gone", "--yes")[0] == 0
    assert load(workspace / "mlflow.db").runs["seed"].tolist() == [2]


def test_a_users_own_files_are_never_removed(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"train.steps": 2})
    run_here(path, "--name", "mine")
    run_here("mine", "--retrain", "R1")
    (retrained,) = workspace.glob("trials/*")
    (set_aside,) = workspace.glob("set-aside/*/*")
    backup = shutil.copytree(set_aside, set_aside.with_name("keep this"))
    (workspace / "data" / "0123456789abcdef").mkdir()
    folders = [workspace / "set-aside", set_aside.parent, set_aside, retrained, *retrained.glob("checkpoints/*")]
    own = [folder / "notes.txt" for folder in (*folders, *workspace.glob("data/*"))]
    own.append(workspace / "data" / "0123456789abcdef" / "train.bin")
    for file in own:
        file.write_text("mine")
    own += [file for file in backup.rglob("*") if file.is_file()]
    assert langdit_here("prune", "--yes")[0] == 0
    assert langdit_here("rm", "mine", "--yes")[0] == 0
    left = [file for top in ("trials", "data", "set-aside") for file in (workspace / top).rglob("*") if file.is_file()]
    assert sorted(left) == sorted(own)


@pytest.mark.parametrize("linked", [["trials"], ["data"], ["trials", "data"]])
@pytest.mark.parametrize("cleaned", ["owner", "borrower"])
def test_a_folder_that_another_workspace_shares_keeps_what_that_needs(linked, cleaned, tmp_path, scorer):
    path = write_sweep(tmp_path, scorer, {"train.steps": 2})
    places = {name: ["--workspace", tmp_path / name] for name in ("owner", "borrower")}
    run_here(path, "--name", "study", *places["owner"])
    (tmp_path / "borrower").mkdir()
    for top in linked:
        (tmp_path / "borrower" / top).symlink_to(tmp_path / "owner" / top)
    run_here(path, "--name", "study", *places["borrower"])
    (other,) = places.keys() - {cleaned}

    def files():
        return {file for top in ("trials", "data") for file in (tmp_path / other / top).glob("[!.]*/**/*")}

    before = files()
    for words in (["rm", "study"], ["prune"]):
        assert langdit_here(*words, "--yes", *places[cleaned])[0] == 0
    assert files() == before
    assert "Nothing to train" in run_here("study", *places[other])[1]
    assert langdit_here("rm", "study", "--yes", *places[other])[0] == 0
    assert list((tmp_path / other / "trials").glob("[!.]*")) == []


def test_nothing_is_removed_while_a_studys_needs_are_unknown(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"train.steps": 2})
    run_here(path, "--name", "damaged")
    records = [*workspace.glob("studies/*"), *workspace.glob("backups/*")]
    run_here(path, "--name", "twin")
    for file in records:
        file.write_bytes(b"")
    code, _, errors = langdit_here("rm", "twin", "--yes")
    assert code == 2
    assert "the runs that it needs are not known" in errors
    assert "Nothing to train" in run_here(path, "--name", "damaged")[1]
    assert langdit_here("rm", "twin", "--yes")[0] == 0
    assert held(workspace) == ["R1"]


def test_prune_leaves_a_users_copy_of_token_files(tmp_path, scorer, workspace):
    run_here(write_sweep(tmp_path, scorer))
    (tokens,) = (workspace / "data").iterdir()
    shutil.copytree(tokens, tokens.with_name("my-backup"))
    assert "nothing to remove" in langdit_here("prune", "--yes")[1]
