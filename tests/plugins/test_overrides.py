"""Each documented method of a formulation takes effect, wherever the manual says that it does."""

import re

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from langdit import plugins
from langdit.config.corpus.chain import Chain
from langdit.errors import InputError
from langdit.evaluation.probes.held_out import starting_levels
from langdit.formulations.perfect import with_perfect_denoiser
from langdit.formulations.sampling import draw
from langdit.plugins import Draws, Sampling
from langdit.training.distributed import DistributedContext
from langdit.training.step import TrainStep
from tests.plugins.support import planned
from tests.support import CPU, ROOT, batch_for, busy_model, run_here

TRAINING, SAMPLING, LIKELIHOOD = EVERYWHERE = "training", "sampling", "likelihood"
GAUSSIAN = ("langflow", "plaid")
DISCRETE = ("masked", "autoregressive")
OVERRIDES = {
    "codebook": (GAUSSIAN, lambda table: table.roll(1, 0), EVERYWHERE),
    "embed": (GAUSSIAN, lambda h: h.roll(1, -1), EVERYWHERE),
    "noise_level": (GAUSSIAN, lambda both: (both[0] + 3, both[1]), EVERYWHERE),
    "transition": (GAUSSIAN, lambda z: -z, [SAMPLING]),
    "held_out_times": (GAUSSIAN, lambda both: (both[0] ** 2, 2 * both[0] * both[1]), [LIKELIHOOD]),
    "hidden": (DISCRETE, lambda h: -h, EVERYWHERE),
    "loss": (GAUSSIAN + DISCRETE, lambda loss: plugins.Loss(2 * loss.value, loss.metrics), [TRAINING]),
    "denoiser_calls": ((*GAUSSIAN, "masked"), lambda calls: calls + 5, [SAMPLING]),
    "draw_samples": (GAUSSIAN + DISCRETE, lambda tokens: tokens.flip(1), [SAMPLING]),
    "nelbo_terms": (GAUSSIAN + DISCRETE, lambda terms: terms | {"more": 1}, [LIKELIHOOD]),
    "sampling_levels": ((*GAUSSIAN, "flm"), lambda gamma: gamma + 3, [SAMPLING]),
    "noisy_state": (("uniform", "flm"), lambda state: state.flip(1), [TRAINING]),
    "noisy_features": (("uniform",), lambda features: plugins.Features.of(-features.hidden), EVERYWHERE),
}
"""For each method: the formulations that have it, a change of its result, and what that must change."""
FOR_MEASURING = {"probe_levels", "exact_logits"}
"""These change no model, and each has a test of its own."""


def overriding(model, method, change):
    parent = type(model)
    model.__class__ = type("Mine", (parent,), {method: lambda *given: change(getattr(parent, method)(*given))})
    return model


def gradient(model, plain=False, micro_batch=8):
    model.zero_grad()
    metrics = TrainStep(model, 0, DistributedContext(), micro_batch, plain).accumulate(3, batch_for(model).tokens)
    return torch.cat([value.grad.flatten() for value in model.parameters()]), metrics


def results(model, plain):
    draws = Draws(0, 0, range(8), CPU)
    vocabulary = model.vocabulary(plain=plain)
    terms = model.nelbo_terms(batch_for(model).tokens, torch.linspace(0.1, 0.9, 8).double(), draws, vocabulary)
    samples = draw(model, None, draws, vocabulary, Sampling(3))[0]
    return {TRAINING: gradient(model, plain)[0], SAMPLING: samples, LIKELIHOOD: sum(terms.values())}


@pytest.mark.parametrize("plain", [False, True], ids=["blocked", "plain"])
@pytest.mark.parametrize(("method", "name"), [(method, name) for method in OVERRIDES for name in OVERRIDES[method][0]])
def test_an_override_changes_just_what_it_should(method, name, plain):
    _, change, expected = OVERRIDES[method]
    model = busy_model({"formulation.name": name})
    before = results(model, plain)
    after = results(overriding(model, method, change), plain)
    assert [key for key in before if not torch.allclose(before[key], after[key])] == list(expected)


def test_every_method_in_the_manual_is_among_those():
    page = (ROOT / "docs" / "reference" / "plugins.md").read_text()
    section = page.partition("### A Gaussian formulation")[2].partition("### The loss")[0]
    assert set(re.findall(r"(?:^\||override) `(\w+)\(", section, re.MULTILINE)) == {*OVERRIDES, *FOR_MEASURING}


@pytest.mark.parametrize("name", [*GAUSSIAN, "flm", "masked", "uniform"])
def test_probes_measure_at_a_formulations_own_levels(name):
    model = overriding(busy_model({"formulation.name": name}), "probe_levels", torch.ones_like)
    assert set(starting_levels(model)) == {1}


