"""A block's whole logits under ordinary autograd, with one gradient of the head and the codebook for all blocks."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from langdit.model.buffers import large_empty
from langdit.model.head.logit_table import LogitTable
from langdit.model.products import add_product, product


class _BlockLogits(torch.autograd.Function):
    """Autograd alone would make a [V, d] gradient for each block, and then add it up.

    Here each block hands the weights on to the next. So their gradient comes back along that chain, and each block
    adds to it in place.
    """

    @staticmethod
    def forward(ctx: Any, table: LogitTable, operand: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.table = table
        ctx.operand = operand.detach()
        ctx.set_materialize_grads(False)
        logits = table.tile_logits(operand, slice(None), table.bias)
        handed_on = [weight.detach() for weight in weights]
        needs = zip(handed_on, ctx.needs_input_grad[2:], strict=True)
        ctx.mark_non_differentiable(*(weight for weight, needed in needs if not needed))
        # Detached, it is no view, so the caller may change it in place.
        return logits[:, : table.size].contiguous().detach(), *handed_on

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        gradient, *sums = incoming
        if gradient is None:
            return None, None, *sums
        table = ctx.table
        operand = ctx.operand
        padding = len(table.bias) - table.size
        padded = functional.pad(gradient, (0, padding)) if padding else gradient
        operand_gradient = torch.cat([product(padded, matrix) for _, matrix in table.parts], 1)

        def added(total: Tensor | None, right: Tensor) -> Tensor:
            if total is None:
                total = large_empty(operand, table.size, right.shape[1]).zero_()
            return add_product(total, padded.to(right.dtype)[:, : table.size].T, right)

        of_weight, of_bias, of_codebook = sums
        needs_weight, needs_bias, needs_codebook = ctx.needs_input_grad[2:]
        if needs_weight:
            of_weight = added(of_weight, operand[:, : table.width].to(table.weight.dtype))
        if needs_bias:
            of_bias = gradient.sum(0) if of_bias is None else of_bias + gradient.sum(0)
        if needs_codebook:
            of_codebook = added(of_codebook, operand[:, table.width :].to(table.codebook.dtype))
        return None, operand_gradient, of_weight, of_bias, of_codebook


def block_logits(table: LogitTable, operand: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """Returns an operand's logits [n, V], followed by the weights that the next block must be given.

    `weights` are the head's matrix, its bias and the codebook. They get the gradients, and `table` has their values.
    """
    outputs: tuple[Tensor, ...] = _BlockLogits.apply(table, operand, *weights)  # type: ignore[no-untyped-call]
    return outputs
