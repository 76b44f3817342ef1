"""The written-out gradients in float32, against torch's own operations in float64."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close

from langdit.model import fused
from langdit.model.counting import count_flops
from langdit.model.layers import Attention, RmsNorm
from tests.support import tiny_spec


def rms(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


CASES = {
    "gelu": (fused.gelu, lambda x: functional.gelu(x, approximate="tanh"), []),
    "rms": (fused.rms_normed, rms, [(6,)]),
}
EVERY = pytest.mark.parametrize("name", CASES)


def sides(name, size=1.0):
    """Each function with its inputs. x has gaps, as queries and keys do."""
    ours, exact, shapes = CASES[name]
    torch.manual_seed(0)
    inputs = [(size * torch.randn(3, 5, 2, 6))[:, :, 0], *map(torch.randn, shapes)]
    doubled = [each.double().requires_grad_() for each in inputs]
    return (ours, [each.requires_grad_() for each in inputs]), (exact, doubled)


def assert_near(ours, exact):
    for one, other in zip(ours, exact, strict=True):
        assert_close(one.double(), other, rtol=0, atol=1e-5 * float(other.detach().abs().max()))


def weighted_sum(result):
    return (result * torch.arange(result.numel()).view_as(result).cos()).sum()


@EVERY
@pytest.mark.parametrize("size", [0, 1e-3, 1, 300])
def test_values_and_gradients(name, size):
    found = []
    for function, inputs in sides(name, size):
        result = function(*inputs)
        with torch.no_grad():
            without_gradient = function(*inputs)
        found.append([result, without_gradient, *torch.autograd.grad(weighted_sum(result), inputs)])
    assert found[0][0].grad_fn.name() == "_FunctionBackward"
    assert_near(*found)


@EVERY
def test_a_plugin_may_change_the_result_in_place(name):
    assert_near(*(torch.autograd.grad(weighted_sum(each(*inputs).mul_(2)), inputs) for each, inputs in sides(name)))


@EVERY
def test_a_plugin_may_take_second_derivatives(name):
    def penalty_gradients(function, inputs):
        (slope,) = torch.autograd.grad(weighted_sum(function(*inputs).square()), inputs[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs)

    assert_near(*(penalty_gradients(*side) for side in sides(name)))


@EVERY
def test_a_plugin_may_take_forward_derivatives(name):
    def tangents(function, inputs):
        x, *others = inputs
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(function(forward_ad.make_dual(x.clone(), x.cos()), *others)).tangent
        _, by_transform = torch.func.jvp(lambda at: function(at, *others), (x.clone(),), (x.cos(),))
        return dual, by_transform

    assert_near(*(tangents(*side) for side in sides(name)))


@EVERY
@pytest.mark.parametrize("with_gradient", [True, False])
def test_a_plugin_may_map_over_rows(name, with_gradient):
    def mapped(function, inputs):
        x, *others = inputs
        with torch.set_grad_enabled(with_gradient):
            return [torch.vmap(lambda row: function(row, *others))(x)]

    assert_near(*(mapped(*side) for side in sides(name)))


@pytest.mark.parametrize(("name", "patched"), [("gelu", "gelu"), ("rms", "rms_norm")])
def test_a_plugins_patch_is_obeyed(name, patched, monkeypatch):
    (function, inputs), _ = sides(name)
    monkeypatch.setattr(functional, patched, lambda x, *rest, **options: x)
    assert function(*inputs) is inputs[0]


def test_a_plugin_may_change_a_norms_epsilon():
    norm = RmsNorm(4)
    norm.eps = 3.0
    assert norm(torch.ones(4)).tolist() == [0.5] * 4


def test_a_plugin_may_remove_a_norms_gain():
    norm = RmsNorm(4)
    norm.weight = None
    assert_close(norm(torch.full((4,), 3.0)), torch.ones(4))


def test_a_plugin_may_turn_the_rotation_off_with_scalars():
    attention = Attention(tiny_spec())
    h = torch.randn(2, 3, tiny_spec().model.width)
    tables = torch.ones(3, 1, h.shape[-1] // attention.heads)
    assert_close(attention(h, torch.tensor(1.0), torch.tensor(0.0)), attention(h, tables, 0 * tables))


@EVERY
def test_it_adds_no_flops_to_a_count(name):
    (function, inputs), _ = sides(name)
    assert count_flops(lambda: function(*inputs).sum().backward()) == 0
