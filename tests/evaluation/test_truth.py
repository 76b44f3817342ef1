"""Evaluation on a chain: the figures against plain formulas, and whole sweeps at the `markov` scale."""

import math
import runpy
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.stats import spearmanr

import langdit
from langdit import analysis
from langdit.config.corpus.chain import Chain
from langdit.data import markov
from langdit.evaluation.distances import distance
from langdit.evaluation.truth import transition_features, transition_kl
from langdit.registry.metrics import MAUVE, MMD
from tests.support import ROOT, TINY, langdit_here, listed_studies, run_here, write_sweep

STATES = ["sun", "rain", "snow"]
T = np.array([[0.05, 0.8, 0.15], [0.3, 0.1, 0.6], [0.5, 0.05, 0.45]])
CHAIN = Chain.of(STATES, T)
SMALL = TINY | {"eval.samples": 48, "eval.steps": ["50%", "100%"], "eval.early_samples": 4, "eval.nelbo_rows": 32}
SMALL["eval.probes"] = []
BYPASS = """
from langdit import plugins

@plugins.formulation("bypass")
class Bypass(plugins.Masked):
    def draw_samples(self, draws, vocabulary, sampling):
        tokens = super().draw_samples(draws, vocabulary, sampling)
        return self.output_layer()(self.network(self.embedding[tokens])[0]).argmax(-1)
"""
OTHER_NOISE = """
import torch
from langdit import plugins

@plugins.formulation("backwards")
class Backwards(plugins.Autoregressive):
    def predictions(self, tokens, vocabulary):
        return plugins.Features.of(super().predictions(tokens.flip(1), vocabulary).hidden.flip(1))

    def draw_samples(self, draws, vocabulary, sampling):
        return super().draw_samples(draws, vocabulary, sampling).flip(1)

    def check_wiring(self):
        return []

@plugins.formulation("replacing")
class Replacing(plugins.Masked):
    def predicted(self, tokens, share, draws, vocabulary):
        other = (draws.uniform("other", tokens.shape[1]) * self.mask).long()
        noisy = torch.where(draws.uniform("which", tokens.shape[1]) < share, other, tokens)
        return plugins.Features.of(self.hidden(noisy, vocabulary))

    def loss(self, batch, vocabulary):
        features = self.predicted(batch.tokens, 0.5, batch.draws, vocabulary)
        weight = torch.full((len(batch.tokens),), 1 / batch.size)
        return plugins.Loss(vocabulary.loss(features, batch.tokens, weight).total, {})

    def draw_samples(self, draws, vocabulary, sampling):
        tokens = torch.zeros(len(draws.rows), self.spec.data.length, dtype=torch.int64)
        for call, share in enumerate([1, 0.5, 0]):
            tokens = vocabulary.argmax(self.predicted(tokens, share, draws.at(call), vocabulary))
        return tokens

@plugins.formulation("doubled")
class Doubled(plugins.Masked):
    def loss(self, batch, vocabulary):
        return plugins.Loss(2 * super().loss(batch, vocabulary).value, {})

@plugins.formulation("hasty")
class Hasty(plugins.Masked):
    def draw_samples(self, draws, vocabulary, sampling):
        return super().draw_samples(draws, vocabulary, plugins.Sampling(1))

@plugins.formulation("both")
class Both(Doubled, Hasty):
    def has_built_in_noise(self):
        return True
"""


def plain_kl(rows):
    pairs = Counter(pair for row in rows for pair in pairwise(row))
    starts = Counter(token for row in rows for token in row[:-1])
    return sum(n * math.log(n / starts[i] / T[i, j]) for (i, j), n in pairs.items()) / pairs.total()


def drawn(chain, count, seed=0):
    return chain.draw(8 * count, np.random.default_rng(seed)).reshape(count, 8)


