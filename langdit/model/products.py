"""Matrix products: in mixed precision for the vocabulary, and by oneDNN for the scorer."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from langdit.model.buffers import is_large, large_empty

_MIN_ONEDNN_MULTIPLICATIONS = 2**22
_TILE_COLUMNS = 2000


def add_product(into: Tensor, left: Tensor, right: Tensor, beta: int = 1) -> Tensor:
    """Sets `into` to beta·into + left·right, for a beta of 0 or 1. If one operand is in bfloat16, both are.

    The result stays in float32, since in bfloat16 a logit near 50 would be off by up to 0.125.
    """
    if beta == 1 and not (left.numel() and right.numel()):  # A model without a shortcut has an empty codebook.
        return into
    if torch.bfloat16 in (left.dtype, right.dtype):
        left, right = left.bfloat16(), right.bfloat16()
        if into.is_cuda:
            return torch.addmm(into, left, right, out_dtype=into.dtype, beta=beta, out=into)
        left, right = left.to(into.dtype), right.to(into.dtype)
    return into.addmm_(left, right, beta=beta)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns left·right + bias as a new tensor, without a gradient. Precisions are as in `add_product`."""
    dtype = torch.promote_types(left.dtype, torch.float32)
    result = add_product(left.new_empty(len(left), right.shape[1], dtype=dtype), left, right, beta=0)
    return result if bias is None else result.add_(bias)


@cache
def prefers_onednn() -> bool:
    """Whether this is an AMD processor with AVX-512, which oneDNN uses and torch's usual library does not.

    No timing decides this, so that a machine always rounds alike.
    """
    processor = Path("/proc/cpuinfo")
    capable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return capable and processor.exists() and "AuthenticAMD" in processor.read_text()


class FastestLinearLayers(TorchFunctionMode):
    """A context in which any model's linear layers use the processor's fastest library. It gives no gradients."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is functional.linear and not options:
            return _tiled_linear(*arguments)
        if function is torch.addmm and not options and arguments[0].ndim == 1:  # As GPT-2 writes its layers.
            bias, x, weight = arguments
            return _linear(x, weight.T, bias)
        return function(*arguments, **(options or {}))


def _tiled_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A result as large as a vocabulary's logits is made in tiles that stay in the cache, and kept in huge pages."""
    shape = (*x.shape[:-1], len(weight))
    if not is_large(x, *shape):
        return _linear(x, weight, bias)
    result = large_empty(x, *shape)
    for start in range(0, len(weight), _TILE_COLUMNS):
        rows = slice(start, start + _TILE_COLUMNS)
        result[..., rows] = _linear(x, weight[rows], None if bias is None else bias[rows])
    return result


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_worth_a_copy = x.numel() * len(weight) >= _MIN_ONEDNN_MULTIPLICATIONS
    if is_worth_a_copy and x.is_cpu and x.dtype == weight.dtype == torch.float32 and prefers_onednn():
        # An input in oneDNN's layout selects its kernel. The weight is read where it is.
        return functional.linear(x.to_mkldnn(), weight, bias).to_dense()
    return functional.linear(x, weight, bias)
