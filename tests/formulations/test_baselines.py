"""The autoregressive and masked models, against plain versions of their definitions."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional
from torch.testing import assert_close

from langdit.formulations.autoregressive import Autoregressive
from langdit.formulations.language_model import Sampling
from langdit.model.head.vocabulary import Features
from langdit.model.randomness import Draws
from langdit.sweep.planner import Overrides, plan_sweeps
from langdit.values import SettingError
from tests.support import (
    AUTOREGRESSIVE,
    CPU,
    MASKED,
    RUNGS,
    batch_for,
    busy_model,
    logged,
    run_folder,
    run_here,
    tiny_spec,
    write_sweep,
)

BOTH = pytest.mark.parametrize("change", [MASKED, AUTOREGRESSIVE], ids=["masked", "autoregressive"])
SMALL = {"model.vocab_rows": 3, "data.length": 4}
EVERY_ROW = torch.tensor(list(itertools.product(range(3), repeat=4)))


def draws(count):
    return Draws(0, 0, range(count), CPU)


def log_p(model, ids):
    return model.network.head(model.network(model.embedding[ids])[0]).log_softmax(-1)


def sharp_model(*changes):
    """One whose predictions depend strongly on the other tokens."""
    model = busy_model(*changes).eval().requires_grad_(False)
    model.network.head.weight *= 5
    return model


def assert_drawn_from(samples, probabilities):
    counts = (samples * 3 ** torch.arange(3, -1, -1)).sum(-1).bincount(minlength=81)
    common = probabilities * len(samples) > 5
    observed, expected = ([*each[common], each[~common].sum()] for each in (counts, probabilities * len(samples)))
    assert stats.chisquare(observed, expected).pvalue > 1e-3


def test_the_autoregressive_loss_is_next_token_cross_entropy_after_eos():
    model = busy_model(AUTOREGRESSIVE, RUNGS["R3"])
    model.end_of_text = 5
    batch = batch_for(model)
    fed = torch.cat([torch.full((8, 1), 5), batch.tokens], dim=1)
    # Each prefix alone, so that this holds no mask of its own.
    expected = [functional.nll_loss(log_p(model, fed[:, : at + 1])[:, -1], fed[:, at + 1]) for at in range(8)]
    assert_close(model.loss(batch, model.vocabulary()).value, torch.stack(expected).mean())


def test_the_autoregressive_likelihood_sums_to_one_and_is_what_is_sampled():
    model = sharp_model(AUTOREGRESSIVE, SMALL)
    probabilities = (-4 * model.nelbo_terms(EVERY_ROW, None, draws(81), model.vocabulary())["exact"]).exp()
    assert float(probabilities.sum()) == pytest.approx(1)
    assert_drawn_from(model.draw_samples(draws(5000), model.vocabulary(), Sampling(1)), probabilities)


@pytest.mark.parametrize("rung", ["R1", "R3"])
def test_the_cache_gives_the_samples_of_whole_rows(rung):
    samples = []
    lengths = []
    for cache in (True, False):
        model = sharp_model(AUTOREGRESSIVE, RUNGS[rung], {"model.depth": 2})
        model.uses_cache = cache
        model.network.register_forward_hook(lambda _, given, __: lengths.append(given[0].shape[1]))
        samples.append(model.draw_samples(draws(50), model.vocabulary(), Sampling(1, 0.8)))
    assert lengths == [1] * 8 + [8] * 8
    assert torch.equal(*samples)


def test_the_masked_loss_is_cross_entropy_over_t_at_the_masks():
    model = busy_model(MASKED)
    batch = batch_for(model)
    u = torch.from_numpy(batch.draws.stratified("levels", 8))
    t = (0.001 + 0.999 * u)[:, None]
    hidden = torch.from_numpy(batch.draws.precise_uniform("mask", 8)) < 0.999 * t
    losses = -log_p(model, batch.tokens.masked_fill(hidden, 23)).gather(-1, batch.tokens[..., None])[..., 0]
    assert sorted((8 * u).long().tolist()) == list(range(8))
    assert_close(model.loss(batch, model.vocabulary()).value, (hidden * losses / t).mean())


@pytest.mark.parametrize("plain", [True, False])
def test_rows_without_a_mask_add_nothing(plain, monkeypatch):
    model = busy_model(MASKED)
    monkeypatch.setattr(Draws, "stratified", lambda self, *_: torch.zeros(len(self.rows)).double().numpy())
    loss = model.loss(batch_for(model), model.vocabulary(plain=plain)).value
    loss.backward()
    assert loss == 0
    assert not model.embedding.grad.any()


def test_the_masked_sampler_follows_its_chain():
    """Two steps, from t = 1 to ½ to 0: the sum over every set of tokens that the first may reveal."""
    model = sharp_model(MASKED, SMALL)
    probabilities = 0
    first = log_p(model, torch.full_like(EVERY_ROW, 3))
    for early in torch.tensor(list(itertools.product([False, True], repeat=4))):
        chain = torch.where(early[:, None], first, log_p(model, EVERY_ROW.masked_fill(~early, 3)))
        probabilities += chain.gather(-1, EVERY_ROW[..., None]).sum((1, 2)).exp() / 16
    calls = []
    model.network.register_forward_hook(lambda *_: calls.append(1))
    assert_drawn_from(model.draw_samples(draws(5000), model.vocabulary(), Sampling(2)), probabilities)
    assert len(calls) == 3
    assert model.denoiser_calls(2) == 3


def test_the_last_call_fills_what_is_left_by_argmax(monkeypatch):
    # A uniform of zero is below every time of the chain, so no step reveals a token.
    monkeypatch.setattr(Draws, "precise_uniform", lambda self, purpose, length: np.zeros((len(self.rows), length)))
    model = sharp_model(MASKED)
    samples = model.draw_samples(draws(2), model.vocabulary(), Sampling(3))
    assert torch.equal(samples, log_p(model, torch.full((2, 8), 23)).argmax(-1))


@pytest.mark.parametrize("plain", [True, False])
def test_a_category_that_float32_cannot_add_up_is_still_drawn(plain):
    model = busy_model(MASKED, dtype=torch.float32).requires_grad_(False)
    model.network.head.bias.zero_()[-1] = -21  # About 3e-11, which float32 cannot add to the rest.
    uniform = torch.tensor([[0.0, 3.5 / 22, 17.5 / 22, 1 - 1e-9, 1 - 1e-12]], dtype=torch.float64)
    tokens = model.vocabulary(plain=plain).draw(Features.of(torch.zeros(1, 5, 16)), uniform)
    assert tokens.tolist() == [[0, 3, 17, 21, 22]]


def test_a_draw_whose_sum_has_several_pieces_is_the_plain_one():
    """Half a million logits are summed at once, and a block here has three million."""
    model = busy_model(MASKED, {"model.vocab_rows": 3000}).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    features = Features.of(torch.randn(1, 1024, 16, dtype=torch.float64, generator=generator))
    uniform = torch.rand(1, 1024, dtype=torch.float64, generator=generator)
    assert torch.equal(model.vocabulary().draw(features, uniform), model.vocabulary(plain=True).draw(features, uniform))


@BOTH
def test_a_sample_depends_on_its_id_alone(change):
    model = sharp_model(change)
    sampling = Sampling(4)
    some = model.draw_samples(replace(draws(1), rows=[5, 2]), model.vocabulary(plain=True), sampling)
    assert torch.equal(some, model.draw_samples(draws(6), model.vocabulary(), sampling)[[5, 2]])


@BOTH
def test_the_blocks_start_as_the_ladders_do(change):
    ours, ladders = (busy_model(each).network.blocks[0].state_dict() for each in (change, {}))
    assert_close(ours, {name: value for name, value in ladders.items() if "modulation" not in name})


@BOTH
@pytest.mark.parametrize("rung", ["R4", "R5", "R6", "R7"])
def test_the_later_rungs_are_refused(change, rung):
    key, value = list(RUNGS[rung].items())[-1]
    with pytest.raises(SettingError, match=f"{key} does not apply to {change['formulation.name']}"):
        tiny_spec(change, {key: value}).check_formulation()


def test_the_shipped_sweep_shares_runs_and_ignores_what_does_not_apply():
    def variants(*sweeps, assignments=()):
        plans = plan_sweeps(sweeps, Overrides(assignments=assignments))
        return {name: run for plan in plans for name, run in plan.variants.items()}

    ours = variants("baselines")
    others = variants("ladder", "plaid")
    assert {name for name in ours if name in others and ours[name].variant_key == others[name].variant_key} == {
        "R1",
        "R7",
        "P7",
    }
    changed = variants("baselines", assignments=["shortcut.warmup=7", "model.cond_width=16", "eval.nfe=5"])
    kept = {name for name in ours if changed[name].variant_key == ours[name].variant_key}
    assert kept == {"autoregressive", "masked", "autoregressive-R3", "masked-R3"}
    assert changed["autoregressive"].evaluations == ours["autoregressive"].evaluations
    assert changed["masked"].evaluations != ours["masked"].evaluations


def test_cached_attention_has_one_shape(monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention
    shapes = []

    def noted(query, key, value, **options):
        shapes.append((query.shape, key.shape))
        return attend(query, key, value, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noted)
    model = sharp_model(AUTOREGRESSIVE, {"model.depth": 1})
    model.draw_samples(draws(2), model.vocabulary(), Sampling(1))
    assert len(shapes) == 8
    assert len(set(shapes)) == 1


def test_an_evaluation_samples_many_cached_rows_at_once_and_gets_the_same(tmp_path, scorer, monkeypatch):
    sweep = write_sweep(tmp_path, scorer, AUTOREGRESSIVE | {"eval.samples": 30, "resources.micro_batch": 2})
    first_tokens, rows = Autoregressive._first_tokens, []

    def counted(model, count, draws, *rest):
        rows.append(len(draws.rows))
        return first_tokens(model, count, draws, *rest)

    monkeypatch.setattr(Autoregressive, "_first_tokens", counted)
    run_here(sweep, "--workspace", tmp_path / "many")
    monkeypatch.setattr(Autoregressive, "samples_token_by_token", False)
    run_here(sweep, "--workspace", tmp_path / "few")
    assert rows == [24, 6, 16, 14]
    assert logged(run_folder(tmp_path / "many", "R1")) == logged(run_folder(tmp_path / "few", "R1"))
