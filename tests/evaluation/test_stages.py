"""An evaluation does only the stages that the workspace lacks."""

import shutil
from types import SimpleNamespace

import pandas as pd
import pytest

import langdit
from langdit.evaluation.model_evaluator import ModelEvaluator
from tests.support import (
    MASKED,
    PLAID,
    ROOT,
    evaluation_keys,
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
    """The sample ids that were drawn, and the number of likelihoods that were measured."""
    done = SimpleNamespace(sample_ids=[], likelihoods=0)
    samples = ModelEvaluator.samples
    likelihood = ModelEvaluator.likelihood

    def recording_samples(self, evaluation, ids):
        done.sample_ids += ids
        return samples(self, evaluation, ids)

    def recording_likelihood(self, evaluation):
        done.likelihoods += 1
        return likelihood(self, evaluation)

    monkeypatch.setattr(ModelEvaluator, "samples", recording_samples)
    monkeypatch.setattr(ModelEvaluator, "likelihood", recording_likelihood)
    return done


def test_each_setting_redoes_just_the_stages_that_depend_on_it(tmp_path, scorer, other_scorer, workspace, work):
    sweep = write_sweep(tmp_path, scorer)
    six = list(range(6))
    chosen = []
    for setting, sample_ids, likelihoods in [
        ("eval.seed=0", six, 1),
        (f"eval.scorer={other_scorer}", [], 0),
        ("eval.protocol=mdlm", [], 0),
        ("eval.nelbo_rows=4", [], 1),
        ("eval.samples=9", [6, 7, 8], 0),
        ("eval.samples=6", [], 0),
        ("eval.sampler=euler", [], 0),
        ("eval.sampler=heun", six, 0),
        ("eval.temperature=0.5", six, 0),
        ("eval.self_cond=weighted", six, 0),
        ("eval.nfe=4", six, 0),
        ("eval.prompt_tokens=2", six, 0),
        ("eval.seed=1", six, 1),
    ]:
        chosen += ["--set", setting]
        done_already = setting in ("eval.samples=6", "eval.sampler=euler")
        assert ("1 run(s) to do" in run_here(sweep, *chosen)[1]) != done_already, setting
        assert work.sample_ids == sample_ids, setting
        assert work.likelihoods == likelihoods, setting
        work.sample_ids = []
        work.likelihoods = 0
    assert sum(attempt["trains"] for attempt in run_folder(workspace, "R1").state().attempts) == 1


def test_samples_that_are_added_give_the_evaluation_of_all_at_once(tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer, MASKED)
    run_here(sweep, "--set", "eval.samples=2")
    few = logged(run_folder(workspace, "R1"))[1]
    for location in (workspace, tmp_path / "at once"):
        run_here(sweep, "--workspace", location)
    added = logged(run_folder(workspace, "R1"))[1]
    at_once = run_folder(tmp_path / "at once", "R1")
    (eval_key,) = evaluation_keys(at_once)
    metrics, samples = logged(at_once)[1][eval_key]
    assert added[eval_key][0] == pytest.approx(metrics, rel=1e-5)
    assert [sample["token_ids"] for sample in added.pop(eval_key)[1]] == [sample["token_ids"] for sample in samples]
    assert added == few


def test_an_evaluation_is_scored_again_without_its_checkpoint(tmp_path, scorer, other_scorer, workspace, work):
    sweep = write_sweep(tmp_path, scorer, ladder={"R1": {}, "R2": {"model.norm": "rms"}})
    run_here(sweep)
    before = langdit.analysis.load(workspace)
    work.sample_ids = []
    work.likelihoods = 0
    for checkpoints in workspace.glob("trials/*/checkpoints"):
        shutil.rmtree(checkpoints)
    run_here(sweep, "--set", f"eval.scorer={other_scorer}")
    assert work.sample_ids == []
    assert work.likelihoods == 0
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


def test_a_new_metric_is_filled_in_for_stored_runs_and_read_without_its_plugin(tmp_path, scorer, workspace, work):
    ladder = {"R1": {}, "R2": {"model.norm": "rms"}}
    sweep = write_sweep(tmp_path, scorer, ladder=ladder, seeds=[1, 2], plugins=[METRIC])
    run_here(sweep, mirror=True)
    work.sample_ids = []
    work.likelihoods = 0
    asked = ["--set", "eval.metrics=distinct", "--set", "report.metric=distinct"]
    run_here(sweep, *asked)
    threes = langdit.analysis.load(workspace).evaluations
    asked += ["--set", "eval.metric_options.distinct.n=1"]
    run_here(sweep, *asked, mirror=True)
    assert work.sample_ids == []
    assert work.likelihoods == 0
    assert langdit_here("export", sweep, *asked, "--out", tmp_path / "export")[0] == 0
    for source in (workspace, tmp_path / "export", workspace / "mlflow.db"):
        tables = langdit.analysis.load(source)
        assert len(tables.evaluations) == len(threes) == 4
        expected = tables.samples.groupby("run_id")["text"].sum().map(lambda text: len(set(text)) / len(text))
        assert tables.evaluations.set_index("run_id")["distinct"].to_dict() == expected.to_dict()
        assert tables.evaluations["real_distinct"].max() < threes["real_distinct"].min()
        assert "Distinct n-grams" in langdit.analysis.ladder_table(tables).columns
    run_here(sweep)
    assert langdit.analysis.load(workspace).evaluations["distinct"].count() == 4


@pytest.mark.parametrize(("change", "extra_calls"), [({}, 0), (PLAID, 1)], ids=["langflow", "plaid"])
def test_samplers_are_compared_at_equal_calls(change, extra_calls, tmp_path, scorer, workspace):
    run_here(write_sweep(tmp_path, scorer, change | {"eval.sampler": "euler,heun,ddpm", "eval.nfe": [1, 4, 5]}))
    _, _, evaluations, samples = langdit.analysis.load(workspace)
    assert len(evaluations) == evaluations["label"].nunique() == 9
    assert (evaluations["denoiser_calls"] == evaluations["nfe"] + extra_calls).all()
    model = langdit.load(workspace / run_folder(workspace, "R1").path)
    for row in evaluations[evaluations["nfe"] == 5].itertuples():
        recorded = samples[samples["evaluation_id"] == row.evaluation_id]["token_ids"].map(list).tolist()
        assert model.sample(6, 5, sampler=row.sampler).tolist() == recorded
    assert evaluations[evaluations["nfe"] == 5]["gen_ppl"].nunique() == 3
