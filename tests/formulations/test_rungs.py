"""Each rung's change, against its definition."""

import math
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from langdit.formulations.building import build
from langdit.formulations.gaussian.noise import add_noise
from langdit.formulations.language_model import Batch, Sampling
from langdit.model.gates import confidence_of
from langdit.model.head.vocabulary import Features
from langdit.model.layers import rotary_tables
from langdit.model.randomness import Draws
from tests.support import CPU, RUNGS, batch_for, busy_model, tiny_spec


def loss_of(model, **options):
    return model.loss(batch_for(model), model.vocabulary(**options))


def test_r2_makes_every_norm_rms():
    h = torch.randn(3, 16, dtype=torch.float64) + 2
    for rung, centre, epsilon in (("R1", h.mean(-1, keepdim=True), 1e-5), ("R2", 0, 1e-6)):
        network = busy_model(RUNGS[rung]).network
        for norm in (network.blocks[0].attention_norm, network.blocks[0].ff_norm, network.head_norm):
            expected = (h - centre) / ((h - centre).square().mean(-1, keepdim=True) + epsilon).sqrt() * norm.weight
            assert_close(norm(h), expected, rtol=1e-12, atol=1e-12)


def test_r3_normalises_each_head_before_the_rotary_embedding():
    attention = busy_model(RUNGS["R3"]).network.blocks[0].attention
    h = torch.randn(1, 5, 16, dtype=torch.float64)
    query, key, value = (h[0] @ attention.qkv.weight.T).view(5, 3, 2, 8).unbind(1)
    turn = torch.exp(1j * torch.arange(5.0).double()[:, None, None] * 10000 ** (-torch.arange(4).double() / 4))

    def prepared(x, gain):
        x = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * gain
        return torch.complex(x[..., :4], x[..., 4:]) * turn

    scores = torch.einsum(
        "ihc,jhc->hij", prepared(query, attention.query_norm.weight), prepared(key, attention.key_norm.weight).conj()
    )
    expected = (
        torch.einsum("hij,jhc->ihc", (scores.real / math.sqrt(8)).softmax(-1), value).flatten(1)
        @ attention.out.weight.T
    )
    assert attention.query_norm.weight.shape == (8,)
    assert attention.key_norm.weight.shape == (8,)
    assert_close(attention(h, *rotary_tables(5, 8, CPU, torch.float64))[0], expected)


def test_r4_doubles_the_conditioning():
    widths = [
        busy_model(RUNGS[rung]).network.noise_embedding(torch.zeros(1).double()).shape[1] for rung in ("R3", "R4")
    ]
    assert widths == [8, 16]


@pytest.mark.parametrize("plain", [True, False])
def test_r5_drops_just_the_direct_term_of_the_codebook_gradient(plain):
    alone = {"self_cond.fraction": 0}
    r4, r5 = busy_model(RUNGS["R4"], alone), busy_model(RUNGS["R5"], alone)
    losses = [loss_of(model, plain=plain).value for model in (r4, r5)]
    assert losses[0] == losses[1]
    for loss in losses:
        loss.backward()

    batch = batch_for(r4)
    vocabulary = r4.vocabulary(plain=True)
    gamma = r4.training_levels(batch)
    z = add_noise(vocabulary.rows(batch.tokens), gamma, batch.draws.normal("noise", 8, 16))
    fixed = Features(*(part.detach() for part in r4.features(z, gamma, None, vocabulary)[0]))
    direct_loss = torch.nn.functional.cross_entropy(vocabulary.logits(fixed).flatten(0, 1), batch.tokens.flatten())
    (direct,) = torch.autograd.grad(direct_loss, r4.embedding)
    assert float(direct.norm()) > 1e-3
    assert float(r5.embedding.grad.norm()) > 1e-3
    assert_close(r4.embedding.grad - r5.embedding.grad, direct)
    assert_close(r4.network.head.weight.grad, r5.network.head.weight.grad)


def test_r6_equals_r5_at_the_start_and_can_learn():
    r5, r6 = (build(tiny_spec(RUNGS[rung]), 0) for rung in ("R5", "R6"))
    loss = loss_of(r6).value
    assert loss == loss_of(r5).value
    loss.backward()
    assert r6.network.calibration.out.weight.grad.abs().max() > 0


@pytest.mark.parametrize(("push", "expected"), [(50, 2.0), (-50, 0.5), (0.3, math.exp(0.3))])
def test_r6_scales_the_shortcut_within_its_bounds(push, expected):
    model = build(tiny_spec(RUNGS["R6"]), 0)
    z = torch.randn(3, 8, 16)
    gamma = torch.tensor([-3.0, 0, 4])
    vocabulary = model.vocabulary()
    before = vocabulary.logits(model.features(z, gamma, None, vocabulary)[0])  # The head is still zero.
    model.network.calibration.out.bias.data.fill_(push)
    assert_close(vocabulary.logits(model.features(z, gamma, None, vocabulary)[0]), expected * before)


def test_r7_weight_is_zero_for_uniform_and_one_for_one_hot():
    model = build(tiny_spec(RUNGS["R7"]), 0)
    vocabulary = model.vocabulary()
    draws = Draws(0, 0, range(1), CPU)
    query = torch.stack([torch.zeros(16), 1e5 * vocabulary.codebook[3].detach()])[None]
    _, entropy = vocabulary.posterior(Features(torch.zeros(1, 2, 16), query))
    assert_close(model.gate_weights(entropy, draws), torch.tensor([[0.0, 1.0]]), atol=1e-6, rtol=0)


