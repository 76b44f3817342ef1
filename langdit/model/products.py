"""Matrix products and buffers for vocabulary-sized tensors."""

import numpy as np
import torch
from torch import Tensor

_HUGE_PAGE_ELEMENTS = 2**22


def large_empty(like: Tensor, *shape: int) -> Tensor:
    """NumPy asks Linux for huge pages and torch does not, which costs it a page fault for every 4 KiB of a buffer."""
    if like.device.type == "cpu" and like.dtype == torch.float32 and np.prod(shape) >= _HUGE_PAGE_ELEMENTS:
        return torch.from_numpy(np.empty(shape, np.float32))
    return like.new_empty(shape)


def add_product(into: Tensor, left: Tensor, right: Tensor, beta: float = 1) -> Tensor:
    """into ← beta·into + left·right, with both operands in bfloat16 if one is.

    The result stays in float32, since in bfloat16 a logit near 50 would be off by up to 0.125.
    """
    if beta == 1 and not (left.numel() and right.numel()):  # A model without a shortcut has an empty codebook.
        return into
    if torch.bfloat16 not in (left.dtype, right.dtype):
        return into.addmm_(left, right, beta=beta)
    left, right = left.bfloat16(), right.bfloat16()
    if into.is_cuda:
        return torch.addmm(into, left, right, out_dtype=into.dtype, beta=beta, out=into)
    return into.addmm_(left.to(into.dtype), right.to(into.dtype), beta=beta)
