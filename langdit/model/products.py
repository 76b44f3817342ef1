"""Matrix products and buffers for vocabulary-sized tensors."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_HUGE_PAGE_ELEMENTS = 2**22
_LEAST_ONEDNN_MULTIPLICATIONS = 2**22


@cache
def prefers_onednn() -> bool:
    """torch's usual library leaves AMD's AVX-512 unused. No timing decides this, so a resumed run rounds alike."""
    processor = Path("/proc/cpuinfo")
    capable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return capable and processor.exists() and "AuthenticAMD" in processor.read_text()


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    large = right.shape[1] > 1 and left.numel() * right.shape[1] >= _LEAST_ONEDNN_MULTIPLICATIONS
    return large and left.is_cpu and left.dtype == right.dtype == torch.float32 and prefers_onednn()


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left·right + bias, without a gradient. The public way in copies every operand, which loses the gain."""
    # With gaps between its rows, the right operand would get a kernel that is a thousand times slower.
    dense = right if right.T.is_contiguous() else right.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, dense.T, bias, "none", [], "")
    return product


class FastestLinearLayers(TorchFunctionMode):
    """Gives another library's model the processor's fastest products, where it needs no gradients."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is functional.linear and not options and _suits_onednn(arguments[0], arguments[1].T):
            return onednn_product(arguments[0], arguments[1].T, *arguments[2:])
        if function is torch.addmm and not options and arguments[0].ndim == 1 and _suits_onednn(*arguments[1:]):
            return onednn_product(arguments[1], arguments[2], arguments[0])  # As GPT-2 writes its layers.
        return function(*arguments, **(options or {}))


def large_empty(like: Tensor, *shape: int) -> Tensor:
    """NumPy asks Linux for huge pages and torch does not, which costs it a page fault for every 4 KiB of a buffer."""
    if like.device.type == "cpu" and like.dtype == torch.float32 and np.prod(shape) >= _HUGE_PAGE_ELEMENTS:
        return torch.from_numpy(np.empty(shape, np.float32))
    return like.new_empty(shape)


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
    product = onednn_product(right.T, left.T).T if left.T.is_contiguous() else onednn_product(left, right)
    return into.add_(product) if beta else into.copy_(product)
