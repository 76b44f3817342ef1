"""A study is read and run again by its name alone."""

import shlex
import shutil

import pandas as pd
import pytest

from langdit.analysis import load
from tests.support import langdit_here, listed_studies, run_here, shown, write_corpus, write_sweep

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


def test_a_study_needs_no_flag_file_or_corpus(tmp_path, scorer, workspace):
    folder, mark = tmp_path / "project", tmp_path / "loaded"
    ladder = {"R1": {}, "R2": {"model.norm": "idle"}}
    path = write_sweep(folder, scorer, ladder=ladder, seeds=[1, 2], plugins=["idle.py"])
    (folder / "idle.py").write_text(PLUGIN.format(mark=str(mark)))
    printed, errors = run_here(path, "--set", "train.lr=0.02", "--name", "[b]my $study")
    assert "Study: [b]my $study" in errors
    shutil.rmtree(folder)
    mark.unlink()
    (study,) = listed_studies()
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
    assert [(each["name"] == study["name"], each["done"]) for each in listed_studies()] == [(True, 4), (False, 6)]


def test_a_narrow_terminal_breaks_no_path_or_command(tmp_path, scorer, workspace, monkeypatch):
    run_here(write_sweep(tmp_path, scorer), "--name", "one")
    monkeypatch.setenv("COLUMNS", "30")
    assert listed_studies()[0]["command"] in langdit_here("list")[1]
    assert f"{tmp_path}/out/runs.parquet: 1 rows" in langdit_here("export", "one", "--out", tmp_path / "out")[1]


def test_a_bare_name_means_its_own_results_or_else_its_only_study(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, **TWO_RUNGS)
    run_here(path, "--set", "train.lr=0.02", "--seeds", "1")
    (first,) = listed_studies()
    assert all(f"Reading the study {first['name']}" in langdit_here("show", each)[2] for each in (path, "tiny"))
    code, _, errors = langdit_here("report", path, "--set", "train.lr=0.03")
    assert code == 2
    assert "nothing of" in errors
    assert not ((workspace / "reports").exists())
    run_here(path, "--set", "train.lr=0.03", "--seeds", "1", "--only", "R2")
    code, _, errors = langdit_here("report", path)
    assert code == 2
    assert all(f"{each['name']}: {each['command']}" in errors for each in listed_studies())
    with pytest.warns(UserWarning, match=rf"2 run\(s\) are left out.* one of: {first['name']}\."):
        assert len(load(workspace).runs) == 1
    assert load(workspace, study=first["name"]).runs["train.lr"].tolist() == [0.02, 0.02]
    run_here(path)
    run_here(path, "--set", "resources.log_every=3")
    code, output, errors = langdit_here("show", path)
    assert code == 0
    assert "seeds 1, 2" in output
    assert errors == ""
    assert len(listed_studies()) == 3


def test_an_edited_file_never_changes_what_a_study_shows(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"train.lr": 0.02})
    run_here(path, "--name", "mine")
    assert "that is the study of" in run_here(path, "--name", "mine", "--seeds", "5", expect=2)[1]
    assert "a sweep's own name" in run_here(path, "--name", "ladder", expect=2)[1]
    write_sweep(tmp_path, scorer, {"train.lr": 0.03})
    errors = run_here("mine")[1]
    assert f"{path} has changed" in errors
    assert "Nothing to train" in errors
    errors = run_here(path, "--name", "mine")[1]
    before, _ = listed_studies()
    assert f"now the study {before['name']}" in errors
    assert [load(workspace, each).runs["train.lr"][0] for each in (before["name"], "mine")] == [0.02, 0.03]
    write_corpus(tmp_path / "corpus.txt")
    with (tmp_path / "corpus.txt").open("a") as corpus:
        corpus.write("One more line.\n")
    assert "the contents of data.source have changed" in run_here("mine", expect=2)[1]


def test_another_evaluation_is_another_study(tmp_path, scorer, workspace):
    path = write_sweep(tmp_path, scorer, {"eval.nfe": [3, 2]})
    run_here(path, "--name", "paper")
    before = shown("paper")
    for settings in ({"eval.nfe": [2, 3]}, {"eval.nfe": [3, 2], "eval.temperature": 0.3}, {"eval.nfe": 1}):
        run_here(write_sweep(tmp_path, scorer, settings))
    assert "that is the study of" in run_here(path, "--name", "paper", "--set", "eval.nfe=4", expect=2)[1]
    assert shown("paper") == before
    assert len(listed_studies()) == 4
    assert langdit_here("export", "paper", "--out", tmp_path / "export")[0] == 0
    for tables in (load(workspace, "paper"), load(tmp_path / "export")):
        assert sorted(tables.evaluations[["nfe", "temperature"]].values.tolist()) == [[2, 1], [3, 1]]
    own, other = (langdit_here("report", "paper", *more)[1] for more in ([], ["--set", "eval.nfe=1"]))
    assert own != other


def test_a_path_after_a_studys_name_starts_from_here(tmp_path, scorer, workspace, monkeypatch):
    monkeypatch.chdir(write_sweep(tmp_path / "first", scorer).parent)
    run_here("tiny.yaml", "--name", "mine")
    (tmp_path / "second").mkdir()
    monkeypatch.chdir(tmp_path / "second")
    write_corpus(tmp_path / "second" / "corpus.txt", 300)
    assert "200 documents" in langdit_here("data", "prepare", "mine")[1]
    run_here("mine", "--set", "data.source=corpus.txt", "--name", "other")
    assert load(workspace, "other").runs["data.source"].tolist() == [str(tmp_path / "second" / "corpus.txt")]
