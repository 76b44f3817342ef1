"""Matrix products by the processor's fastest library."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from langdit.model.buffers import is_large, large_empty

_LEAST_ONEDNN_MULTIPLICATIONS = 2**22
_TILE_COLUMNS = 2000


@cache
def prefers_onednn() -> bool:
    """torch's usual library leaves AMD's AVX-512 unused. No timing decides this, so a resumed run rounds alike."""
    processor = Path("/proc/cpuinfo")
    capable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return capable and processor.exists() and "AuthenticAMD" in processor.read_text()


def gains_from_onednn(left: Tensor, right: Tensor, columns: int) -> bool:
    """For a product of these two that has so many columns."""
    large = columns > 1 and left.numel() * columns >= _LEAST_ONEDNN_MULTIPLICATIONS
    return large and left.is_cpu and left.dtype == right.dtype == torch.float32 and prefers_onednn()


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return gains_from_onednn(left, right, right.shape[1])


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left·right + bias, without a gradient. The public way in copies every operand, which loses the gain."""
    # With gaps between its rows, the right operand would get a kernel that is a thousand times slower.
    weight = right.T
    dense = weight if weight.is_contiguous() else right.contiguous().T
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(left, dense, bias, "none", [], "")
    return result


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A result as large as a vocabulary's logits is made in pieces that stay in the cache, and kept in huge pages."""
    shape = *x.shape[:-1], len(weight)
    if not is_large(x, *shape):
        return onednn_product(x, weight.T, bias) if _suits_onednn(x, weight.T) else functional.linear(x, weight, bias)
    tokens = x.reshape(-1, x.shape[-1])
    result = large_empty(x, len(tokens), len(weight))
    for start in range(0, len(weight), _TILE_COLUMNS):
        rows = slice(start, start + _TILE_COLUMNS)
        result[:, rows] = product(tokens, weight[rows].T, None if bias is None else bias[rows])
    return result.view(shape)


class FastestLinearLayers(TorchFunctionMode):
    """Gives another library's model the processor's fastest products, where it needs no gradients."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is functional.linear and not options:
            return _linear(*arguments)
        if function is torch.addmm and not options and arguments[0].ndim == 1 and _suits_onednn(*arguments[1:]):
            return onednn_product(arguments[1], arguments[2], arguments[0])  # As GPT-2 writes its layers.
        return function(*arguments, **(options or {}))


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left·right + bias as a new tensor, without a gradient. Precisions are as in `add_product`."""
    if _suits_onednn(left, right):
        return onednn_product(left, right, bias)
    dtype = torch.promote_types(left.dtype, torch.float32)
    result = add_product(left.new_empty(len(left), right.shape[1], dtype=dtype), left, right, beta=0)
    return result if bias is None else result.add_(bias)


def add_product(into: Tensor, left: Tensor, right: Tensor, beta: int = 1) -> Tensor:
    """into ← beta·into + left·right for a beta of 0 or 1, with both operands in bfloat16 if one is.

    The result stays in float32, since in bfloat16 a logit near 50 would be off by up to 0.125.
    """
    if beta == 1 and not (left.numel() and right.numel()):  # A model without a shortcut has an empty codebook.
        return into
    if torch.bfloat16 in (left.dtype, right.dtype):
        left, right = left.bfloat16(), right.bfloat16()
        if into.is_cuda:
            return torch.addmm(into, left, right, out_dtype=into.dtype, beta=beta, out=into)
        left, right = left.to(into.dtype), right.to(into.dtype)
    if not _suits_onednn(left, right):
        return into.addmm_(left, right, beta=beta)
    # oneDNN reads only its right operand by columns without a copy.
    result = onednn_product(right.T, left.T).T if left.T.is_contiguous() else onednn_product(left, right)
    return into.add_(result) if beta else into.copy_(result)
