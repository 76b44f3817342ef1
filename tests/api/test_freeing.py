"""`rm` and `prune` free disk, and never take a result that a study shows."""

import io
import json
import shutil
from unittest.mock import patch

import pytest

from langdit.analysis import load
from langdit.workspace import cleanup as disk
from langdit.workspace.workspace import Workspace
from tests.support import InProcessScheduler, assert_identical, langdit_here, run_folder, run_here, write_sweep

LADDER = {"ladder": {"R1": {}, "R2": {"model.norm": "rms"}, "R3": {"model.qk_norm": True}}}


def held(workspace, folder="trials"):
    return sorted(name.partition("-")[0] for name in Workspace(workspace).store.children(folder))


def shown(study):
    code, output, errors = langdit_here("show", study)
    assert code == 0, errors
    return output


@pytest.fixture(params=["folder", "s3"])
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
    assert (held(anywhere), shown("two")) == (["R1", "R2", "R3"], before)
    assert "trials/R1-seed1" in langdit_here("rm", "two", "--dry-run")[1]
    for answer, code in (("n\n", 1), ("", 2), ("y\n", 0)):
        assert held(anywhere) == ["R1", "R2", "R3"]
        with patch("sys.stdin", io.StringIO(answer)):
            assert langdit_here("rm", "two")[0] == code
    assert (held(anywhere), len(held(anywhere, "data"))) == (["R3"], 1)
    assert langdit_here("rm", "one", "--yes")[0] == 0
    assert [held(anywhere, folder) for folder in ("trials", "data", "sweeps", "studies")] == [[]] * 4


def test_a_removal_that_is_cut_short_anywhere_can_be_finished_or_undone(tmp_path, scorer, workspace):
    run_here(write_sweep(tmp_path, scorer), "--name", "mine")
    shutil.copytree(workspace, tmp_path / "whole")
    for undone in (False, True):

        def half_removed(path, undone=undone):
            (path / "journal").rename(tmp_path / f"{undone}")
            raise KeyboardInterrupt

        with patch("langdit.workspace.stores.base.shutil.rmtree", half_removed):
            assert langdit_here("rm", "mine", "--yes")[0] != 0
        assert json.loads(langdit_here("list", "--json")[1])["studies"][0]["done"] == 0
        if undone:
            run_here("mine")
            assert_identical(run_folder(workspace, "R1"), run_folder(tmp_path / "whole", "R1"))
        else:
            assert (langdit_here("rm", "mine", "--yes")[0], held(workspace)) == (0, [])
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
    assert ("is running" in answers[0], "nothing to remove" in answers[1], answers[2]) == (True, True, 0)
    with Workspace(workspace).present("starting"):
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
    planned = disk.Disk(opened).to_prune((), False, False)
    assert langdit_here("prune", "--yes")[0] == 0
    freed = sum(sum(was.values()) - sum(opened.store.sizes(top).values()) for top, was in sizes.items())
    assert (freed, opened.store.sizes("trials")) == (sum(each.size for each in planned), sizes["trials"])
    assert (held(anywhere, "set-aside"), len(held(anywhere, "data"))) == ([], 1)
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
