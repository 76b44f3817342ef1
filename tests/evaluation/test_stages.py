"""An evaluation does only the stages that the workspace lacks."""

import json
import shutil

import pandas as pd
import pytest

import langdit
from langdit.evaluation.model_evaluator import ModelEvaluator
from tests.support import (
    FIXTURES,
    MASKED,
    PLAID,
    ROOT,
    langdit_here,
    logged,
    make_scorer,
    run_folder,
    run_here,
    write_sweep,
)

METRIC = str(ROOT / "sweeps" / "examples" / "metric.py")


@pytest.fixture(scope="module")
def other_scorer(tmp_path_factory):
    return make_scorer(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def work(monkeypatch):
    """Gives the sample ids that were generated, and the likelihoods that were measured, since it was last called."""
    ids, likelihoods, samples, likelihood = [], [], ModelEvaluator.samples, ModelEvaluator.likelihood
    monkeypatch.setattr(ModelEvaluator, "samples", lambda self, *rest: (ids.extend(rest[1]), samples(self, *rest))[1])
    monkeypatch.setattr(ModelEvaluator, "likelihood", lambda *rest: (likelihoods.append(1), likelihood(*rest))[1])

    def since():
        done = list(ids), len(likelihoods)
        ids.clear(), likelihoods.clear()
        return done

    return since


def test_each_setting_redoes_just_the_stages_that_depend_on_it(tmp_path, scorer, other_scorer, workspace, work):
    sweep = write_sweep(tmp_path, scorer)
    six, chosen = list(range(6)), []
    for setting, expected in [
        ("eval.seed=0", (six, 1)),
        (f"eval.scorer={other_scorer}", ([], 0)),
        ("eval.protocol=mdlm", ([], 0)),
        ("eval.nelbo_rows=4", ([], 1)),
        ("eval.samples=9", ([6, 7, 8], 0)),
        ("eval.samples=6", ([], 0)),
        ("eval.sampler=euler", ([], 0)),
        ("eval.sampler=heun", (six, 0)),
        ("eval.temperature=0.5", (six, 0)),
        ("eval.self_cond=weighted", (six, 0)),
        ("eval.nfe=4", (six, 0)),
        ("eval.prompt_tokens=2", (six, 0)),
        ("eval.seed=1", (six, 1)),
    ]:
        chosen += ["--set", setting]
        done_already = setting in ("eval.samples=6", "eval.sampler=euler")
        assert ("1 run(s) to do" in run_here(sweep, *chosen)[1]) != done_already, setting
        assert work() == expected, setting
    assert sum(attempt["trains"] for attempt in run_folder(workspace, "R1").state().attempts) == 1


def test_samples_that_are_added_give_the_evaluation_of_all_at_once(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, MASKED)
    run_here(sweep, "--set", "eval.samples=2")
    few = logged(run_folder(workspace, "R1"))[1]
    for location in (workspace, tmp_path / "at once"):
        run_here(sweep, "--workspace", location)
    added, ((eval_key, (metrics, samples)),) = (
        logged(run_folder(workspace, "R1"))[1],
        logged(run_folder(tmp_path / "at once", "R1"))[1].items(),
    )
    assert added[eval_key][0] == pytest.approx(metrics, rel=1e-5)
    assert [sample["token_ids"] for sample in added.pop(eval_key)[1]] == [sample["token_ids"] for sample in samples]
    assert added == few


def test_a_released_evaluation_is_reused_without_its_checkpoint(tmp_path, other_scorer, workspace, work):
    stored = shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")
    shutil.move(stored / "workspace", workspace)
    before = langdit.analysis.load(workspace)
    more = "--set", "eval.samples=5", "--set", "eval.nelbo_estimator=1"
    run_here(stored / "stored.yaml", "--only", "R2", "--seeds", "1", *more)
    assert work() == ([4], 0)
    for checkpoints in workspace.glob("trials/*/checkpoints"):
        shutil.rmtree(checkpoints)
    run_here(stored / "stored.yaml", "--set", f"eval.scorer={other_scorer}")
    assert work() == ([], 0)
    assert not list(workspace.glob("trials/*/checkpoints"))

    after = langdit.analysis.load(workspace)
    rescored = after.evaluations[after.evaluations["scorer"] != before.evaluations["scorer"][0]].reset_index()
    assert (rescored["gen_ppl"] != before.evaluations["gen_ppl"]).all()
    same = ["run_id", "nelbo", "nelbo_prior", "held_out_rows", "entropy", "denoiser_calls", "flops", "curve_gamma"]
    pd.testing.assert_frame_equal(rescored[same], before.evaluations[same])
    assert (
        after.samples[after.samples["scorer"] == rescored["scorer"][0]]["text"].tolist()
        == before.samples["text"].tolist()
    )
    kept = after.evaluations[after.evaluations["evaluation_id"] == before.evaluations["evaluation_id"][0]]
    assert kept["gen_ppl"].tolist() == before.evaluations["gen_ppl"].tolist()


def test_a_new_metric_is_filled_in_for_old_runs_and_read_without_its_plugin(tmp_path, workspace, work):
    stored = shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")
    shutil.move(stored / "workspace", workspace)
    sweep = stored / "stored.yaml"
    as_stored = sweep.read_text().replace("nelbo_rows: 4", "nelbo_rows: 4, nelbo_estimator: 1")
    sweep.write_text(f"{as_stored}plugins: [{json.dumps(METRIC)}]\n")
    run_here(sweep, mirror=True)
    asked = ["--set", "eval.metrics=distinct", "--set", "report.metric=distinct"]
    run_here(sweep, *asked)
    threes = langdit.analysis.load(workspace).evaluations
    asked += ["--set", "eval.metric_options.distinct.n=1"]
    run_here(sweep, *asked, mirror=True)
    assert work() == ([], 0)
    assert langdit_here("export", sweep, *asked, "--out", tmp_path / "export")[0] == 0
    for source in (workspace, tmp_path / "export", workspace / "mlflow.db"):
        tables = langdit.analysis.load(source)
        assert len(tables.evaluations) == len(threes) == 6
        expected = tables.samples.groupby("run_id")["text"].sum().map(lambda text: len(set(text)) / len(text))
        assert tables.evaluations.set_index("run_id")["distinct"].to_dict() == expected.to_dict()
        assert tables.evaluations["real_distinct"].max() < threes["real_distinct"].min()
        assert "Distinct n-grams" in langdit.analysis.ladder_table(tables).columns
    run_here(sweep)
    assert langdit.analysis.load(workspace).evaluations["distinct"].count() == 6


@pytest.mark.parametrize("change", [{}, PLAID], ids=["langflow", "plaid"])
def test_samplers_are_compared_at_equal_calls(change, tmp_path, scorer, workspace):
    run_here(write_sweep(tmp_path, scorer, change | {"eval.sampler": "euler,heun,ddpm", "eval.nfe": [1, 4, 5]}))
    _, _, evaluations, samples = langdit.analysis.load(workspace)
    assert len(evaluations) == evaluations["label"].nunique() == 9
    assert (evaluations["denoiser_calls"] == evaluations["nfe"] + bool(change)).all()
    model = langdit.load(workspace / run_folder(workspace, "R1").path)
    for row in evaluations[evaluations["nfe"] == 5].itertuples():
        recorded = samples[samples["evaluation_id"] == row.evaluation_id]["token_ids"].map(list).tolist()
        assert model.sample(6, 5, sampler=row.sampler).tolist() == recorded
    assert evaluations[evaluations["nfe"] == 5]["gen_ppl"].nunique() == 3
