"""Results from before the second NELBO estimator: shown as they are, brought up to date, and never mixed."""

import json
import shutil

import pandas as pd
import pytest

import langdit
from langdit.api.study_lookup import open_for_reading
from langdit.api.summary import summarise
from langdit.evaluation.model_evaluator import ModelEvaluator
from langdit.sweep.planner import Overrides
from langdit.workspace.workspace import Workspace
from tests.analysis.synthetic import plant
from tests.support import FIXTURES, langdit_here, run_here


@pytest.fixture
def sweep(tmp_path, workspace):
    stored = shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")
    shutil.move(stored / "workspace", workspace)
    return stored / "stored.yaml"


def nelbo_contrast(sweep, out):
    code, _, errors = langdit_here("report", sweep, "--out", out)
    assert code == 0
    (row,) = pd.read_csv(out / "contrasts.csv").query("metric == 'nelbo' and variant == 'plaid'").itertuples()
    return (row.n, row.estimate), "first estimator" in errors


def statuses(sweep):
    return {run["status"] for run in json.loads(langdit_here("sweep", "status", sweep, "--json")[1])["runs"]}


def expected(workspace, estimator):
    rows = langdit.analysis.load(workspace).evaluations.query(f"nelbo_estimator == {estimator}")
    means = rows.groupby("variant")["nelbo"].mean()
    return 2, pytest.approx(means["plaid"] - means["R1"])


def test_a_report_has_one_estimator_at_every_stage_of_the_update(sweep, workspace, tmp_path, monkeypatch):
    monkeypatch.delattr(ModelEvaluator, "samples")
    before, checkpoints = langdit.analysis.load(workspace).evaluations, sorted(workspace.glob("trials/*/checkpoints/*"))
    assert nelbo_contrast(sweep, tmp_path / "report") == (expected(workspace, 1), True)
    assert statuses(sweep) == {"done"}
    run_here(sweep, "--only", "R1")
    assert statuses(sweep) == {"done", "partial"}
    assert nelbo_contrast(sweep, tmp_path / "report") == (expected(workspace, 1), True)
    assert "only to evaluate" in run_here(sweep)[1]
    assert nelbo_contrast(sweep, tmp_path / "report") == (expected(workspace, 2), False)

    assert sorted(workspace.glob("trials/*/checkpoints/*")) == checkpoints
    after = langdit.analysis.load(workspace).evaluations.set_index(["nelbo_estimator", "run_id"]).sort_index()
    assert after.loc[1, "nelbo"].to_dict() == before.set_index("run_id")["nelbo"].to_dict()
    assert after.loc[1, "gen_ppl"].to_dict() == after.loc[2, "gen_ppl"].to_dict()
    assert after["evaluation_id"].nunique() == 2
    assert (after.loc[2, "nelbo_se"] > 0).all()


def test_the_first_estimator_still_gives_the_stored_values(sweep, workspace):
    before = langdit.analysis.load(workspace).evaluations
    for evaluations in workspace.glob("trials/*/evaluations"):
        shutil.rmtree(evaluations)
    run_here(sweep, "--set", "eval.nelbo_estimator=1")
    after = langdit.analysis.load(workspace).evaluations
    assert after["evaluation_id"].tolist() == before["evaluation_id"].tolist()
    assert after["nelbo"].tolist() == pytest.approx(before["nelbo"].tolist(), rel=1e-4)


def test_without_its_checkpoints_a_study_stays_as_it_was(sweep, workspace):
    shutil.rmtree(next(workspace.glob("trials/R2-seed1*/checkpoints")))
    errors = run_here(sweep)[1]
    assert ("checkpoints are gone" in errors, "Nothing to train: 6 run(s) done" in errors) == (True, True)
    run_here(sweep, "--seeds", "1,2,3")
    assert langdit.analysis.load(workspace).evaluations["nelbo_estimator"].tolist() == [1] * 9
    assert "checkpoints are gone" not in run_here(sweep, "--retrain", "R2")[1]


def test_the_laptop_scale_as_it_was_released_is_reported(workspace):
    former = ["eval.samples=128", "eval.early_samples=none", "eval.nelbo_rows=1024", "eval.nelbo_estimator=1"]
    _, planted = plant(workspace, "ladder", lambda variant, seed, *_: variant.rung + seed / 100, overrides=former)
    released = json.loads((FIXTURES / "fingerprints.json").read_text())["ladder/laptop"]["R7"][1]
    assert planted.variants[-1].evaluations[0].id == released
    opened = Workspace(workspace)
    (sweep,) = open_for_reading(opened, ["ladder"], Overrides(), "results")
    found = summarise(opened, sweep)
    assert found.contrasts.query("metric == 'gen_ppl_byte'")["estimate"].tolist() == pytest.approx([1] * 6 + [6])
    assert "missing" not in [table.name for table in found.tables]
    assert len(found.study.history("R7")) == 9
    (other,) = open_for_reading(opened, ["ladder"], Overrides(overrides=["eval.samples=256"]), "results")
    assert summarise(opened, other).contrasts.empty
