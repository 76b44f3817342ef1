"""oneDNN's products against float64, on any processor that has them."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from langdit.evaluation.metrics import Passage
from langdit.evaluation.scorer import Scorer
from langdit.model import buffers, products

pytestmark = pytest.mark.usefixtures("always_onednn")
LAYOUTS = {
    "rows": lambda matrix: matrix,
    "columns": lambda matrix: matrix.T.contiguous().T,
    "gaps": lambda matrix: torch.cat([matrix, matrix], 1)[:, : matrix.shape[1]],
    "columns with gaps": lambda matrix: torch.cat([matrix.T, matrix.T], 1)[:, : len(matrix)].T,
}


class OnednnCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.namespace == "mkldnn":
            assert arguments[1].is_contiguous() or arguments[1].T.is_contiguous()  # Or it takes minutes.
            self.count += 1
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("left_layout", LAYOUTS)
@pytest.mark.parametrize("right_layout", LAYOUTS)
@pytest.mark.parametrize("beta", [0, 1])
def test_every_layout(left_layout, right_layout, beta):
    torch.manual_seed(0)
    left, right, before = torch.randn(33, 17), torch.randn(17, 21), torch.randn(33, 21)
    into = LAYOUTS["gaps"](before if beta else before * torch.nan)
    with OnednnCalls() as calls:
        products.add_product(into, LAYOUTS[left_layout](left), LAYOUTS[right_layout](right), beta)
    assert_close(into, (beta * before + left.double() @ right.double()).float())
    assert calls.count == 1


@pytest.mark.parametrize(("large", "head_products"), [(2**22, 1), (2000, 3)])
def test_the_scorer_gives_the_same_with_either_library(large, head_products, scorer, monkeypatch):
    monkeypatch.setattr(buffers, "_LARGE_ELEMENTS", large)
    monkeypatch.setattr(products, "_TILE_COLUMNS", 128)
    loaded, texts = Scorer(scorer), [Passage("the union is strong"), Passage("peace for our people and this congress")]
    with OnednnCalls() as calls:
        fast = loaded.read(texts, "paper")
    assert calls.count == 4 + head_products  # The block has four layers.
    monkeypatch.setattr(products, "prefers_onednn", lambda: False)
    tiled = loaded.read(texts, "paper")
    monkeypatch.setattr(buffers, "_LARGE_ELEMENTS", 2**40)
    for ours, usual in zip(fast + tiled, 2 * loaded.read(texts, "paper"), strict=True):
        assert_close(ours.score, usual.score, rtol=1e-5, atol=0)
        assert_close(ours.features, usual.features)
