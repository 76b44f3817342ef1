"""Products against float64, and the scorer's oneDNN mode on any processor that has oneDNN."""

import pytest
import torch
from torch.nn import functional
from torch.profiler import profile
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel

from langdit.model import products

LAYOUTS = {
    "rows": lambda matrix: matrix,
    "columns": lambda matrix: matrix.T.contiguous().T,
    "gaps": lambda matrix: torch.cat([matrix, matrix], 1)[:, : matrix.shape[1]],
    "columns with gaps": lambda matrix: torch.cat([matrix.T, matrix.T], 1)[:, : len(matrix)].T,
}


@pytest.fixture(params=[True, False], ids=["oneDNN", "torch"])
def onednn(request, monkeypatch):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(products, "prefers_onednn", lambda: request.param)
    return request.param


def onednn_calls(profiled):
    return sum(event.name == "aten::mkldnn_linear" for event in profiled.events())


@pytest.mark.parametrize("left_layout", LAYOUTS)
@pytest.mark.parametrize("right_layout", LAYOUTS)
@pytest.mark.parametrize("beta", [0, 1])
def test_a_product_is_added_in_every_layout(left_layout, right_layout, beta):
    torch.manual_seed(0)
    left = torch.randn(33, 17)
    right = torch.randn(17, 21)
    before = torch.randn(33, 21)
    into = LAYOUTS["gaps"](before if beta else before * torch.nan)
    products.add_product(into, LAYOUTS[left_layout](left), LAYOUTS[right_layout](right), beta)
    assert_close(into, (beta * before + left.double() @ right.double()).float())


@pytest.mark.parametrize("x_layout", LAYOUTS)
@pytest.mark.parametrize("weight_layout", LAYOUTS)
def test_a_linear_layer_is_right_in_every_layout(x_layout, weight_layout, onednn):
    torch.manual_seed(0)
    x = torch.randn(600, 17)
    weight = torch.randn(500, 17)
    bias = torch.randn(500)
    with profile() as profiled, products.FastestLinearLayers():
        result = functional.linear(LAYOUTS[x_layout](x), LAYOUTS[weight_layout](weight), bias)
    assert_close(result, functional.linear(x.double(), weight.double(), bias.double()).float())
    assert onednn_calls(profiled) == (1 if onednn else 0)


@torch.no_grad()
@pytest.mark.parametrize(("vocabulary_rows", "head_products"), [(300, 1), (4500, 3)], ids=["whole head", "tiled head"])
def test_gpt2_gives_the_same_logits_with_either_library(vocabulary_rows, head_products, onednn):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=vocabulary_rows, n_embd=64, n_layer=1, n_head=2)).eval()
    ids = torch.randint(vocabulary_rows, (32, 32))
    with profile() as profiled, products.FastestLinearLayers():
        logits = model(ids).logits
    assert_close(logits, model(ids).logits)
    assert onednn_calls(profiled) == (4 + head_products if onednn else 0)  # The block has four layers.
