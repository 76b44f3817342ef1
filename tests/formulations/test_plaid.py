"""The Plaid-style formulation, against its formulas."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import softplus
from torch.testing import assert_close

from langdit.formulations.language_model import Sampling
from langdit.model.randomness import Draws
from tests.support import CPU, PLAID, batch_for, busy_model

GATED = {"self_cond.gate": "confidence", "model.norm": "rms"}


def reference_gradients(model, batch, n):
    """The method's formulas, one row at a time, in float64. Only the Transformer's blocks are shared with the model."""
    size = batch.size
    shape = model.shape
    noise = batch.draws.normal("noise", 8, 16).double()
    offset = batch.draws.shared("levels").random()
    conditioned = model.self_conditioned_rows(batch)

    def g(t):
        return 0.01 * softplus(shape.w2) @ torch.tanh(softplus(shape.w1) * (t - 0.5) + shape.b1)

    def logits(z, gamma, self_cond, codebook):
        alpha2, sigma2 = torch.sigmoid(-gamma), torch.sigmoid(gamma)
        angles = gamma * torch.linspace(-5, 5, 32, dtype=torch.float64).exp()
        h = (
            z / (alpha2 / 16 + sigma2).sqrt() @ model.state_input.weight.T
            + 4 * self_cond @ model.self_cond_input.weight.T
        )
        h = h + model.noise_input.weight @ torch.cat([angles.sin(), angles.cos()])
        return model.network.head(model.network(h[None], gamma[None])[0][0]) + alpha2.sqrt() / sigma2 * z @ codebook.T

    nelbo = second_moment = 0
    for row in range(size):
        t = torch.tensor(0 if row < n else (row - n + offset) / (size - n), dtype=torch.float64, requires_grad=True)
        gamma = model.gamma_0 + (model.gamma_1 - model.gamma_0) * (g(t) - g(0.0)) / (g(1.0) - g(0.0))
        (slope,) = torch.autograd.grad(gamma, t, create_graph=True)
        top = model.gamma_1
        codebook = model.embedding / model.embedding.norm(dim=1, keepdim=True)
        if conditioned[row]:
            gamma, slope, top, codebook = gamma.detach(), slope.detach(), top.detach(), codebook.detach()
        x = codebook[batch.tokens[row]]
        z = torch.sigmoid(-gamma).sqrt() * x + torch.sigmoid(gamma).sqrt() * noise[row]
        self_cond = torch.zeros_like(z)
        if conditioned[row]:
            p = logits(z, gamma, self_cond, codebook).softmax(-1).detach()
            self_cond = (1 + (p * p.log()).sum(-1, keepdim=True) / math.log(23)) * (p @ codebook)
        final = logits(z, gamma, self_cond, codebook)
        if row < n:
            nelbo = nelbo + torch.nn.functional.cross_entropy(final, batch.tokens[row]) / n
        else:
            loss = 0.5 * torch.exp(-gamma) * slope * (final.softmax(-1) @ codebook - x).square().sum(-1).mean()
            nelbo = nelbo + loss / (size - n)
            second_moment = second_moment + loss**2 / (size - n)
        spread = torch.sigmoid(top)
        nelbo = nelbo + 0.5 * ((1 - spread) * x.square().sum(-1).mean() + 16 * (spread - 1 - spread.log())) / size
    gradients = {}
    for name, parameter in model.named_parameters():
        objective = second_moment if name.startswith("shape.") else nelbo
        (gradients[name],) = torch.autograd.grad(objective, parameter, retain_graph=True)
    return nelbo, gradients


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize("step", [1, 2, 3])
def test_gradients_follow_the_formulas(plain, step):
    model = busy_model(PLAID, GATED)
    model.moments.copy_(torch.tensor([1.0, 2.0, 1 + 3**2, 4 + 5**2, 1.0]))  # Deviations of 3 and 5, so n = 3 of 8.
    batch = batch_for(model, step)
    value, expected = reference_gradients(model, batch, n=3)
    loss = model.loss(batch, model.vocabulary(plain=plain))
    loss.value.backward()
    assert_close(loss.value, value)
    for name, parameter in model.named_parameters():
        assert float(expected[name].abs().max()) > 0, name
        assert_close(parameter.grad, expected[name], rtol=1e-7, atol=1e-10, msg=name)


def test_batch_split_follows_the_running_deviations():
    model = busy_model(PLAID)
    assert model.reconstruction_rows(64) == 1
    history = np.array([[1.0, 2.0, 1.5, 9.0], [1.2, 2.5, 2.5, 8.0], [0.9, 1.5, 1.0, 4.0]])
    names = ["train/reconstruction", "train/diffusion", "train/reconstruction_squared", "train/diffusion_squared"]
    for row in history:
        model.finish_step(dict(zip(names, torch.tensor(row), strict=True)))
    means = np.average(history, axis=0, weights=[0.997**2, 0.997, 1])
    deviations = np.sqrt(means[2:] - means[:2] ** 2)
    assert model.reconstruction_rows(64) == round(64 * deviations[0] / deviations.sum())
    model.moments.copy_(torch.tensor([0, 1, 9, 1, 1]))
    assert model.reconstruction_rows(64) == 63


def test_schedule_is_monotone_between_its_end_points():
    model = busy_model(PLAID)
    t = torch.linspace(0, 1, 2001, dtype=torch.float64)
    gamma, slope = model.noise_level(t)
    assert_close(gamma[[0, -1]], torch.stack([model.gamma_0, model.gamma_1]))
    assert (gamma.diff() > 0).all()
    assert_close(gamma.diff() / t.diff(), (slope[1:] + slope[:-1]) / 2, rtol=1e-5, atol=0)


def test_sampler_makes_one_more_call_than_it_has_steps():
    model = busy_model(PLAID)
    calls = []
    model.network.register_forward_hook(lambda *_: calls.append(1))
    model.draw_samples(Draws(0, 0, range(1), CPU), model.vocabulary(), Sampling(128))
    assert len(calls) == 129
    assert model.denoiser_calls(128) == 129
