"""A study is read and run again by its name alone."""

import json
import re
import shlex
import shutil
import subprocess

import pandas as pd
import pytest

from langdit.analysis import load
from tests.support import ROOT, langdit_here, run_here, write_corpus, write_sweep

TWO_RUNGS = {"ladder": {"R1": {}, "R2": {"model.norm": "rms"}}, "seeds": [1, 2]}
PLUGIN = """
from pathlib import Path
import torch
from langdit import plugins

Path({mark!r}).touch()

@plugins.norm("idle")
class Idle(torch.nn.Identity):
    pass
"""


def studies(*options):
    code, output, errors = langdit_here("list", "--json", *options)
    assert code == 0, errors
    return json.loads(output)["studies"]


def test_a_study_needs_no_flag_file_or_corpus(tmp_path, scorer, workspace):
    folder, mark = tmp_path / "project", tmp_path / "loaded"
    ladder = {"R1": {}, "R2": {"model.norm": "idle"}}
    path = write_sweep(folder, scorer, ladder=ladder, seeds=[1, 2], plugins=["idle.py"])
    (folder / "idle.py").write_text(PLUGIN.format(mark=str(mark)))
    printed, errors = run_here(path, "--set", "train.lr=0.02", "--name", "[b]my $study")
    assert "Study: [b]my $study" in errors
    shutil.rmtree(folder)
    mark.unlink()
    (study,) = studies()
    assert shlex.split(study.pop("command"))[3:] == [str(path), "--set", "train.lr=0.02", "--name", "[b]my $study"]
    stored = sum(file.stat().st_size for file in (workspace / "trials").rglob("*") if file.is_file())
    assert study == {"name": "[b]my $study", "sweep": "tiny", "scale": "mini", "runs": 4, "done": 4, "bytes": stored}
    assert langdit_here("show", study["name"])[1].strip() == printed.strip()
    assert "4 of 4 done" in langdit_here("status", study["name"])[1]
    assert langdit_here("report", study["name"], "--out", tmp_path / "report")[0] == 0
    assert set(pd.read_csv(tmp_path / "report" / "contrasts.csv")["n"]) == {2}
    assert langdit_here("export", study["name"], "--only", "R2", "--out", tmp_path / "export")[0] == 0
    assert load(tmp_path / "export").runs[["variant", "train.lr"]].values.tolist() == [["R2", 0.02]] * 2
    assert not mark.exists()
    assert "Nothing to train: 4 run(s)" in run_here(study["name"])[1]
    assert "2 run(s) to do, 4 done already" in run_here(study["name"], "--seeds", "1,2,3")[1]
    assert [(each["name"] == study["name"], each["done"]) for each in studies()] == [(True, 4), (False, 6)]


def test_a_narrow_terminal_breaks_no_path_or_command(tmp_path, scorer, workspace, monkeypatch):
    run_here(write_sweep(tmp_path, scorer), "--name", "one")
    monkeypatch.setenv("COLUMNS", "30")
    assert studies()[0]["command"] in langdit_here("list")[1]
    assert f"{tmp_path}/out/runs.parquet: 1 rows" in langdit_here("export", "one", "--out", tmp_path / "out")[1]


def test_a_bare_name_means_its_own_results_or_else_its_only_study(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, **TWO_RUNGS)
    run_here(path, "--set", "train.lr=0.02", "--seeds", "1")
    (first,) = studies()
    assert all(f"Reading the study {first['name']}" in langdit_here("show", each)[2] for each in (path, "tiny"))
    code, _, errors = langdit_here("report", path, "--set", "train.lr=0.03")
    assert (code, "nothing of" in errors, (workspace / "reports").exists()) == (2, True, False)
    run_here(path, "--set", "train.lr=0.03", "--seeds", "1", "--only", "R2")
    code, _, errors = langdit_here("report", path)
    assert code == 2
    assert all(f"{each['name']}: {each['command']}" in errors for each in studies())
    with pytest.warns(UserWarning, match=rf"2 run\(s\) are left out.* one of: {first['name']}\."):
        assert len(load(workspace).runs) == 1
    assert load(workspace, study=first["name"]).runs["train.lr"].tolist() == [0.02, 0.02]
    run_here(path)
    run_here(path, "--set", "resources.log_every=3")
    code, output, errors = langdit_here("show", path)
    assert (code, "seeds 1, 2" in output, errors, len(studies())) == (0, True, "", 3)


def test_an_edited_file_never_changes_what_a_study_shows(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"train.lr": 0.02})
    run_here(path, "--name", "mine")
    assert "that is the study of" in run_here(path, "--name", "mine", "--seeds", "5", expect=2)[1]
    assert "a sweep's own name" in run_here(path, "--name", "ladder", expect=2)[1]
    write_sweep(tmp_path, scorer, {"train.lr": 0.03})
    errors = run_here("mine")[1]
    assert (f"{path} has changed" in errors, "Nothing to train" in errors) == (True, True)
    errors = run_here(path, "--name", "mine")[1]
    before, _ = studies()
    assert f"now the study {before['name']}" in errors
    assert [load(workspace, each).runs["train.lr"][0] for each in (before["name"], "mine")] == [0.02, 0.03]
    write_corpus(tmp_path / "corpus.txt")
    with (tmp_path / "corpus.txt").open("a") as corpus:
        corpus.write("One more line.\n")
    assert "its corpus or tokenizer has changed" in run_here("mine", expect=2)[1]