def test_the_kl_is_its_formula():
    rows = np.random.default_rng(0).integers(3, size=(20, 8))
    assert transition_kl(CHAIN, rows)["transition_kl"] == pytest.approx(plain_kl(rows.tolist()), rel=1e-6)


def test_the_chains_own_samples_reach_the_floor():
    # 2M·KL is χ² with K(K − 1) degrees of freedom.
    values = [transition_kl(CHAIN, drawn(CHAIN, 500, seed))["transition_kl"] for seed in range(200)]
    assert np.mean(values) == pytest.approx(6 / (2 * 500 * 7), rel=0.15)


def test_the_kls_error_is_its_spread_over_sets_of_samples():
    other = Chain.of(STATES, np.sqrt(T))
    measured = pd.DataFrame(transition_kl(CHAIN, drawn(other, 300, seed)) for seed in range(300))
    assert measured["transition_kl_se"].mean() == pytest.approx(measured["transition_kl"].std(), rel=0.15)


def test_distances_tell_shuffled_rows_from_real_ones():
    real, other = (drawn(CHAIN, 300, seed) for seed in (0, 1))
    shuffled = np.random.default_rng(0).permuted(other, axis=1)
    real, other, shuffled = (transition_features(CHAIN, rows) for rows in (real, other, shuffled))
    assert distance(MMD, shuffled, real) > 5 * abs(distance(MMD, other, real))
    assert distance(MAUVE, shuffled, real) < distance(MAUVE, other, real) - 0.2


@pytest.fixture
def sweep(tmp_path, workspace, monkeypatch):
    """Writes a small sweep over a table of its own. Its 40 held-out rows are fewer than its samples."""
    monkeypatch.setattr(markov, "TOKENS", {"train": 2**14, "held_out": 320})
    monkeypatch.setattr("langdit.evaluation.scorer_files.scorer_folder", None)  # Nothing may be fetched.
    pd.DataFrame(T, STATES, STATES).to_csv(tmp_path / "table.csv")

    def write(settings=None, **keys):
        given = SMALL | {"data.transitions": "table.csv"} | (settings or {})
        document = {"name": "chain", "scale": "markov", "seeds": [1], "set": given, "ladder": {"R1": {}}} | keys
        (tmp_path / "chain.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
        return tmp_path / "chain.yaml"

    return write


@pytest.mark.parametrize("prompt", [0, 3])
def test_stored_figures_follow_from_the_samples(sweep, workspace, prompt):
    run_here(sweep({"eval.prompt_tokens": prompt}))
    tables = analysis.load(workspace)
    early, last = tables.evaluations.sort_values("step").to_dict("records")
    samples = tables.samples[tables.samples["step"] == 12]
    rows = [ids[max(prompt - 1, 0) :].tolist() for ids in samples["token_ids"]]
    nll = [-math.log(T[pair]) for row in rows for pair in pairwise(row)]
    assert last["gen_ppl"] == pytest.approx(math.exp(np.mean(nll)), rel=1e-6)
    assert last["transition_kl"] == pytest.approx(plain_kl(rows), rel=1e-5)
    assert samples["text"].iloc[0].split() == [STATES[token] for token in samples["token_ids"].iloc[0][prompt:]]
    assert last["excess_nelbo"] == last["nelbo"] - last["true_nll"]
    assert last["real_transition_kl"] < 0.05 < last["shuffled_transition_kl"]
    assert early["excess_nelbo"] == early["nelbo"] - last["true_nll"]
    assert math.isnan(early["transition_kl"])
    assert math.isnan(early["perfect_transition_kl"])


def test_the_script_ranks_the_measures_against_the_truth(sweep, workspace, monkeypatch, capsys):
    run_here(sweep(seeds=[1, 2, 3, 4]))
    monkeypatch.setattr("sys.argv", ["against_truth.py", str(workspace)])
    runpy.run_path(str(ROOT / "analysis" / "against_truth.py"))
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("euler"))
    last = analysis.load(workspace).evaluations.query("step == 12")
    measures = ["gen_ppl", "gen_ppl_byte", "entropy", "nelbo"]
    expected = [spearmanr(last[name], last["transition_kl"]).statistic for name in measures]
    assert list(map(float, row.split()[-4:])) == pytest.approx(expected, abs=1e-3)


