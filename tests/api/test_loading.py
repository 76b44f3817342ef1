"""Exports and `load` read only what is asked for, and give the same tables whichever way they go."""

import shutil
from types import SimpleNamespace

import pandas as pd
import pytest

import langdit
from langdit.tracking import mirror
from langdit.tracking.sync_state import mirrored_runs
from langdit.workspace import export
from langdit.workspace.run_folders.folder import RunFolder
from langdit.workspace.workspace import Workspace
from tests.support import AUTOREGRESSIVE, langdit_here, run_here, write_sweep


@pytest.fixture(scope="module")
def made(tmp_path_factory, scorer):
    """The last variant brings a column that the earlier ones lack."""
    folder = tmp_path_factory.mktemp("loading")
    changes = {"plain": {}, "baseline": AUTOREGRESSIVE, "prompted": {"eval.prompt_tokens": 2}}
    variants = {name: {"set": change} for name, change in changes.items()}
    sweep = write_sweep(folder, scorer, {"eval.steps": [4, 12]}, ladder={}, variants=variants)
    run_here(sweep, "--workspace", folder / "runs", "--name", "all")
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(export, "ROWS_AT_ONCE", {"metrics": 7, "samples": 4})
        patches.setattr(mirror, "COPIED_TOKENS", 0)
        assert langdit_here("export", "all", "--workspace", folder / "runs", "--out", folder / "export")[0] == 0
        opened = Workspace(folder / "runs")
        mirror.Mirror(opened).sync(mirrored_runs(opened, active=()))
    places = {"workspace": folder / "runs", "export": folder / "export", "mlflow": folder / "runs" / "mlflow.db"}
    return SimpleNamespace(sweep=sweep, places=places, whole=langdit.analysis.load(folder / "runs"))


@pytest.mark.parametrize("place", ["workspace", "export", "mlflow"])
def test_steps_and_samples_are_chosen_before_they_are_read(place, made, monkeypatch):
    for name in made.whole.keys():  # noqa: SIM118
        pd.testing.assert_frame_equal(langdit.analysis.load(made.places[place])[name], made.whole[name])
    asked, samples = [], RunFolder.samples
    monkeypatch.setattr(
        RunFolder, "samples", lambda self, eval_key: asked.append(eval_key[0]) or samples(self, eval_key)
    )
    early = langdit.analysis.load(made.places[place], steps=4)
    for name in ("evaluations", "samples"):
        pd.testing.assert_frame_equal(early[name], made.whole[name].query("step == 4").reset_index(drop=True))
    without = langdit.analysis.load(made.places[place], samples=False)
    assert len(without.samples) == 0
    assert len(without.evaluations) == 6
    assert "text" in without.samples
    assert asked == ([] if place == "export" else [4, 4, 4])
    with pytest.warns(UserWarning, match="Nothing was evaluated at step 5"):
        langdit.analysis.load(made.places[place], steps=[4, 5])


def test_an_export_without_samples(made, tmp_path):
    shutil.copytree(made.places["export"], tmp_path / "out")
    langdit_here("export", "all", "--workspace", made.places["workspace"], "--out", tmp_path / "out", "--no-samples")
    for steps in (None, [4, 12]):
        tables = langdit.analysis.load(tmp_path / "out", steps=steps)
        assert len(tables.samples) == 0
        pd.testing.assert_frame_equal(tables.evaluations, made.whole.evaluations)
    assert len(list((tmp_path / "out").iterdir())) == 5


def test_mlflow_holds_no_large_samples_and_says_when_their_link_is_dead(made, monkeypatch, tmp_path):
    artifacts = list(made.places["workspace"].glob("mlflow-artifacts/**/evaluations/*.json"))
    assert len(artifacts) == 12  # Six evaluations, and their probes.
    assert not (any("token_ids" in file.read_text() for file in artifacts))
    trials = (made.places["workspace"] / "trials").rename(tmp_path / "away")
    try:
        with pytest.warns(UserWarning, match="Samples are left out"):
            tables = langdit.analysis.load(made.places["mlflow"])
    finally:
        trials.rename(made.places["workspace"] / "trials")
    assert len(tables.evaluations) == 6
    assert len(tables.samples) == 0


def test_several_studies(made, workspace):
    shutil.copytree(made.places["workspace"], workspace, ignore=shutil.ignore_patterns("mlflow*"))
    run_here(made.sweep, "--only", "plain", "--set", "eval.nfe=2", "--name", "few")
    both = langdit.analysis.load(workspace, ["all", "few"])
    assert len(both.runs) == 3
    assert len(both.evaluations) == 8
    assert len(both.samples) == 48
