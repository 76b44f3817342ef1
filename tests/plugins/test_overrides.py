"""Each documented method of a formulation takes effect, wherever the manual says that it does."""

import re

import pytest
import torch
from torch.testing import assert_close

from langdit import plugins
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
}
"""For each method: the formulations that have it, a change of its result, and what that must change."""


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
    assert set(re.findall(r"(?:^\||override) `(\w+)\(", section, re.MULTILINE)) == OVERRIDES.keys()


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
