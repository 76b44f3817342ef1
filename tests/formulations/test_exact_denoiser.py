"""For independent tokens, an untrained network whose head bias is ln P is Bayes-optimal.

So every bound must come out at H(P), and every sampler must reproduce P.
"""

import math

import numpy as np
import pytest
import torch
from scipy import integrate

from langdit.formulations.building import build
from langdit.formulations.gaussian import samplers
from langdit.formulations.gaussian.ode import mean_and_divergence, ode_bound
from langdit.formulations.language_model import Sampling
from langdit.model.head.vocabulary import Features
from langdit.model.randomness import Draws
from tests.support import AUTOREGRESSIVE, CPU, FLM, MASKED, PLAID, UNIFORM, busy_model, tiny_spec

P = torch.tensor([0.4, 0.2, 0.15, 0.1, 0.06, 0.04, 0.03, 0.02])
ENTROPY = float(-(P * P.log()).sum())
LENGTH = 16
DRAWS = Draws(0, 0, range(1), CPU)
EVERY = pytest.mark.parametrize(
    "formulation",
    [{}, PLAID, FLM, UNIFORM, MASKED, AUTOREGRESSIVE],
    ids=["langflow", "plaid", "flm", "uniform", "masked", "autoregressive"],
)


def exact(formulation):
    shape = {"model.width": 32, "model.ff_width": 1, "model.vocab_rows": 8, "data.length": LENGTH}
    model = build(tiny_spec(shape, formulation), 0).eval().requires_grad_(False)
    model.network.head.bias.copy_(P.log())
    model.network.blocks = torch.nn.ModuleList()  # The head's weights are zero, so the blocks only cost time.
    if formulation is FLM:  # It has no shortcut, so the head is handed s/(1 − s)² times FLM's own state.
        model.network.head.weight.copy_(torch.eye(8, 32))

        def features(z, gamma, self_cond, vocabulary):
            ratio = torch.exp(-gamma / 2).float().reshape(-1, 1, 1)
            s = ratio / (1 + ratio)
            state = z * (s**2 + (1 - s) ** 2).sqrt()
            return Features.of(torch.nn.functional.pad(s / (1 - s) ** 2 * state, (0, 24))), None

        model.features = features
    return model


def tokens(rows):
    return torch.multinomial(P, rows * LENGTH, True, generator=torch.Generator().manual_seed(0)).view(rows, LENGTH)


def assert_follow_the_distribution(samples):
    frequencies = samples.flatten().bincount(minlength=8) / samples.numel()
    assert float((frequencies - P).abs().sum()) / 2 < 0.02


def assert_is_the_entropy(per_row, data, largest_error):
    # Against each row's own −ln P, which takes the data's sampling noise out of the comparison.
    excess = per_row + P.log()[data].mean(-1)
    error = float(excess.std()) / len(excess) ** 0.5
    assert error < largest_error
    assert abs(float(excess.mean())) < max(3 * error, 1e-6)  # An exact likelihood is left with rounding alone.
    assert abs(float(per_row.mean()) - ENTROPY) < 4 * largest_error


@EVERY
def test_nelbo_is_the_entropy(formulation):
    model = exact(formulation)
    data = tokens(20_000)
    t = (torch.arange(len(data), dtype=torch.float64) + 0.5) / len(data)
    terms = model.nelbo_terms(data, t, Draws(0, 0, range(len(data)), CPU), model.vocabulary())
    assert_is_the_entropy(sum(terms.values()), data, 0.02)


@EVERY
def test_sampler_reproduces_the_distribution(formulation):
    model = exact(formulation)
    assert_follow_the_distribution(model.draw_samples(Draws(0, 0, range(1250), CPU), model.vocabulary(), Sampling(128)))


@pytest.mark.parametrize(
    ("sampler", "formulation"), [("heun", {}), ("ddpm", {}), ("euler", PLAID)], ids=["heun", "ddpm", "euler"]
)
def test_a_chosen_sampler_reproduces_the_distribution(sampler, formulation):
    model = exact(formulation)
    draws = Draws(0, 0, range(1250), CPU)
    assert_follow_the_distribution(getattr(samplers, sampler)(model, draws, model.vocabulary(), Sampling(128)))


@pytest.mark.parametrize(("sampler", "order"), [("euler", 1), ("heun", 2)])
def test_order_of_convergence(sampler, order, monkeypatch):
    """With x̂ = tanh z on a linear schedule, against SciPy's solution of dv/dq = x̂."""
    model = exact({})
    start = torch.tensor([[[0.7]]])
    monkeypatch.setattr(model, "noise_level", lambda t: (4 * t - 2, None))
    monkeypatch.setattr(model, "denoise", lambda z, *_: (z.tanh(), None))
    monkeypatch.setattr(model, "final_tokens", lambda z, *_: z)
    first, last = math.exp(-1), math.exp(1)  # q = α/σ, and σ = 1/√(1 + q²).
    flow = integrate.solve_ivp(
        lambda q, v: np.tanh(v / math.hypot(1, q)), (first, last), [0.7 * math.hypot(1, first)], rtol=1e-12, atol=1e-12
    )
    ends = [getattr(samplers, sampler)(model, DRAWS, None, Sampling(nfe, start=start)) for nfe in (65, 129)]
    coarse, fine = (abs(float(z) - flow.y[0, -1] / math.hypot(1, last)) for z in ends)
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.1)


@EVERY
def test_a_low_temperature_favours_the_likeliest_token(formulation):
    model = exact(formulation)
    samples = model.draw_samples(Draws(0, 0, range(100), CPU), model.vocabulary(), Sampling(16, 0.3))
    assert float((samples == 0).float().mean()) > 0.6


@pytest.mark.slow
def test_ode_bound_is_the_entropy():
    model = exact({})
    data = tokens(1250)
    bounds = ode_bound(model, data, Draws(0, 0, range(len(data)), CPU), model.vocabulary(), 128)
    assert_is_the_entropy(bounds, data, 0.03)


def test_divergence_is_the_trace_of_the_whole_jacobian():
    model = busy_model({"model.width": 4, "data.length": 4}).eval().requires_grad_(False)
    z = torch.randn(1, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    gamma = torch.tensor([-2.0]).double()
    plain = model.vocabulary(plain=True)

    def denoised(z, through_first):
        first = plain.logits(model.features(z, gamma, None, plain)[0]).softmax(-1) @ plain.codebook
        second = model.features(z, gamma, first if through_first else first.detach(), plain)[0]
        return plain.logits(second).softmax(-1) @ plain.codebook

    whole, cut = (
        torch.autograd.functional.jacobian(lambda z, t=t: denoised(z, t), z).view(16, 16).trace() for t in (True, False)
    )
    # Summed over a basis, Hutchinson's estimate is exact.
    _, terms = mean_and_divergence(
        model, z.expand(16, 4, 4), gamma, torch.eye(16).double().view(16, 4, 4), model.vocabulary()
    )
    assert float(terms.sum()) == pytest.approx(float(whole), rel=1e-10)
    assert abs(float(whole - cut)) > 1e-6