def fed_back(model):
    """The x_sc of the training pass, with the first pass's x̂ and confidence on the self-conditioned rows."""
    with patch.object(model, "embed", wraps=model.embed) as embed:
        loss_of(model).value.backward()
    first_pass, second_pass = embed.call_args_list
    z, gamma, _ = first_pass.args
    _, _, self_cond = second_pass.args
    vocabulary = model.vocabulary(plain=True)
    rows = model.self_conditioned_rows(batch_for(model))
    p = vocabulary.logits(model.features(z, gamma, None, vocabulary)[0]).softmax(-1).detach()
    assert rows.sum() == 2
    assert not self_cond[~rows].any()
    weights = (self_cond[rows] / (p @ vocabulary.codebook))[..., 0]
    return weights.detach(), confidence_of(-(p * p.log()).sum(-1), 23)


def test_r7_weights_the_feedback_in_training_only():
    r6, r7 = busy_model(RUNGS["R6"]), busy_model(RUNGS["R7"])
    draws = Draws(0, 0, range(16), CPU)
    for model in (r6, r7):
        model.input.weight.data *= 30  # So that the feedback decides tokens.
    plain = r6.draw_samples(draws, r6.vocabulary(), Sampling(8))
    assert torch.equal(r7.draw_samples(draws, r7.vocabulary(), Sampling(8)), plain)
    assert not torch.equal(r7.draw_samples(draws, r7.vocabulary(), Sampling(8, weighted=True)), plain)
    assert_close(*fed_back(r7))
    assert_close(fed_back(r6)[0], torch.ones(2, 8).double())


def test_shuffled_gate_permutes_within_each_row():
    weights, confidence = fed_back(busy_model({"self_cond.gate": "shuffled"}))
    assert_close(weights.sort().values, confidence.sort().values)
    assert not torch.allclose(weights, confidence)


def test_constant_gates():
    assert_close(
        fed_back(busy_model({"self_cond.gate": "fixed", "self_cond.value": 0.25}))[0], torch.full((2, 8), 0.25).double()
    )
    learned = busy_model({"self_cond.gate": "learned", "shortcut.calibration": "learned"})
    learned.network.gate.logit.data.zero_()
    assert_close(fed_back(learned)[0], torch.full((2, 8), 0.5).double())
    assert learned.network.gate.logit.grad != 0
    assert learned.network.calibration.log_gain.grad != 0
    fixed = busy_model({"shortcut.calibration": "fixed", "shortcut.value": 2})
    assert loss_of(fixed).metrics["gate/shortcut"] == 2


def test_rungs_share_their_starting_values_and_noise():
    models = {rung: build(tiny_spec(change), 7) for rung, change in RUNGS.items()}
    weights = [dict(model.named_parameters()) for model in models.values()]
    for lower, upper in pairwise(weights):
        for name, value in lower.items():
            # A bias that keeps its shape while its layer widens is zero on both sides.
            assert value.shape != upper[name].shape or torch.equal(value, upper[name]), name
    other_seed = build(tiny_spec(), 8)
    assert not torch.equal(other_seed.embedding, models["R1"].embedding)
    assert not torch.equal(other_seed.network.blocks[0].ff.up.weight, models["R1"].network.blocks[0].ff.up.weight)

    states = []
    for model in models.values():
        with patch.object(model, "embed", wraps=model.embed) as embed:
            loss_of(model)
        states.append([call.args[0] for call in embed.call_args_list])
    assert len(states[0]) == 2
    for of_both_passes in states[1:]:
        assert_close(of_both_passes, states[0], rtol=0, atol=0)


def test_levels_are_stratified_and_independent_of_self_conditioning():
    model = build(tiny_spec(), 0)
    quantiles = []
    for step in range(1500):
        batch = Batch(None, Draws(0, step, range(8), CPU), 8)
        u = model.schedule.expected_loss(model.training_levels(batch)).detach() / model.schedule.entropy.item()
        assert sorted((u * 8).floor().tolist()) == list(range(8))
        quantiles += u[model.self_conditioned_rows(batch)].tolist()
    assert len(quantiles) == 3000
    assert np.abs(np.histogram(quantiles, 8, (0, 1))[0] / 3000 - 1 / 8).max() < 0.025


def test_langflow_loss_is_cross_entropy_plus_the_schedule_fit():
    model = busy_model({"self_cond.fraction": 0})
    batch = batch_for(model)
    vocabulary = model.vocabulary(plain=True)
    schedule = model.schedule
    gamma = model.training_levels(batch)
    z = add_noise(vocabulary.rows(batch.tokens), gamma, batch.draws.normal("noise", 8, 16))
    log_p = vocabulary.logits(model.features(z, gamma, None, vocabulary)[0]).log_softmax(-1)
    rows = -log_p.gather(-1, batch.tokens[..., None]).mean((1, 2))
    fit = (
        (schedule.entropy * torch.exp(-torch.exp(-(gamma - schedule.mu) / schedule.beta)) - rows.detach())
        .square()
        .mean()
    )
    actual = loss_of(model).value
    parameters = list(model.parameters())
    assert_close(actual, rows.mean() + fit)
    assert_close(torch.autograd.grad(actual, parameters), torch.autograd.grad(rows.mean() + fit, parameters))