def test_the_perfect_denoiser_gives_a_formulations_own_exact_logits():
    model = busy_model({"formulation.name": "uniform"})
    chain = Chain.of("ab", np.ones((2, 2)))
    given = torch.zeros(1, 8, dtype=torch.int64), torch.zeros(1).double(), None
    logits = torch.arange(16.0).view(1, 8, 2)
    model.__class__ = type("Mine", (type(model),), {"exact_logits": lambda *_: logits})
    assert torch.equal(with_perfect_denoiser(model, chain).noisy_features(*given).hidden, logits)


@pytest.mark.parametrize("parent", ["LangFlow", "Plaid", "Masked"])
@pytest.mark.parametrize("method", ["noisy_state", "noisy_features"])
def test_noise_that_training_would_ignore_is_refused(parent, method, sweep_with):
    source = (
        f"@plugins.formulation('mine')\nclass Mine(plugins.{parent}):\n"
        f"    def {method}(self, *given):\n        return super().{method}(*given)"
    )
    with pytest.raises(InputError, match=f"its {method} would change the probes and not the training"):
        planned(sweep_with(source, {"formulation.name": "mine"}))


@pytest.mark.parametrize(("name", "moved"), [("langflow", ["schedule.mu"]), ("plaid", ["gamma_0", "gamma_1"])])
def test_a_shifted_noise_level_trains_as_a_shifted_schedule_does(name, moved):
    shifted = overriding(busy_model({"formulation.name": name}), "noise_level", OVERRIDES["noise_level"][1])
    expected = busy_model({"formulation.name": name})
    for parameter in moved:
        expected.get_parameter(parameter).data += 3
    gradient(shifted)
    gradient(expected)
    for key, parameter in expected.named_parameters():
        if not key.startswith("schedule."):  # LangFlow fits those to the loss, from where they are.
            assert_close(shifted.get_parameter(key).grad, parameter.grad)


SUBCLASSES = """
def shifted(parent):
    class Shifted(parent):
        def noise_level(self, t):
            gamma, slope = super().noise_level(t)
            return gamma + 1, slope
    return Shifted

plugins.formulation("shifted")(shifted(plugins.LangFlow))
plugins.formulation("shifted-plaid")(shifted(plugins.Plaid))

@plugins.formulation("own-levels")
class OwnLevels(shifted(plugins.LangFlow)):
    def training_levels(self, batch):
        return self.noise_level(batch.draws.uniform("t", 1)[:, 0])[0]

@plugins.formulation("weighted")
class Weighted(plugins.Autoregressive):
    def __init__(self, spec):
        super().__init__(spec)
        self.weight = nn.Parameter(torch.ones(1))

    def loss(self, batch, vocabulary):
        weight = self.weight.expand(batch.size)
        weight = weight if batch.draws.step > 5 else weight.detach()
        return plugins.Loss(vocabulary.loss(self.predictions(batch.tokens, vocabulary), batch.tokens, weight).total, {})

@plugins.formulation("more-calls")
class MoreCalls(plugins.Masked):
    def denoiser_calls(self, nfe):
        return 2 * nfe
"""


def test_only_what_was_wrong_in_earlier_releases_has_a_new_identity(sweep_with):
    names = ["shifted", "shifted-plaid", "own-levels", "weighted", "more-calls"]
    runs = planned(
        sweep_with(SUBCLASSES, ladder={}, variants={name: {"set": {"formulation.name": name}} for name in names})
    )
    marks = [runs[name].identity.get("corrections") for name in names]
    assert marks == [["noise_level"], ["noise_level"], None, ["loss_weight"], None]
    assert [runs[name].evaluations[0].sampler_options for name in names] == [*["{}"] * 4, '{"calls":6}']


def test_an_autoregressive_sampler_cannot_be_given_other_calls(sweep_with, workspace):
    source = (
        "@plugins.formulation('mine')\nclass Mine(plugins.Autoregressive):\n    denoiser_calls = lambda self, nfe: 2"
    )
    assert "Override draw_samples too" in run_here(sweep_with(source, {"formulation.name": "mine"}), expect=2)[1]


@pytest.mark.parametrize("micro_batch", [1, 3])
@pytest.mark.parametrize("name", GAUSSIAN + DISCRETE)
def test_a_losss_metrics_are_means_over_rows(name, micro_batch):
    model = busy_model({"formulation.name": name})
    parent = type(model)

    class Logging(parent):
        def loss(self, batch, vocabulary):
            value, metrics = super().loss(batch, vocabulary)
            own = {"token": batch.tokens.double().mean(), "constant": 14.5}
            return plugins.Loss(value, metrics | own | ({"at times": 2.0} if 0 in batch.draws.rows else {}))

    model.__class__ = Logging
    metrics = gradient(model, micro_batch=micro_batch)[1]
    assert_close(metrics, gradient(model)[1])
    assert_close(metrics["token"], batch_for(model).tokens.double().mean())
    assert float(metrics["constant"]) == pytest.approx(14.5)
    assert float(metrics["at times"]) == pytest.approx(2)
