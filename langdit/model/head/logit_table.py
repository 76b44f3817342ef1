"""The head and the codebook as one table, and the softmax over it for a block of n tokens.

On a CPU a block is cut again into tiles of v vocabulary rows, which stay in the cache between a product and its
exponential. E = exp(logits − max) is never normalised: 1/ΣE is folded into the small operands instead.
Logits are taken in bits, since on AMD processors torch's exp2 is three times as fast as its exp.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from langdit.model.buffers import is_large, large_empty
from langdit.model.head.vocabulary import Precision
from langdit.model.products import add_product, product

_CPU_TILE_ROWS = 1008
"""No power of two: a tile's columns would then share a few lines of the cache."""
_CACHED_LOGITS = 2**19
_NATS_PER_BIT = math.log(2)
# Logits this many bits below the largest are raised to it: 2^-86 is lost in any sum, and denormal numbers are slow.
_FLOOR = -86.0
_BELOW_ANY_LOGIT = -1e30

_Exponentials = tuple[Tensor, Tensor, Tensor, Tensor | None]


def _exponentiate(
    logits: Tensor, least: Tensor | None, dtype: torch.dtype, with_entropy: bool, out: Tensor | None = None
) -> _Exponentials:
    """Returns E [n, v], and the max (at least `least`), ΣE and ΣE·log₂ E, each [n, 1]. It overwrites the logits."""
    top = logits.amax(1, keepdim=True)
    if least is not None:
        top = torch.maximum(least, top)
    shifted = logits.sub_(top) if out is None else torch.sub(logits, top, out=out)
    shifted.clamp_min_(_FLOOR)
    exponentials = shifted.exp2() if with_entropy else shifted.exp2_()
    weighted = shifted.mul_(exponentials).sum(1, keepdim=True) if with_entropy else None
    return exponentials.to(dtype), top, exponentials.sum(1, keepdim=True), weighted


@cache
def _compiled_exponentiate() -> Callable[..., _Exponentials]:
    """One kernel, which also adds the bias. The compiler never writes that sum to memory."""
    return torch.compile(lambda logits, bias, *rest: _exponentiate(logits + bias, *rest))


