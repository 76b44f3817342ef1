"""The loss, with each block's gradients computed while its logits exist, so that no product is ever repeated."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from langdit.model.buffers import large_empty
from langdit.model.head.logit_table import LogitTable, Softmax, place_in
from langdit.model.head.vocabulary import Features, Regression, TokenLosses, Vocabulary
from langdit.model.products import add_product


def _scaled(operand: Tensor, scale: Tensor) -> Tensor:
    """Returns operand·scale. On a CPU it is laid out by columns, which spares every tile's product a copy."""
    scaled = operand * scale
    return scaled.T.contiguous().T if scaled.is_cpu else scaled


class _LossSums:
    """The loss's values and gradients over flattened tokens, filled in block by block. Weights are [tokens, 1]."""

    def __init__(
        self,
        table: LogitTable,
        detach: bool,
        operand: Tensor,
        tokens: Tensor,
        weight: Tensor,
        regression: Regression | None,
    ) -> None:
        self._table = table
        self._detach = detach
        self._operand = operand
        self._tokens = tokens
        self._weight = weight
        self._regression = regression
        self.cross_entropy = torch.empty_like(weight)
        residual_width = 0 if regression is None else table.codebook.shape[1]
        self.residual = torch.zeros_like(operand[:, :residual_width])
        self.operand_gradient = torch.zeros_like(operand)
        self._shared: dict[str, Tensor] = {}

    def shared_gradient(self, name: str) -> Tensor | None:
        # Autograd adds in place to a whole tensor, but not to a view of one. Detached, it is no view.
        return self._shared[name][: self._table.size].detach() if name in self._shared else None

    def _accumulate(self, name: str, rows: slice, tile: Tensor, operand: Tensor) -> None:
        """shared[name][rows] += tileᵀ·operand, where the operand is [n, k] or [n]."""
        if name not in self._shared:
            self._shared[name] = large_empty(operand, len(self._table.bias), *operand.shape[1:]).zero_()
        add_product(self._shared[name][rows].view(tile.shape[1], -1), tile.T, operand.view(len(operand), -1))

    def add_block(self, place: slice, wants_gradients: bool) -> None:
        regression = self._regression
        # Gradients need the whole sum ΣE first, so this block's tiles are all kept.
        softmax = self._table.softmax(
            self._operand[place],
            tokens=self._tokens[place],
            with_mean=regression is not None,
            with_tiles=wants_gradients,
        )
        self.cross_entropy[place] = softmax.cross_entropy
        if regression is not None:
            self.residual[place] = softmax.mean - regression.target[place]
        if wants_gradients:
            self._add_gradients(place, softmax)

    def _add_gradients(self, place: slice, softmax: Softmax) -> None:
        """∂/∂logits = p·(weight + g·C − g·x̂) − weight·one-hot, with g = ∂/∂x̂. A tile holds that over `scale`."""
        table = self._table
        regression = self._regression
        total = softmax.total
        tokens = self._tokens[place]
        weight = self._weight[place]
        if regression is None:
            scale = codebook_scale = weight / total
            # The difference is taken in float32, since it nearly cancels for a token that is well predicted.
            at_token = (softmax.picked - total).to(table.codebook.dtype)
        else:
            scale = 1 / total
            codebook_scale = scale * (1 - regression.frozen[place])
            pull = 2 * regression.weight[place] * self.residual[place]
            offset = weight - (pull * softmax.mean).sum(1, keepdim=True)
            scaled_pull = pull * codebook_scale
        hidden = self._operand[place, : table.width]
        query = self._operand[place, table.width :]
        scaled_hidden = _scaled(hidden, scale)
        scaled_query = None if self._detach else _scaled(query, codebook_scale)
        for rows, gradient in zip(table.tiles, softmax.tiles, strict=True):
            column, inside = place_in(rows, tokens)
            if regression is None:
                gradient.scatter_(1, column, torch.where(inside, at_token, gradient.gather(1, column)))
            else:
                self._accumulate("codebook", rows, gradient, scaled_pull)
                factor = table.buffer("factor", len(tokens), rows).copy_(offset)
                add_product(factor, pull, table.codebook[rows].T).mul_(gradient)
                gradient = factor.scatter_add_(1, column, -weight * total * inside).to(table.codebook.dtype)
            for_head = gradient.to(table.weight.dtype)
            for columns, matrix in table.parts:
                left = for_head if matrix.dtype == for_head.dtype else gradient
                add_product(self.operand_gradient[place, columns], left, matrix[rows])
            self._accumulate("weight", rows, for_head, scaled_hidden)
            self._accumulate("bias", rows, for_head, scale[:, 0])
            if scaled_query is not None:
                self._accumulate("codebook", rows, gradient, scaled_query)
        self.operand_gradient[place] *= scale


class _BlockedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        table: LogitTable,
        block: int,
        detach: bool,
        wants_gradients: bool,
        tokens: Tensor,
        weight: Tensor,
        operand: Tensor,
        head_weight: Tensor,
        head_bias: Tensor | None,
        codebook: Tensor,
        target: Tensor | None,
        error_weight: Tensor | None,
        frozen: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        def per_token(per_row: Tensor) -> Tensor:
            return per_row.to(operand.dtype)[:, None].expand_as(tokens).reshape(-1, 1)

        regression = None
        if target is not None and error_weight is not None and frozen is not None:
            regression = Regression(target.flatten(0, 1), per_token(error_weight), per_token(frozen))
        sums = _LossSums(table, detach, operand.flatten(0, 1), tokens.reshape(-1, 1), per_token(weight), regression)
        for start in range(0, tokens.numel(), block):
            sums.add_block(slice(start, start + block), wants_gradients)
        cross_entropy = sums.cross_entropy.view_as(tokens)
        error = sums.residual.square().sum(-1).view_as(tokens)
        total = (weight[:, None] * cross_entropy).sum()
        weight_gradient = cross_entropy.sum(-1) if weight.requires_grad else None
        regression_gradients: tuple[Tensor | None, ...] = (None, None)
        if regression is not None:
            if not weight.requires_grad:
                cross_entropy *= weight[:, None] != 0
            total = total + (regression.weight * error.view(-1, 1)).sum()
            regression_gradients = (-2 * regression.weight * sums.residual).unflatten(0, tokens.shape), error.sum(-1)
        bias_gradient = None if head_bias is None else sums.shared_gradient("bias")
        shared = sums.shared_gradient("weight"), bias_gradient, sums.shared_gradient("codebook")
        ctx.gradients = (weight_gradient, sums.operand_gradient.view_as(operand), *shared, *regression_gradients)
        ctx.mark_non_differentiable(cross_entropy, error)
        return total, cross_entropy, error

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # With no other owner, autograd takes them over instead of copying.
        scaled = (None if gradient is None else gradient.mul_(incoming[0]) for gradient in gradients)
        return None, None, None, None, None, *scaled, None


def blocked_loss(
    vocabulary: Vocabulary,
    table: LogitTable,
    block: int,
    features: Features,
    tokens: Tensor,
    weight: Tensor,
    regression: Regression | None,
) -> TokenLosses:
    """Computes `Vocabulary.loss` for `block` tokens at a time. The result can be differentiated once."""
    fixed = (table, block, vocabulary.detach, torch.is_grad_enabled(), tokens)
    learned = (weight, torch.cat(features, -1), vocabulary.head.weight, vocabulary.head.bias, vocabulary.codebook)
    regression_inputs = regression or (None, None, None)
    apply: Callable[..., tuple[Tensor, Tensor, Tensor]] = _BlockedLoss.apply
    return TokenLosses(*apply(*fixed, *learned, *regression_inputs))