def test_the_floor_has_as_many_rows_as_there_are_samples(sweep, workspace):
    run_here(sweep({"eval.samples": 4000, "eval.steps": ["100%"], "formulation.name": "autoregressive"}))
    (row,) = analysis.load(workspace).evaluations.to_dict("records")
    # χ² with six degrees of freedom is under 23 all but once in a thousand. The held-out rows alone would give 600.
    assert 2 * 4000 * 7 * row["real_transition_kl"] < 23
    assert 2 * 4000 * 7 * row["perfect_transition_kl"] < 23
    assert row["perfect_nelbo"] == pytest.approx(row["true_nll"], abs=1e-6)


def test_every_formulation_is_measured_and_known_families_have_a_perfect_row(sweep, workspace, tmp_path):
    (tmp_path / "bypass.py").write_text(BYPASS)
    examples = [str(ROOT / "sweeps" / "examples" / name) for name in ("formulation.py", "language_model.py")]
    names = ["plaid", "masked", "autoregressive", "linear", "bigram", "bypass"]
    variants = {name: {"from": "R1", "set": {"formulation.name": name}} for name in names}
    output, _ = run_here(sweep({"eval.steps": ["100%"]}, plugins=[*examples, "bypass.py"], variants=variants))
    rows = analysis.load(workspace).evaluations.set_index("variant")
    assert rows[["transition_kl", "excess_nelbo"]].notna().all(axis=None)
    assert set(rows.index[rows["perfect_transition_kl"].isna()]) == {"bigram", "bypass"}
    assert "(perfect denoiser, as linear)" in output
    assert "(perfect denoiser, as bigram)" not in output


def test_a_subclass_with_noise_of_its_own_is_not_measured_under_its_parents(sweep, workspace, tmp_path):
    (tmp_path / "noise.py").write_text(OTHER_NOISE)
    names = ["backwards", "replacing", "doubled", "hasty", "both"]
    variants = {name: {"from": "R1", "set": {"formulation.name": name}} for name in names}
    settings = {"eval.steps": ["100%"], "eval.probes": ["loss_by_noise"]}
    run_here(sweep(settings, plugins=["noise.py"], variants=variants))
    rows = analysis.load(workspace).evaluations
    assert rows["transition_kl"].notna().all()
    assert set(rows.dropna(subset="perfect_transition_kl")["variant"]) == {"R1", "doubled", "hasty", "both"}
    assert set(analysis.load_probes(workspace)["variant"]) == {"R1", "doubled", "hasty", "both"}


def test_listing_a_chains_metrics_changes_nothing(sweep, workspace):
    path = sweep({"eval.steps": ["100%"]})
    run_here(path)
    assert "Nothing to train" in run_here(path, "--set", "eval.metrics=[transition_kl,excess_nelbo]")[1]
    assert len(listed_studies()) == 1


@pytest.mark.parametrize("name", ["transition_kl", "true_nll", "perfect_entropy"])
def test_a_plugins_metric_may_not_take_a_chains_column(sweep, workspace, tmp_path, name):
    (tmp_path / "mine.py").write_text(f"from langdit import plugins\nplugins.metric('{name}', better='lower')(len)")
    errors = run_here(sweep({"eval.metrics": [name]}, plugins=["mine.py"]), expect=2)[1]
    assert f"a chain's results have a column such as '{name}' already" in " ".join(errors.split())


