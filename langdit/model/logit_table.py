"""The head and the codebook as one table, and the softmax over it for a block of n tokens.

On a CPU a block is cut again into tiles of v vocabulary rows, which stay in the cache between a product and its
exponential. E = exp(logits − max) is never normalised: 1/ΣE is folded into the small operands instead.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from langdit.model.products import add_product, large_empty
from langdit.model.vocabulary import Precision

_CPU_TILE_ROWS = 1024
# Logits this far below the largest are raised to it: e^-60 is lost in any sum, and denormal numbers are slow.
_FLOOR = -60.0
_BELOW_ANY_LOGIT = -1e30

_Exponentials = tuple[Tensor, Tensor, Tensor, Tensor | None]


def _exponentiate(logits: Tensor, bias: Tensor, least: Tensor, dtype: torch.dtype, with_entropy: bool) -> _Exponentials:
    """E [n, v]; then the max, which is at least `least`, ΣE and ΣE·ln E, each [n, 1]. The logits are overwritten."""
    top = torch.maximum(least, logits.add_(bias).amax(1, keepdim=True))
    shifted = logits.sub_(top).clamp_min_(_FLOOR)
    exponentials = shifted.exp() if with_entropy else shifted.exp_()
    weighted = shifted.mul_(exponentials).sum(1, keepdim=True) if with_entropy else None
    return exponentials.to(dtype), top, exponentials.sum(1, keepdim=True), weighted


@cache
def _compiled_exponentiate() -> Callable[..., _Exponentials]:
    """One kernel. The compiler never makes the copy, which spares it writing the logits back."""
    return torch.compile(lambda logits, *rest: _exponentiate(logits.clone(), *rest))


def place_in(rows: slice, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's column in a tile, and whether it is in that tile at all."""
    column = (tokens - rows.start).clamp(0, rows.stop - rows.start - 1)
    return column, column + rows.start == tokens


class Softmax(NamedTuple):
    """Of one block. What was not asked for is zero, or empty."""

    total: Tensor
    """ΣE, [n, 1]"""
    mean: Tensor
    """x̂, [n, e]"""
    weighted: Tensor
    """ΣE·ln E, [n, 1]"""
    picked: Tensor
    """ln E at the given tokens, [n, 1]"""
    tiles: list[Tensor]
    """E, [n, v] each"""


class LogitTable:
    """logits = operand·[W | C]ᵀ + b, where an operand is [hidden | query]. Rows of padding have no probability."""

    parts: list[tuple[slice, Tensor]]
    """An operand's columns, and the matrix that they multiply: one for each precision."""

    def __init__(self, head: nn.Linear, codebook: Tensor, precision: Precision, tile: int | None) -> None:
        self.size, self.width = head.weight.shape
        self.row_multiple = 64 if codebook.is_cuda else 16
        """Fast products need aligned rows, and GPT-2 has 50,257."""
        padded = math.ceil(self.size / self.row_multiple) * self.row_multiple
        self.bias = functional.pad(head.bias.detach(), (0, padded - self.size), value=_BELOW_ANY_LOGIT)
        of_head, of_codebook = slice(0, self.width), slice(self.width, None)
        if precision.bfloat16_head == precision.bfloat16_codebook:
            joined = self._side_by_side(precision.bfloat16_head, head.weight, codebook)
            self.weight, self.codebook = joined[:, of_head], joined[:, of_codebook]
            self.parts = [(slice(None), joined)]
        else:
            self.weight = self._side_by_side(precision.bfloat16_head, head.weight)
            self.codebook = self._side_by_side(precision.bfloat16_codebook, codebook)
            self.parts = [(of_head, self.weight), (of_codebook, self.codebook)]
        tile = tile or (padded if codebook.is_cuda else _CPU_TILE_ROWS)
        self.tiles = [slice(start, min(start + tile, padded)) for start in range(0, padded, tile)]
        self._exponentiate = _compiled_exponentiate() if precision.compile else _exponentiate
        self._buffers: dict[str, Tensor] = {}

    def _side_by_side(self, bfloat16: bool, *matrices: Tensor) -> Tensor:
        widths = [matrix.shape[1] for matrix in matrices]
        table = large_empty(self.bias[:0].bfloat16() if bfloat16 else self.bias, len(self.bias), sum(widths))
        table[self.size :] = 0
        for columns, matrix in zip(table[: self.size].split(widths, 1), matrices, strict=True):
            columns.copy_(matrix.detach())
        return table

    def buffer(self, name: str, tokens: int, rows: slice, kept: bool = False) -> Tensor:
        """[n, v], in memory that is reused from block to block. Tiles that are `kept` do not overlap."""
        count = rows.stop - rows.start
        if self.bias.is_cuda:  # Its allocator reuses memory by itself.
            return self.bias.new_empty(tokens, count)
        size, start = tokens * (len(self.bias) if kept else count), tokens * rows.start if kept else 0
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = large_empty(self.bias, size)
        return self._buffers[name][start : start + tokens * count].view(tokens, count)

    def products(self, operand: Tensor, rows: slice, kept: bool = False) -> Tensor:
        """The logits without their bias, which costs nothing in the pass that reads them next."""
        logits = self.buffer("logits", len(operand), rows, kept)
        for index, (columns, matrix) in enumerate(self.parts):
            add_product(logits, operand[:, columns], matrix[rows].T, beta=min(index, 1))
        return logits

    def softmax(
        self,
        operand: Tensor,
        temperature: float = 1.0,
        *,
        tokens: Tensor | None = None,
        with_mean: bool = False,
        with_entropy: bool = False,
        with_tiles: bool = False,
    ) -> Softmax:
        """Sums are kept relative to the largest logit so far, and scaled down whenever a tile holds a larger one."""
        operand, bias = (operand, self.bias) if temperature == 1 else (operand / temperature, self.bias / temperature)
        top, mean = operand.new_full((len(operand), 1), _BELOW_ANY_LOGIT), torch.zeros_like(operand[:, self.width :])
        total, weighted, picked = operand.new_zeros(3, len(operand), 1)
        kept = []
        for rows in self.tiles:
            before, logits = top, self.products(operand, rows, with_tiles)
            if tokens is not None:
                column, inside = place_in(rows, tokens)
                picked = torch.where(inside, logits.gather(1, column), picked)
            tile, top, tile_total, tile_weighted = self._exponentiate(
                logits, bias[rows], before, self.codebook.dtype, with_entropy
            )
            if rows.start:
                shrink = _shrinkage(before, top)
                weighted = shrink * (weighted + total * (before - top)) if with_entropy else weighted
                total, mean = shrink * total, mean.mul_(shrink) if with_mean else mean
            total, weighted = total + tile_total, weighted if tile_weighted is None else weighted + tile_weighted
            if with_mean:
                add_product(mean, tile, self.codebook[rows])
            if with_tiles:
                kept.append((tile, top))
        for tile, its_top in kept[:-1]:
            tile.mul_(_shrinkage(its_top, top)).clamp_min_(math.exp(_FLOOR))
        picked = picked if tokens is None else picked + bias[tokens] - top
        return Softmax(total, mean / total if with_mean else mean, weighted, picked, [tile for tile, _ in kept])


def _shrinkage(before: Tensor, top: Tensor) -> Tensor:
    return (before - top).clamp_min(_FLOOR).exp()
