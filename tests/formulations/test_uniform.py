"""Uniform-state diffusion, against its formulas as they are published, and against enumeration."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch
from scipy import integrate

from langdit.formulations.discrete import uniform as module
from langdit.formulations.language_model import Given, Sampling
from langdit.model.head.vocabulary import Features
from langdit.model.randomness import Draws
from tests.formulations.test_exact_denoiser import P, exact, tokens
from tests.support import CPU, UNIFORM, batch_for, busy_model


def plain_term(p, y, k, a):
    """|a′|/(Va)·Σ_j (s_j − r_j + r_j·ln(r_j/s_j)), for p [..., V], and y, k and a of its other dimensions."""
    rows = p.shape[-1]
    a = a[..., None]
    u = rows * a * torch.eye(rows, dtype=p.dtype)[y] + 1 - a
    w = rows * a * p + 1 - a
    r = u / u.gather(-1, k[..., None])
    s = w / w.gather(-1, k[..., None])
    return (0.999 / (rows * a) * (s - r + r * (r / s).log())).sum(-1)


def predicted(model, state, a, temperature=1):
    """p, from the network at the level −ln a [B]."""
    return (model.network.head(model.network(model.embedding[state], -a.log())[0]) / temperature).softmax(-1)


def nelbo(model, data):
    t = (torch.arange(len(data), dtype=torch.float64) + 0.5) / len(data)
    return model.nelbo_terms(data, t, Draws(0, 0, range(len(data)), CPU), model.vocabulary())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_the_loss_and_its_gradients_are_the_formulas(dtype, tolerance):
    model, reference = (busy_model(UNIFORM, {"train.batch": 64}, dtype=each) for each in (dtype, torch.float64))
    batch = batch_for(model)
    a = 1 - 0.999 * (0.001 + 0.999 * torch.from_numpy(batch.draws.stratified("levels", batch.size)))
    state = model.noisy_state(batch.tokens, ((1 - a) / a).log(), batch.draws, None)
    expected = plain_term(predicted(reference, state, a), batch.tokens, state, a[:, None].expand_as(state)).mean()
    loss = model.loss(batch, model.vocabulary()).value
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    (loss + expected).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < tolerance * theirs.grad.norm()


def test_a_token_is_kept_or_drawn_from_all():
    clean = torch.full((4000, 16), 3)
    gamma = torch.full((4000,), np.log(0.4 / 0.6), dtype=torch.float64)
    state = exact(UNIFORM).noisy_state(clean, gamma, Draws(0, 0, range(4000), CPU), None)
    np.testing.assert_allclose(state.flatten().bincount() / state.numel(), 0.05 + 0.6 * np.eye(8)[3], atol=0.005)


def test_the_ordinary_posterior_is_a_poor_denoiser():
    model = exact(UNIFORM)

    def posterior(state, gamma, vocabulary):
        a = torch.sigmoid(-gamma).float()[:, None, None]
        return Features.of(torch.nn.functional.pad((a * torch.eye(8)[state] + (1 - a) / 8).log(), (0, 24)))

    model.noisy_features = posterior
    model.network.head.weight.copy_(torch.eye(8, 32))  # The bias is ln P.
    assert float(nelbo(model, tokens(10_000))["diffusion"].mean()) == pytest.approx(2.75, abs=0.05)


@pytest.mark.slow
def test_the_nelbo_is_that_of_enumeration_and_a_bound():
    """The network sees its context here, which the estimator's forced positions must not bias."""
    model = busy_model(UNIFORM, {"model.vocab_rows": 3, "data.length": 4}).eval().requires_grad_(False)
    model.network.head.weight *= 8
    states = torch.tensor(list(product(range(3), repeat=4)))
    clean = torch.tensor([0, 2, 2, 1]).expand_as(states)

    def expectation(term, t):
        a = torch.full(states.shape, 1 - 0.999 * t, dtype=torch.float64)
        chances = (a * (states == clean) + (1 - a) / 3).prod(-1)
        return float(chances @ term(predicted(model, states, a[:, 0]), clean, states, a).mean(-1))

    def reconstruction(p, y, k, a):
        weights = p * (a[..., None] * torch.eye(3)[k] + (1 - a[..., None]) / 3)
        return -(weights.gather(-1, y[..., None])[..., 0] / weights.sum(-1)).log()

    at_end = torch.tensor([0.001, 0, 0], dtype=torch.float64) + 0.999 / 3
    expected = {
        "diffusion": integrate.quad(lambda t: expectation(plain_term, t), 0.001, 1, epsabs=1e-4)[0],
        "reconstruction": expectation(reconstruction, 0.001),
        "prior": float(at_end @ (3 * at_end).log()),
    }
    terms = nelbo(model, clean[:1].expand(30_000, -1))
    for name, values in terms.items():
        error = float(values.std()) / len(values) ** 0.5
        assert error < 0.015 * expected[name]
        assert float(values.mean()) == pytest.approx(expected[name], abs=3 * error + 1e-9)
    assert sum(expected.values()) >= -np.log(sampled_distribution(model, 200)[25]) / 4