def test_more_samples_move_the_floor_and_the_perfect_row_as_in_a_new_study(sweep, workspace, tmp_path):
    path = sweep({"eval.steps": ["100%"], "eval.temperature": [1, 0.7]})
    run_here(path)
    for place in (workspace, tmp_path / "fresh"):
        run_here(path, "--set", "eval.samples=96", "--name", "more", "--workspace", place)
    grown, fresh = (analysis.load(place, "more").evaluations for place in (workspace, tmp_path / "fresh"))
    pd.testing.assert_frame_equal(*(each.filter(regex="transition_kl|perfect_") for each in (grown, fresh)))
    assert grown["perfect_transition_kl"].nunique() == 2


def test_contrasts_of_the_kl_have_a_sampling_error_and_stay_within_one_chain(sweep, workspace, tmp_path):
    pd.DataFrame(np.sqrt(T), STATES, STATES).to_csv(tmp_path / "other.csv")
    changes = {"masked": {"formulation.name": "masked"}, "other": {"data.transitions": "other.csv"}}
    path = sweep(variants={name: {"from": "R1", "set": each} for name, each in changes.items()})
    run_here(path)
    assert langdit_here("report", path, "--out", tmp_path / "report")[0] == 0
    contrasts = pd.read_csv(tmp_path / "report" / "contrasts.csv").set_index("metric")
    assert set(contrasts["variant"]) == {"masked"}
    errors = analysis.load(workspace).evaluations.groupby("variant")["transition_kl_se"].max()
    # The two formulations' samples share no noise, so their variances add.
    independent = math.hypot(errors["R1"], errors["masked"])
    assert contrasts.loc["transition_kl", "sampling_se"] == pytest.approx(independent, rel=0.3)


def test_a_study_and_its_models_need_the_table_no_more(sweep, workspace, tmp_path):
    run_here(sweep(), "--name", "weather")
    (tmp_path / "table.csv").unlink()
    output, _ = run_here("weather", "--set", "eval.samples=60")
    assert "60 samples" in output
    model = langdit.load(next((workspace / "trials").iterdir()))
    words = model.decode(model.sample(1, prompt="snow sun")[0]).split()
    assert words[:2] == ["snow", "sun"]
    assert set(words) <= set(STATES)


def test_an_edited_table_is_named_as_what_has_changed(sweep, workspace, tmp_path):
    path = sweep({"eval.steps": ["100%"]})
    run_here(path)
    pd.DataFrame(np.sqrt(T), STATES, STATES).to_csv(tmp_path / "table.csv")
    errors = " ".join(langdit_here("show", path)[2].split())
    assert ", the contents of data.transitions have changed. To read" in errors


def test_a_language_model_may_score_a_chain(sweep, workspace, scorer, monkeypatch):
    monkeypatch.setattr("langdit.evaluation.scorer_files.scorer_folder", lambda *_: scorer)
    run_here(sweep({"eval.steps": ["100%"], "eval.scorer": str(scorer)}))
    tables = analysis.load(workspace)
    rows = [ids.tolist() for ids in tables.samples["token_ids"]]
    assert tables.evaluations["transition_kl"].item() == pytest.approx(plain_kl(rows), rel=1e-5)


def test_other_corpora_have_none_of_these_columns(tmp_path, workspace, scorer):
    output, _ = run_here(write_sweep(tmp_path, scorer))
    assert analysis.load(workspace).evaluations.filter(regex="transition|excess|true_|perfect").columns.empty
    assert "KL" not in output


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "sweeps").glob("*.yaml")))
def test_every_shipped_sweep_runs_at_the_markov_scale(name, workspace, monkeypatch, tmp_path):
    monkeypatch.setattr(markov, "TOKENS", {"train": 2**14, "held_out": 2**12})
    few = ["train.steps=8", "train.batch=4", "eval.samples=16", "eval.nfe=3", "eval.nelbo_rows=16", "eval.probes=[]"]
    given = [name, "--scale", "markov", "--seeds", "3", *(word for each in few for word in ("--set", each))]
    output, _ = run_here(*given)
    assert "(perfect denoiser, as " in output
    assert analysis.load(workspace).evaluations["transition_kl"].notna().any()
