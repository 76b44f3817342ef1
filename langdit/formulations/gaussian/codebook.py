"""A codebook whose rows have a fixed norm."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from langdit.model.buffers import large_empty


class _NormaliseRows(torch.autograd.Function):
    """Autograd's own version makes five [V, e] temporaries in the backward pass; this makes one."""

    @staticmethod
    def forward(ctx: Any, embedding: Tensor, norm: float) -> Tensor:
        factor = norm / embedding.norm(dim=-1, keepdim=True)
        codebook = torch.mul(embedding, factor, out=large_empty(embedding, *embedding.shape))
        ctx.save_for_backward(codebook, factor)
        ctx.norm = norm
        return codebook

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, None]:
        # ∂/∂E = factor·(g − C·(g·C)/norm²)
        codebook, factor = ctx.saved_tensors
        scratch = torch.mul(incoming[0], codebook, out=large_empty(codebook, *codebook.shape))
        radial = scratch.sum(-1, keepdim=True) / ctx.norm**2
        return torch.addcmul(incoming[0], codebook, radial, value=-1, out=scratch).mul_(factor), None


def normalise_rows(embedding: Tensor, norm: float) -> Tensor:
    """Scales each row of E to the given norm: C = norm·E/‖E‖."""
    codebook: Tensor = _NormaliseRows.apply(embedding, norm)  # type: ignore[no-untyped-call]
    return codebook