def sampled_distribution(model, nfe, temperature=1):
    """The chance of each row of four tokens, from the sampler's whole matrices of transitions."""
    states = torch.tensor(list(product(range(3), repeat=4)))
    chances = torch.full((81,), 1 / 81, dtype=torch.float64)
    for a, b in pairwise([*(1 - 0.999 * np.linspace(1, 1e-5, nfe + 1)), 1]):
        p = predicted(model, states, torch.full((81,), a, dtype=torch.float64), temperature)
        weights = (a / b * torch.eye(3, dtype=p.dtype)[states] + (1 - a / b) / 3) * (b * p + (1 - b) / 3)
        by_position = weights / weights.sum(-1, keepdim=True)
        chances = chances @ by_position[:, range(4), states].prod(-1)
    return chances.numpy()


@pytest.mark.parametrize(("nfe", "temperature"), [(1, 1), (4, 1), (4, 0.5)])
def test_the_sampler_has_the_published_transitions(nfe, temperature):
    model = busy_model(UNIFORM, {"model.vocab_rows": 3, "data.length": 4}).eval().requires_grad_(False)
    model.network.head.weight *= 3
    count = 10_000
    samples = model.draw_samples(Draws(0, 0, range(count), CPU), model.vocabulary(), Sampling(nfe, temperature))
    counts = np.bincount(samples @ torch.tensor([27, 9, 3, 1]), minlength=81)
    expected = count * sampled_distribution(model, nfe, temperature)
    assert (np.square(counts - expected) / (expected + 1)).sum() < 125  # χ² with 80 degrees of freedom, at 0.1%.


def test_the_network_sees_given_tokens_at_every_call():
    model = exact(UNIFORM)
    seen = []
    features = model.noisy_features
    model.noisy_features = lambda state, *rest: seen.append(state) or features(state, *rest)
    given = Given(torch.full((8, 16), int(P.argmin())), torch.arange(16) % 15 == 0)
    model.draw_samples(Draws(0, 0, range(8), CPU), model.vocabulary(), Sampling(5, given=given))
    assert len(seen) == model.denoiser_calls(5) == 6
    assert (torch.stack(seen)[..., [0, 15]] == 7).all()


def test_the_nelbo_in_pieces_is_the_whole_one(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(7, 11, dtype=torch.float64, generator=generator, requires_grad=True)
    tokens, state = torch.randint(11, (2, 7), generator=generator)
    results = []
    for at_once in (1000, 33):
        monkeypatch.setattr(module, "_CACHED_LOGITS", at_once)
        values = module._diffusion(logits, tokens, state, torch.linspace(-3, 3, 7, dtype=torch.float64))
        results.append((values, *torch.autograd.grad(values.sum(), logits)))
    torch.testing.assert_close(*results)