@pytest.mark.parametrize("fixture", ["format-1", "format-2", "format-3"])
def test_a_released_workspace_lists_its_studies(fixture, tmp_path):
    (source,) = [each.parent for each in (ROOT / "tests" / "fixtures" / fixture).rglob("workspace.json")]
    subprocess.run(["cp", "-r", source, tmp_path / "runs"], check=True)
    options = ["--workspace", tmp_path / "runs"]
    found = studies(*options)
    assert any(study["done"] for study in found)
    for study in found:
        assert langdit_here("show", study["name"], *options)[0] == 0
        assert load(tmp_path / "runs", study["name"]).runs["run_id"].nunique() == study["runs"]
    assert "nothing to remove" in langdit_here("prune", "--yes", *options)[1]
    for study in found:
        assert langdit_here("rm", study["name"], "--yes", *options)[0] == 0
    assert (studies(*options), list((tmp_path / "runs" / "trials").iterdir())) == ([], [])


def shown(name):
    code, output, errors = langdit_here("show", name)
    assert code == 0, errors
    return output


def test_another_evaluation_is_another_study(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"eval.nfe": [3, 2]})
    run_here(path, "--name", "paper")
    before = shown("paper")
    for settings in ({"eval.nfe": [2, 3]}, {"eval.nfe": [3, 2], "eval.temperature": 0.3}, {"eval.nfe": 1}):
        run_here(write_sweep(tmp_path, scorer, settings))
    assert "that is the study of" in run_here(path, "--name", "paper", "--set", "eval.nfe=4", expect=2)[1]
    assert (shown("paper"), len(studies())) == (before, 4)
    assert langdit_here("export", "paper", "--out", tmp_path / "export")[0] == 0
    for tables in (load(workspace, "paper"), load(tmp_path / "export")):
        assert sorted(tables.evaluations[["nfe", "temperature"]].values.tolist()) == [[2, 1], [3, 1]]
    own, other = (langdit_here("report", "paper", *more)[1] for more in ([], ["--set", "eval.nfe=1"]))
    assert own != other


def test_rounds_belong_to_the_study_that_ran_them(tmp_path, scorer, workspace):
    keys = {"ladder": {"R1": {}, "R2": {"train.lr": 0.2}}, "seeds": [1, 2]}
    run_here(write_sweep(tmp_path, scorer, **keys), "--name", "a")
    before = shown("a")
    path = write_sweep(tmp_path, scorer, until={"within": "0.001%", "max_seeds": 3, "max_samples": 6}, **keys)
    printed, _ = run_here(path, "--name", "b", "--set", "eval.nfe=2")
    assert re.sub(r"Warning: This leaves out results of the same sweep at seed 3.*\n", "", shown("a")) == before
    assert shown("b").strip() == printed.strip()
    assert [(each["done"], each["runs"]) for each in studies()] == [(4, 4), (6, 6)]
    assert langdit_here("rm", "b", "--yes")[0] == 0
    assert (shown("a"), len(list(workspace.glob("trials/*")))) == (before, 4)
    assert "Nothing to train: 4 run(s)" in run_here("a")[1]


def test_a_path_after_a_studys_name_starts_from_here(tmp_path, scorer, workspace, monkeypatch):
    monkeypatch.chdir(write_sweep(tmp_path / "first", scorer).parent)
    run_here("tiny.yaml", "--name", "mine")
    (tmp_path / "second").mkdir()
    monkeypatch.chdir(tmp_path / "second")
    write_corpus(tmp_path / "second" / "corpus.txt", 300)
    assert "200 documents" in langdit_here("data", "prepare", "mine")[1]
    run_here("mine", "--set", "data.source=corpus.txt", "--name", "other")
    assert load(workspace, "other").runs["data.source"].tolist() == [str(tmp_path / "second" / "corpus.txt")]


def as_before_studies(workspace, forgotten=()):
    shutil.rmtree(workspace / "studies")
    for file in workspace.glob("sweeps/*.json"):
        record = json.loads(file.read_text())
        trials = [{key: value for key, value in run.items() if key not in forgotten} for run in record["trials"]]
        file.write_text(json.dumps(record | {"study_id": None, "trials": trials}))


FOUR_RUNGS = {
    "ladder": {"R1": {}, "R2": {"train.lr": 0.1}, "R3": {"train.lr": 0.01}, "R4": {"train.lr": 0.2}},
    "seeds": [1, 2],
}


@pytest.mark.parametrize(
    ("only", "forgotten"), [("R1,R4", ["ladder_length"]), ("R1,R2,R3", ["ladder_length"]), ("R2,R3", [])]
)
def test_an_earlier_study_of_some_rungs_shows_what_its_command_did(only, forgotten, tmp_path, scorer, workspace):
    printed, _ = run_here(write_sweep(tmp_path, scorer, {"train.steps": 4}, **FOUR_RUNGS), "--only", only)
    as_before_studies(workspace, forgotten)
    (study,) = studies()
    rows = [re.findall(r"^R\d vs R\d.*", text, re.MULTILINE) for text in (printed, shown(study["name"]))]
    assert rows[0] == rows[1] != []


def test_removing_an_earlier_study_leaves_the_others_whole(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"train.steps": 4}, **FOUR_RUNGS)
    run_here(path)
    run_here(path, "--only", "R2,R3")
    as_before_studies(workspace)
    whole, part = (each["name"] for each in studies())
    before = shown(part)
    assert langdit_here("rm", whole, "--yes")[0] == 0
    assert shown(part) == before
    assert langdit_here("rm", part, "--yes")[0] == 0
    assert (studies(), list(workspace.glob("trials/*")), list(workspace.glob("data/*"))) == ([], [], [])
