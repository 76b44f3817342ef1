"""FLM, against its published clock, and a plain version in its own coordinates."""

import pytest
import torch
from scipy import integrate, stats
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from langdit.errors import InputError
from langdit.evaluation.model_evaluator import stratified_error
from langdit.formulations.building import build
from langdit.formulations.gaussian import samplers
from langdit.formulations.gaussian.noise import alpha_sigma
from langdit.formulations.language_model import Given, Sampling
from langdit.formulations.sampling import draw
from langdit.model.randomness import Draws
from langdit.sweep import costs
from langdit.sweep.planner import scale_spec
from langdit.training.memory import chunk_rows
from tests.formulations.test_exact_denoiser import assert_follow_the_distribution, exact, tokens
from tests.support import CPU, FLM, batch_for, busy_model, tiny_spec


def signal(model, tau):
    """FLM's own time, which is 1 for a clean state."""
    alpha, sigma = alpha_sigma(model.noise_level(1 - torch.as_tensor(tau, dtype=torch.float64))[0])
    return alpha / (alpha + sigma)


def logits(model, state, tau):
    return model.network.head(model.network(state @ model.embedding, tau)[0])


@pytest.mark.parametrize(("rows", "expected"), [(8, [0.290, 0.604, 0.747]), (50_257, [0.744, 0.809, 0.848])])
def test_the_clock_has_its_known_values(rows, expected):
    model = build(tiny_spec(FLM, {"model.vocab_rows": rows}), 0)
    assert signal(model, [0.1, 0.5, 0.9]).flatten().tolist() == pytest.approx(expected, abs=6e-4)


@pytest.mark.parametrize("rows", [2, 257, 151_936])
def test_the_clock_is_the_chance_of_a_right_argmax(rows):
    model = build(tiny_spec(FLM, {"model.vocab_rows": rows}), 0)
    t = torch.tensor([0, 1e-3, 0.3, 0.99, 1], dtype=torch.float64)
    gamma = model.noise_level(t)[0]
    for time, ratio in zip(t.tolist(), torch.exp(-gamma / 2).tolist(), strict=True):
        right = integrate.quad(lambda x, r=ratio: stats.norm.pdf(x) * stats.norm.cdf(x + r) ** (rows - 1), -9, 9)[0]
        assert (rows * right - 1) / (rows - 1) == pytest.approx(1 - time, abs=6e-4)
    torch.testing.assert_close(model.network_level(gamma), 1 - t)


@pytest.mark.parametrize("rows", [8, 151_936])
def test_the_nelbos_weights_integrate_to_the_range_of_the_signal(rows):
    model = build(tiny_spec(FLM, {"model.vocab_rows": rows}), 0)
    times, stretch = model.held_out_times((torch.arange(4096, dtype=torch.float64) + 0.5) / 4096)
    gamma, slope = model.noise_level(times)
    cleanest, noisiest = torch.exp(-model.noise_level(torch.tensor([0.0, 1.0]))[0]).tolist()
    assert float((torch.exp(-gamma) * slope * stretch).mean()) == pytest.approx(cleanest - noisiest, rel=1e-6)


def test_the_loss_and_its_gradients_are_the_plain_versions():
    model, reference = busy_model(FLM), busy_model(FLM)
    batch = batch_for(model)
    tau = 1 - torch.from_numpy(batch.draws.stratified("levels", batch.size))
    s = signal(model, tau)
    state = (1 - s) * batch.draws.normal("noise", 8, 23) + s * functional.one_hot(batch.tokens, 23)
    expected = functional.cross_entropy(logits(reference, state, tau).flatten(0, 1), batch.tokens.flatten())
    loss = model.loss(batch, model.vocabulary()).value
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    torch.testing.assert_close(*([each.grad for each in one.parameters()] for one in (model, reference)))


@pytest.mark.parametrize(("nfe", "temperature"), [(1, 1), (6, 1), (6, 0.3)])
def test_the_sampler_follows_the_flow_in_even_steps_of_the_clock(nfe, temperature):
    model = busy_model(FLM).eval().requires_grad_(False)
    model.network.head.weight *= 5
    draws = Draws(0, 0, range(32), CPU)
    taus = torch.arange(nfe + 1, dtype=torch.float64) / nfe
    times = signal(model, taus)
    state = draws.normal("start", 8, 23) * times[0].square().add((1 - times[0]).square()).sqrt()
    for call in range(nfe):
        p = (logits(model, state, taus[call].expand(32)) / temperature).softmax(-1)
        state = state + (times[call + 1] - times[call]) * (p - state) / (1 - times[call])
    assert torch.equal(model.draw_samples(draws, model.vocabulary(), Sampling(nfe, temperature)), p.argmax(-1))


class Largest(TorchFunctionMode):
    values = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.numel())
        return result


def test_nothing_is_larger_than_the_state_or_the_head():
    rows = 3000
    batch = batch_for(busy_model(FLM, {"model.vocab_rows": rows}))
    with Largest() as largest:
        model = build(tiny_spec(FLM, {"model.vocab_rows": rows}), 0)
        with model.vocabulary_for_step(bfloat16=False, plain=False) as vocabulary:
            model.loss(batch, vocabulary).value.backward()
        model.nelbo_terms(batch.tokens, torch.linspace(0, 1, 8).double(), batch.draws, model.vocabulary())
        draw(model, None, batch.draws, model.vocabulary(), Sampling(2, given=Given(batch.tokens, torch.arange(8) < 2)))
    assert batch.tokens.numel() * rows <= largest.values < 1.1 * batch.tokens.numel() * rows
    with pytest.raises(InputError, match="identity"):
        model.codebook()


def test_a_codebook_of_a_subclass_is_refused():
    class WithCodebook(type(busy_model(FLM))):
        def codebook(self):
            return self.embedding

    with pytest.raises(InputError, match="would have no effect"):
        WithCodebook(tiny_spec(FLM))


@pytest.mark.parametrize("sampler", [samplers.heun, samplers.ddpm])
def test_the_other_gaussian_samplers_serve_it(sampler):
    model = exact(FLM)
    assert_follow_the_distribution(sampler(model, Draws(0, 0, range(600), CPU), model.vocabulary(), Sampling(96)))


def test_the_nelbos_error_is_its_spread_over_seeds():
    model = exact(FLM)
    data = tokens(16 * 512).view(16, 512, -1)
    means, errors = [], []
    for seed, rows in enumerate(data):
        draws = Draws(seed, 0, range(512), CPU)
        t = (torch.arange(512) + draws.uniform("stratum", 1)[:, 0].double()) / 512
        values = sum(model.nelbo_terms(rows, t, draws, model.vocabulary()).values())
        means.append(values.mean())
        errors.append(stratified_error(values.tolist()))
    assert 0.65 < torch.stack(means).std() / torch.tensor(errors).square().mean().sqrt() < 1.35


def test_the_rows_at_once_allow_for_the_state():
    flm, langflow = (scale_spec("paper", [f"formulation.name={name}"]) for name in ("flm", "langflow"))
    assert costs.activation_bytes_per_row(flm) - costs.activation_bytes_per_row(langflow) >= 622e6 * 1.5
    assert [chunk_rows(spec, CPU) for spec in (flm, langflow)] == [1, 8]