def place_in(rows: slice, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's column in a tile, and whether it is in that tile at all."""
    column = (tokens - rows.start).clamp(0, rows.stop - rows.start - 1)
    return column, column + rows.start == tokens


class Softmax(NamedTuple):
    """The sums of one block's softmax. What was not asked for is empty."""

    total: Tensor
    """ΣE, [n, 1]"""
    mean: Tensor
    """x̂, [n, e]"""
    entropy: Tensor
    """In nats, [n, 1]"""
    picked: Tensor
    """E at the given tokens, [n, 1]"""
    cross_entropy: Tensor
    """At the given tokens, in nats, [n, 1]"""
    tiles: list[Tensor]
    """E, [n, v] each"""


class LogitTable:
    """The head and the codebook side by side: logits = operand·[W | C]ᵀ + b, where an operand is [hidden | query].

    Rows of padding have no probability.
    """

    parts: list[tuple[slice, Tensor]]
    """An operand's columns, and the matrix that they multiply. Head and codebook are one where they can be."""

    def __init__(self, head: nn.Linear, codebook: Tensor, precision: Precision, tile: int | None) -> None:
        self.size, self.width = head.weight.shape
        # Copying a large table would cost a CPU much memory, and gain it little.
        in_place = is_large(head.weight, self.size, self.width) and precision == Precision()
        row_multiple = 64 if codebook.is_cuda else 16  # Fast products need aligned rows, and GPT-2 has 50,257.
        padded = self.size if in_place else math.ceil(self.size / row_multiple) * row_multiple
        bias = head.weight.new_zeros(self.size) if head.bias is None else head.bias.detach()
        self.bias = functional.pad(bias, (0, padded - self.size), value=_BELOW_ANY_LOGIT)
        of_head = slice(0, self.width)
        of_codebook = slice(self.width, None)
        if in_place:
            self.weight = head.weight.detach()
            self.codebook = codebook.detach()
            self.parts = [(of_head, self.weight), (of_codebook, self.codebook)]
        elif precision.bfloat16_head == precision.bfloat16_codebook:
            joined = self._side_by_side(precision.bfloat16_head, head.weight, codebook)
            self.weight = joined[:, of_head]
            self.codebook = joined[:, of_codebook]
            self.parts = [(slice(None), joined)]
        else:
            self.weight = self._side_by_side(precision.bfloat16_head, head.weight)
            self.codebook = self._side_by_side(precision.bfloat16_codebook, codebook)
            self.parts = [(of_head, self.weight), (of_codebook, self.codebook)]
        tile = tile or (_CPU_TILE_ROWS if codebook.is_cpu else padded)
        self.tiles = [slice(start, min(start + tile, padded)) for start in range(0, padded, tile)]
        self._compiled = precision.compile
        self._buffers: dict[str, Tensor] = {}

    def _side_by_side(self, bfloat16: bool, *matrices: Tensor) -> Tensor:
        widths = [matrix.shape[1] for matrix in matrices]
        like = self.bias[:0].bfloat16() if bfloat16 else self.bias
        table = large_empty(like, len(self.bias), sum(widths))
        table[self.size :] = 0
        for columns, matrix in zip(table[: self.size].split(widths, 1), matrices, strict=True):
            columns.copy_(matrix.detach())
        return table

    def buffer(self, name: str, tokens: int, rows: slice, kept: bool = False) -> Tensor:
        """Returns [n, v] of memory that is reused from block to block. Tiles that are `kept` do not overlap."""
        count = rows.stop - rows.start
        if self.bias.is_cuda:  # Its allocator reuses memory by itself.
            return self.bias.new_empty(tokens, count)
        columns = len(self.bias) if kept else count
        start = tokens * rows.start if kept else 0
        if name not in self._buffers or len(self._buffers[name]) < tokens * columns:
            self._buffers.pop(name, None)
            # Rounded up, so that a masked model's steps, whose token counts vary, can share one buffer.
            self._buffers[name] = large_empty(self.bias, columns << (tokens - 1).bit_length())
        return self._buffers[name][start : start + tokens * count].view(tokens, count)

    def tile_logits(self, operand: Tensor, rows: slice, bias: Tensor | None) -> Tensor:
        """Returns a block's logits for one tile of vocabulary rows, [n, v]."""
        (columns, matrix), *others = self.parts
        logits = product(operand[:, columns], matrix[rows].T, bias)
        for columns, matrix in others:
            add_product(logits, operand[:, columns], matrix[rows].T)
        return logits

    def draw(self, operand: Tensor, uniform: Tensor, temperature: float) -> Tensor:
        """Returns the tokens [n] at which the cumulative probability passes `uniform` [n, 1].

        It finds a group of about √V tokens first, and then the token in it. Only the cumulative sums are in float64.
        A weight keeps its relative precision in float32 however small it is, so no tail is cut off.
        """
        group_size = 1 << self.size.bit_length() // 2
        padded = math.ceil(len(self.bias) / group_size) * group_size
        # A row for each token of the vocabulary, so that threads share out the head even when n is small.
        weights = self.buffer("logits", len(operand), slice(0, padded)).view(padded, len(operand))
        weights[len(self.bias) :] = _BELOW_ANY_LOGIT
        at_once = group_size * math.ceil(_CACHED_LOGITS / (group_size * len(operand))) if weights.is_cpu else padded
        scale = temperature * _NATS_PER_BIT
        tops = []
        sums = []
        for start in range(0, padded, at_once):
            rows = slice(start, min(start + at_once, len(self.bias)))
            for index, (columns, matrix) in enumerate(self.parts):
                add_product(weights[rows], matrix[rows], operand[:, columns].T, beta=min(index, 1))
            weights[rows].add_(self.bias[rows, None])
            groups = weights[start : start + at_once].unflatten(0, (-1, group_size))
            tops.append(groups.amax(1).clamp_min(_BELOW_ANY_LOGIT))  # A bias of −∞ may ban a whole group.
            sums.append(groups.sub_(tops[-1][:, None]).div_(scale).clamp_min_(_FLOOR).exp2_().sum(1))
        top = torch.cat(tops).double()
        group, rest = _invert_cumulative((torch.cat(sums) * ((top - top.amax(0)) / scale).exp2()).T, uniform)
        members = group * group_size + torch.arange(group_size, device=group.device)
        member, _ = _invert_cumulative(weights.T.gather(1, members), rest)
        return members.gather(1, member)[:, 0].clamp_max(self.size - 1)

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
        """Computes a block's softmax, tile by tile.

        Sums are kept relative to the largest logit so far, and scaled down whenever a tile holds a larger one.
        """
        operand = operand / (temperature * _NATS_PER_BIT)
        bias = self.bias / (temperature * _NATS_PER_BIT)
        top: Tensor | None = None
        kept = []
        candidates = []
        mean = weighted = entropy = picked = cross_entropy = operand.new_empty(0)
        column = None if tokens is None else tokens % self.tiles[0].stop
        for rows in self.tiles:
            before = top
            logits = self.tile_logits(operand, rows, None if self._compiled else bias[rows])
            if column is not None:
                candidates.append(logits.gather(1, column.clamp_max(logits.shape[1] - 1)))
            if self._compiled:
                found = _compiled_exponentiate()(logits, bias[rows], before, self.codebook.dtype, with_entropy)
            else:
                out = None
                if with_tiles and len(self.tiles) > 1:
                    out = self.buffer("logits", len(operand), rows, kept=True)
                found = _exponentiate(logits, before, self.codebook.dtype, with_entropy, out)
            tile, top, tile_total, tile_weighted = found
            if before is None:
                total = tile_total
                if tile_weighted is not None:
                    weighted = tile_weighted
                if with_mean:
                    mean = product(tile, self.codebook[rows])
            else:
                shrink = _shrinkage(before, top)
                if tile_weighted is not None:
                    weighted = shrink * (weighted + total * (before - top)) + tile_weighted
                total = torch.addcmul(tile_total, shrink, total)
                if with_mean:
                    add_product(mean.mul_(shrink), tile, self.codebook[rows])
            if with_tiles:
                kept.append((tile, top))
        assert top is not None
        for tile, its_top in kept[:-1]:
            tile.mul_(_shrinkage(its_top, top)).clamp_min_(2**_FLOOR)
        if with_entropy:
            entropy = (total.log2() - weighted / total) * _NATS_PER_BIT
        if tokens is not None:
            logit = torch.cat(candidates, 1).gather(1, tokens // self.tiles[0].stop)
            shifted = (logit + bias[tokens] if self._compiled else logit) - top
            picked = shifted.exp2()
            cross_entropy = (total.log2() - shifted) * _NATS_PER_BIT
        if with_mean:
            mean.div_(total)
        return Softmax(total, mean, entropy, picked, cross_entropy, [tile for tile, _ in kept])


def _shrinkage(before: Tensor, top: Tensor) -> Tensor:
    return (before - top).clamp_min(_FLOOR).exp2()


def _invert_cumulative(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the column [n, 1] whose share of [0, 1) holds `uniform`, and how far into that share it lies."""
    weights = weights.double()
    cumulative = weights.cumsum(1)
    target = uniform * cumulative[:, -1:]
    column = (cumulative[:, :-1] <= target).sum(1, keepdim=True)
    return column, 1 - (cumulative.gather(1, column) - target) / weights.gather(1, column)
