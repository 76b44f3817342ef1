"""The formulas against the built model."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from langdit import formulations
from langdit.spec import costs
from tests.support import PLAID, RUNGS, batch_for, tiny_spec

CASES = RUNGS | {
    "plaid": PLAID,
    "learned": {"self_cond.gate": "learned", "shortcut.calibration": "learned", "model.ff_width": 21},
}


@register_flop_formula(torch.ops.aten.addmm_)
def in_place_product(into, left, right, **options):
    return 2 * left[0] * left[1] * right[1]


@pytest.mark.parametrize("name", CASES)
def test_parameters(name):
    spec = tiny_spec(CASES[name], {"model.depth": 2})
    assert costs.parameters(spec) == sum(value.numel() for value in formulations.build(spec, 0).parameters())


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize("name", ["R1", "R4", "R5", "R7", "plaid"])
def test_training_flops(name, plain):
    spec = tiny_spec(CASES[name], {"model.width": 64, "data.length": 32})
    model = formulations.build(spec, 0)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.loss(batch_for(model), model.vocabulary(plain=plain)).value.backward()
    assert costs.training_flops_per_step(spec) == pytest.approx(counter.get_total_flops(), rel=0.003)
