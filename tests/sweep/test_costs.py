"""The formulas against the built model."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from langdit.formulations.building import build, counted_cost
from langdit.formulations.language_model import Sampling
from langdit.model.counting import count_flops
from langdit.model.randomness import Draws
from langdit.sweep import costs
from tests.support import AUTOREGRESSIVE, CPU, FLM, MASKED, PLAID, RUNGS, UNIFORM, batch_for, tiny_spec

CASES = RUNGS | {
    "plaid": PLAID,
    "flm": FLM | RUNGS["R4"],
    "uniform": UNIFORM | RUNGS["R4"],
    "masked": MASKED | RUNGS["R3"],
    "autoregressive": AUTOREGRESSIVE,
    "learned": {"self_cond.gate": "learned", "shortcut.calibration": "learned", "model.ff_width": 21},
}


@register_flop_formula(torch.ops.aten.addmm_)
def in_place_product(into, left, right, **options):
    return 2 * left[0] * left[1] * right[1]


@pytest.mark.parametrize("name", CASES)
def test_parameters(name):
    spec = tiny_spec(CASES[name], {"model.depth": 2})
    assert costs.parameters(spec) == sum(value.numel() for value in build(spec, 0).parameters())


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize("name", ["R1", "R4", "R5", "R7", "plaid", "flm", "uniform", "autoregressive"])
def test_training_flops(name, plain):
    # The tuned path pads the vocabulary to a multiple of 16 rows, which is not the model's work.
    spec = tiny_spec(CASES[name], {"model.width": 64, "data.length": 32, "model.vocab_rows": 272})
    model = build(spec, 0)
    # The tuned path of uniform makes its logits again in the backward pass, which is not the model's work either.
    repeated = 2 * 272 * 64 * 8 * 32 if name == "uniform" and not plain else 0
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.loss(batch_for(model), model.vocabulary(plain=plain)).value.backward()
    assert costs.training_flops_per_step(spec) == pytest.approx(counter.get_total_flops() - repeated, rel=0.003)


def test_the_masked_training_flops_are_their_expectation():
    spec = tiny_spec(MASKED, {"train.batch": 2048, "data.length": 16})
    model = build(spec, 0)
    counted = count_flops(lambda: model.loss(batch_for(model), model.vocabulary(plain=True)).value.backward())
    assert costs.training_flops_per_step(spec) == pytest.approx(counted, rel=0.006)


@pytest.mark.parametrize("change", [RUNGS["R7"], PLAID, FLM, MASKED, AUTOREGRESSIVE], ids=str)
def test_sampling_flops(change):
    spec = tiny_spec(change, {"model.depth": 2})
    model = build(spec, 0)
    cost = costs.model_cost(spec)
    counted = count_flops(lambda: model.draw_samples(Draws(0, 0, [0], CPU), model.vocabulary(plain=True), Sampling(64)))
    # A Gaussian sampler's last call needs no posterior mean, which the formula does not take off.
    tolerance = 0.005 if spec.traits.gaussian else 1e-12
    assert 8 * (model.denoiser_calls(64) * cost.call_flops + cost.choice_flops) == pytest.approx(counted, rel=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_counting_agrees_with_the_formulas(name):
    spec = tiny_spec(CASES[name], {"model.depth": 2})
    expected = costs.model_cost(spec)
    if spec.traits.causal:  # With a plugin in it, its sampling is counted as it runs.
        expected = replace(expected, call_flops=None, choice_flops=0)
    assert replace(counted_cost(spec), shapes={}) == expected
