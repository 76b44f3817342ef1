"""A chain's perfect denoiser, against enumeration and against the chain's own likelihood."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch

from langdit.config.corpus.chain import Chain
from langdit.evaluation.truth import transition_kl
from langdit.formulations.building import build
from langdit.formulations.gaussian.noise import add_noise, alpha_sigma
from langdit.formulations.language_model import Given, Sampling
from langdit.formulations.perfect import ForwardBackward, with_perfect_denoiser
from langdit.formulations.sampling import draw
from langdit.model.randomness import Draws
from tests.support import AUTOREGRESSIVE, CPU, FLM, MASKED, PLAID, UNIFORM, tiny_spec

T = np.array([[0.05, 0.8, 0.15], [0.3, 0.1, 0.6], [0.5, 0.05, 0.45]])
PI = np.linalg.matrix_power(T, 200)[0]
CHAIN = Chain.of("abc", T)
LENGTH = 5
ROWS = list(product(range(3), repeat=LENGTH))
PRIOR = np.array([PI[row[0]] * np.prod([T[step] for step in pairwise(row)]) for row in ROWS])
EVERY = pytest.mark.parametrize(
    "formulation",
    [{}, PLAID | {"formulation.gamma_1": 10}, FLM, UNIFORM, MASKED, AUTOREGRESSIVE],
    ids=["langflow", "plaid", "flm", "uniform", "masked", "autoregressive"],
)


def model_of(formulation):
    settings = {"data.source": "markov", "model.vocab_rows": 3, "data.length": LENGTH}
    return build(tiny_spec(settings, formulation), 0).eval().requires_grad_(False)


def enumerated(evidence):
    """Each position's posterior, from the evidence [L, K] and every row that there is."""
    posterior = np.zeros((LENGTH, 3))
    for row, prior in zip(ROWS, PRIOR, strict=True):
        posterior[range(LENGTH), row] += prior * evidence[range(LENGTH), row].prod()
    return posterior / posterior.sum(1, keepdims=True)


def samples(formulation, sampling, count=4000):
    model = with_perfect_denoiser(model_of(formulation), CHAIN)
    return draw(model, None, Draws(0, 0, range(count), CPU), model.vocabulary(), sampling)[0].numpy()


def test_a_rows_likelihood_is_the_product_of_its_steps():
    np.testing.assert_allclose(np.exp(-CHAIN.nll(np.array(ROWS))), PRIOR, rtol=1e-6)


def test_forward_backward_is_enumeration():
    evidence = np.random.default_rng(0).random((4, LENGTH, 3)) ** 4
    posterior = ForwardBackward(CHAIN, CPU).log_posterior(torch.from_numpy(evidence).log()).exp()
    np.testing.assert_allclose(posterior, [enumerated(each) for each in evidence], rtol=1e-6)


def test_the_gaussian_posterior_allows_for_unequal_norms():
    model = model_of({})
    codebook = torch.randn(3, 16, generator=torch.Generator().manual_seed(0)) * torch.tensor([[0.1], [0.3], [0.6]])
    model.codebook = lambda: codebook
    perfect = with_perfect_denoiser(model, CHAIN)
    gamma = torch.tensor([0.5])
    z = add_noise(codebook[None, [0, 1, 2, 2, 0]], gamma, Draws(0, 0, range(1), CPU).normal("noise", LENGTH, 16))
    alpha, sigma = map(float, alpha_sigma(gamma))
    density = torch.distributions.Normal(alpha * codebook, sigma).log_prob(z[0, :, None]).sum(-1).double().exp()
    vocabulary = perfect.vocabulary()
    posterior = vocabulary.logits(perfect.features(z, gamma, None, vocabulary)[0]).softmax(-1)
    np.testing.assert_allclose(posterior[0], enumerated(density.numpy()), atol=1e-5)


@EVERY
def test_the_perfect_denoisers_nelbo_is_the_truth(formulation):
    model = with_perfect_denoiser(model_of(formulation), CHAIN)
    count = 60_000
    chosen = np.random.default_rng(0).choice(len(ROWS), count, p=PRIOR)
    t = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    terms = model.nelbo_terms(torch.tensor(ROWS)[chosen], t, Draws(0, 0, range(count), CPU), model.vocabulary())
    excess = sum(terms.values()).numpy() + np.log(PRIOR[chosen]) / LENGTH
    error = excess.std() / count**0.5
    assert error < 0.01  # Without context the excess would be 0.2.
    assert abs(excess.mean()) < max(3 * error, 1e-6)


@EVERY
def test_the_perfect_denoiser_samples_the_chain(formulation):
    assert transition_kl(CHAIN, samples(formulation, Sampling(128), 2000))["transition_kl"] < 0.002


def test_too_few_calls_are_the_samplers_error():
    # One call draws every position from π by itself.
    independent = (PI[:, None] * PI * np.log(PI / T)).sum()
    assert transition_kl(CHAIN, samples(MASKED, Sampling(1)))["transition_kl"] == pytest.approx(independent, abs=0.02)


def test_a_lower_temperature_wins_the_nll_and_loses_the_kl():
    cold, true = (samples(AUTOREGRESSIVE, Sampling(1, temperature)) for temperature in (0.7, 1))
    assert CHAIN.transition_nll(cold).mean() < CHAIN.transition_nll(true).mean() - 0.2
    assert transition_kl(CHAIN, cold)["transition_kl"] > transition_kl(CHAIN, true)["transition_kl"] + 0.01


@pytest.mark.parametrize("formulation", [MASKED, AUTOREGRESSIVE], ids=["masked", "autoregressive"])
def test_the_perfect_denoiser_continues_a_prompt(formulation):
    given = Given(torch.ones(4000, LENGTH, dtype=torch.int64), torch.arange(LENGTH) < 1)
    rows = samples(formulation, Sampling(64, given=given))
    np.testing.assert_allclose(np.bincount(rows[:, 1]) / len(rows), T[1], atol=0.025)


@EVERY
def test_the_model_itself_stays_as_it_was(formulation):
    model = model_of(formulation)
    draws = Draws(0, 0, range(8), CPU)
    before = model.draw_samples(draws, model.vocabulary(), Sampling(4))
    with_perfect_denoiser(model, CHAIN)
    assert torch.equal(model.draw_samples(draws, model.vocabulary(), Sampling(4)), before)
