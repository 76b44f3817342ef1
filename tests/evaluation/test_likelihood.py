"""The likelihood's estimators, their standard errors, and the figure a byte."""

import math
from itertools import permutations

import numpy as np
import pytest
import tokenizers
import torch
from scipy import stats

import langdit
from langdit.data.tokenizer import TrainedTokenizer, fetch_tokenizer
from langdit.evaluation import model_evaluator
from langdit.evaluation.model_evaluator import stratified_error
from langdit.model.randomness import Draws
from tests.support import (
    AUTOREGRESSIVE,
    CPU,
    FLM,
    MASKED,
    PLAID,
    UNIFORM,
    busy_model,
    documents,
    run_here,
    write_corpus,
    write_sweep,
)


def test_langflows_levels_are_logistic_over_the_same_range():
    model = busy_model()
    t = torch.linspace(0, 1, 41, dtype=torch.float64)
    times, stretch = model.held_out_times(t)
    gamma, slope = model.noise_level(times)
    logistic = stats.logistic(model.schedule.mu.item(), model.schedule.beta.item())
    low, high = logistic.cdf(model.noise_level(t[[0, -1]])[0].numpy())
    assert gamma.numpy() == pytest.approx(logistic.ppf(low + (high - low) * t.numpy()), abs=1e-8)
    assert (slope * stretch).numpy() == pytest.approx((high - low) / logistic.pdf(gamma.numpy()), rel=1e-8)


def test_the_masked_estimator_is_the_mean_over_all_orders():
    """For four tokens, the bound is the mean of −ln p over the 24 orders in which they can be revealed."""
    model = busy_model(MASKED, {"data.length": 4}).eval().requires_grad_(False)
    row = torch.tensor([[3, 1, 4, 1]])
    total = 0.0
    for order in permutations(range(4)):
        state = torch.full_like(row, model.mask)
        for position in order:
            logits = model.network.head(model.hidden(state, model.vocabulary()))[0, position]
            total -= float(logits.log_softmax(-1)[row[0, position]]) / 24 / 4
            state[0, position] = row[0, position]
    count = 4000
    t = (torch.arange(count).double() + 0.5) / count
    draws = Draws(0, 0, range(count), CPU)
    (values,) = model.nelbo_terms(row.expand(count, 4), t, draws, model.vocabulary()).values()
    error = stratified_error(values.tolist())
    assert float(values.mean()) == pytest.approx(total, abs=4 * error)

    # It is far less noisy than masking each token independently with probability t, as training does.
    masked = torch.rand(count, 4, generator=torch.Generator().manual_seed(0)) < t[:, None]
    logits = model.network.head(model.hidden(torch.where(masked, model.mask, row), model.vocabulary()))
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), row.expand(count, 4), reduction="none")
    independent = (losses * masked).mean(1) / t
    assert error < stratified_error(independent.tolist()) / 3


def test_the_error_of_a_stratified_mean_is_its_spread_over_repeats():
    source = np.random.default_rng(0)
    count = 200
    t = (np.arange(count) + source.random((2000, count))) / count
    values = 10 * t + (1 + t) * source.standard_normal(t.shape)
    assert np.mean([stratified_error(row) for row in values]) == pytest.approx(values.mean(1).std(), rel=0.05)


@pytest.mark.parametrize(
    "change",
    [{}, PLAID, pytest.param(UNIFORM, marks=pytest.mark.slow), MASKED, AUTOREGRESSIVE],
    ids=["langflow", "plaid", "uniform", "masked", "ar"],
)
def test_the_stored_error_is_the_spread_over_evaluation_seeds(change, tmp_path, scorer, workspace):
    write_corpus(tmp_path / "corpus.txt", 2000)
    asked = {"eval.nelbo_rows": 128, "eval.samples": 2, "eval.nfe": 1}
    run_here(write_sweep(tmp_path, scorer, change | asked, grid={"eval.seed": list(range(24))}))
    rows = langdit.analysis.load(workspace).evaluations.drop_duplicates("eval_seed")
    assert len(rows) == 24
    for name in ("nelbo", "nelbo_byte"):
        assert 0.65 < rows[name].std() / math.sqrt((rows[f"{name}_se"] ** 2).mean()) < 1.35


def test_without_noise_the_error_is_too_large_by_the_root_of_seven():
    """Neighbours differ by a whole stratum, which has the variance 1/12: (1 + 2/12)/2 = 7/12."""
    t = (np.arange(200) + np.random.default_rng(0).random((2000, 200))) / 200
    assert np.mean([stratified_error(row) for row in t]) == pytest.approx(7**0.5 * t.mean(1).std(), rel=0.05)


@pytest.mark.slow
def test_flms_stored_error_is_its_spread_but_for_the_trend_between_strata(tmp_path, scorer, workspace, monkeypatch):
    """Barely trained, its loss follows the level and little else. That trend counts as noise, which errs safely."""
    seen = []
    monkeypatch.setattr(model_evaluator, "stratified_error", lambda row: seen.append(row) or stratified_error(row))
    write_corpus(tmp_path / "corpus.txt", 2000)
    asked = {"eval.nelbo_rows": 128, "eval.samples": 2, "eval.nfe": 1, "eval.probes": []}
    run_here(write_sweep(tmp_path, scorer, FLM | asked, grid={"eval.seed": list(range(24))}))
    rows = langdit.analysis.load(workspace).evaluations.drop_duplicates("eval_seed")
    losses = np.array([row for row in seen if np.isclose(np.mean(row), rows["nelbo"]).any()])
    assert losses.shape == (24, 128)
    of_trend = stratified_error(losses.mean(0)) ** 2
    stored = (rows["nelbo_se"] ** 2).mean()
    assert 0.65 < rows["nelbo"].std() / math.sqrt(stored - of_trend) < 1.35


@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_nats_a_byte_are_the_same_nats_over_the_held_out_text(own_tokenizer, tmp_path, scorer, workspace):
    tokenizer = {"data.tokenizer": str(scorer)} if own_tokenizer else {}
    asked = {
        "eval.nelbo_rows": 10_000,
        "data.framing": True,
        "data.held_out_last": 100,
        "eval.ode_rows": 4,
        "eval.ode_steps": 2,
    }
    run_here(write_sweep(tmp_path, scorer, asked | tokenizer))
    (row,) = langdit.analysis.load(workspace).evaluations.itertuples()
    size = sum(len(text.encode()) for text in documents()[-100:])  # Less a few, past the last whole row.
    assert row.nelbo_byte == pytest.approx(row.nelbo * 8 * row.held_out_rows / size, rel=3e-3)
    assert 0 < row.ode_bound_se < math.inf


def test_the_bytes_of_rows_add_up_to_their_text(scorer):
    text = "the 和平 café is strong and naïve"
    words = tokenizers.SentencePieceBPETokenizer()
    words.train_from_iterator(documents(), vocab_size=60, special_tokens=["<unk>", "</s>"], show_progress=False)
    spaced = TrainedTokenizer(words.to_str().encode(), 1, 1, None)
    for tokenizer, added_space in ((fetch_tokenizer("bytes"), 0), (fetch_tokenizer(str(scorer)), 0), (spaced, 1)):
        ids = [*tokenizer.encode([text])[0].tolist(), tokenizer.eos]
        sizes = [tokenizer.text_bytes(ids[start : start + 2]) for start in range(0, len(ids), 2)]
        assert sum(sizes) == len(text.encode()) + added_space
