"""The vocabulary operations in blocks, in working memory that does not grow with the number of tokens.

A block is n tokens. On a CPU it is cut again into tiles of v vocabulary rows, which stay in the cache between a
product and its exponential. Logits are laid out [v, n], the layout in which the products are fastest.
E = exp(logits − max) is never normalised: 1/ΣE is folded into the small operands instead.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from langdit.model.products import add_product, large_empty
from langdit.model.vocabulary import Features, Precision, Regression, TokenLosses, Vocabulary

BLOCK_ELEMENTS = {"cpu": 80 * 2**20, "cuda": 640 * 2**20}
_MOST_BLOCK_TOKENS = {"cpu": 1024, "cuda": 8192}
_CPU_TILE_ROWS = 2048
_DRAW_ELEMENTS = 2**24
"""Logits that are in float64 at once."""
# Logits this far below the largest are raised to it: e^-60 is lost in any sum, and denormal numbers are slow.
_FLOOR = -60.0
_BELOW_ANY_LOGIT = -1e30


def block_tokens(device: torch.device, vocabulary_rows: int) -> int:
    kind = "cuda" if device.type == "cuda" else "cpu"
    fitting = max(BLOCK_ELEMENTS[kind] // vocabulary_rows, 1)
    return min(1 << (fitting.bit_length() - 1), _MOST_BLOCK_TOKENS[kind])


def _exponentiate(logits: Tensor, top: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """E [v, n] and ΣE [n]. The logits are overwritten."""
    exponentials = logits.sub_(top).clamp_min_(_FLOOR).exp_()
    return exponentials.to(dtype), exponentials.sum(0)


@cache
def _compiled_exponentiate() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_exponentiate)


class BlockedVocabulary(Vocabulary):
    def __init__(
        self,
        head: nn.Linear,
        codebook: Tensor,
        detach: bool,
        precision: Precision,
        block: int | None = None,
        tile: int | None = None,
    ) -> None:
        super().__init__(head, codebook, detach, precision)
        size = len(codebook)
        self.block = block or block_tokens(codebook.device, size)
        tile = tile or (size if codebook.is_cuda else _CPU_TILE_ROWS)
        self.tiles = [slice(start, min(start + tile, size)) for start in range(0, size, tile)]
        self.weight = head.weight.detach().to(torch.bfloat16 if precision.bfloat16_head else codebook.dtype)
        self.table = codebook.detach().to(torch.bfloat16 if precision.bfloat16_codebook else codebook.dtype)
        self.exponentiate = _compiled_exponentiate() if precision.compile else _exponentiate
        self._buffers: dict[str, Tensor] = {}

    def buffer(self, name: str, rows: slice, tokens: int) -> Tensor:
        """[v, n], in memory that is reused from block to block."""
        size = (rows.stop - rows.start) * tokens
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = large_empty(self.codebook, size)
        return self._buffers[name][:size].view(-1, tokens)

    def blocks(self, features: Features) -> Iterator[Features]:
        for hidden, query in zip(*(part.flatten(0, -2).split(self.block) for part in features), strict=True):
            yield Features(hidden, query)

    def fill(self, logits: Tensor, rows: slice, block: Features, temperature: float = 1.0) -> Tensor:
        logits.copy_(self.head.bias.detach()[rows, None])
        add_product(logits, self.weight[rows], block.hidden.T)
        add_product(logits, self.table[rows], block.query.T)
        return logits if temperature == 1 else logits.div_(temperature)

    def all_logits(self, block: Features) -> tuple[Tensor, Tensor]:
        """A block's logits for the whole vocabulary [V, n], and the largest of each token [n]."""
        logits = self.buffer("logits", slice(0, len(self.table)), len(block.hidden))
        return logits, torch.stack([self.fill(logits[rows], rows, block).amax(0) for rows in self.tiles]).amax(0)

    def _tiles_of(self, block: Features, temperature: float = 1.0) -> Iterator[tuple[slice, Tensor]]:
        for rows in self.tiles:
            yield rows, self.fill(self.buffer("logits", rows, len(block.hidden)), rows, block, temperature)

    def _block_posterior(self, block: Features, temperature: float, with_entropy: bool) -> tuple[Tensor, Tensor]:
        """Sums are kept relative to the largest logit so far, and scaled down whenever a tile holds a larger one."""
        mean = torch.zeros_like(block.query)
        top = mean.new_full((len(mean),), _BELOW_ANY_LOGIT)
        total, weighted = torch.zeros_like(top), torch.zeros_like(top)  # ΣE, and ΣE·(logits − max)
        for rows, logits in self._tiles_of(block, temperature):
            before, top = top, torch.maximum(top, logits.amax(0))
            shrink = (before - top).clamp_min(_FLOOR).exp()
            if with_entropy:
                shifted = logits.sub_(top).clamp_min_(_FLOOR)
                exponentials = torch.exp(shifted, out=self.buffer("scratch", rows, len(top)))
                weighted = shrink * (weighted + total * (before - top)) + shifted.mul_(exponentials).sum(0)
                tile_total = exponentials.sum(0)
            else:
                exponentials, tile_total = self.exponentiate(logits, top, self.table.dtype)
            total = shrink * total + tile_total
            add_product(mean.mul_(shrink[:, None]), exponentials.T, self.table[rows])
        return mean / total[:, None], total.log() - weighted / total

    def posterior_mean(self, features: Features, temperature: float = 1.0) -> Tensor:
        plain, means = super().posterior_mean, []
        for block in self.blocks(features):
            if torch.is_grad_enabled():  # Each block's logits are dropped, and computed again in the backward pass.
                means.append(checkpoint(plain, block, temperature, use_reentrant=False))
            else:
                means.append(self._block_posterior(block, temperature, with_entropy=False)[0])
        return torch.cat(means).view_as(features.query)

    @torch.no_grad()
    def posterior(self, features: Features, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        results = [self._block_posterior(block, temperature, with_entropy=True) for block in self.blocks(features)]
        mean, entropy = map(torch.cat, zip(*results, strict=True))
        return mean.view_as(features.query), entropy.view(features.query.shape[:-1])

    @torch.no_grad()
    def argmax(self, features: Features) -> Tensor:
        winners = []
        for block in self.blocks(features):
            best = [(logits.max(0), rows.start) for rows, logits in self._tiles_of(block)]
            winning_tile = torch.stack([found.values for found, _ in best]).argmax(0, keepdim=True)
            winners.append(torch.stack([found.indices + start for found, start in best]).gather(0, winning_tile)[0])
        return torch.cat(winners).view(features.query.shape[:-1])

    @torch.no_grad()
    def draw(self, features: Features, uniform: Tensor, temperature: float = 1.0) -> Tensor:
        pieces = zip(self.blocks(features), uniform.flatten().split(self.block), strict=True)
        return torch.cat([self._block_draw(*piece, temperature) for piece in pieces]).view_as(uniform)

    def _block_draw(self, block: Features, uniform: Tensor, temperature: float) -> Tensor:
        """One sweep for the total, and one to count the rows whose cumulative sum is within uniform·total."""
        logits, top = self.all_logits(block)
        pieces = logits.split(max(_DRAW_ELEMENTS // len(uniform), 1))

        def weights(piece: Tensor) -> Tensor:
            return piece.to(torch.float64, copy=True).sub_(top).div_(temperature).exp_()

        left = uniform * torch.stack([weights(piece).sum(0) for piece in pieces]).sum(0)
        tokens = torch.zeros_like(uniform, dtype=torch.int64)
        for piece in pieces:
            cumulative = weights(piece).cumsum_(0)
            tokens += (cumulative <= left).sum(0)
            left = left - cumulative[-1]
        return tokens.clamp_max(len(logits) - 1)

    def loss(
        self, features: Features, tokens: Tensor, weight: Tensor, regression: Regression | None = None
    ) -> TokenLosses:
        inputs = (*features, self.head.weight, self.head.bias, self.codebook, *(regression or (None, None, None)))
        apply: Callable[..., tuple[Tensor, Tensor, Tensor]] = _BlockedLoss.apply
        return TokenLosses(*apply(self, torch.is_grad_enabled(), tokens, weight, *inputs))


class _BlockedLoss(torch.autograd.Function):
    """Computes each block's gradients while its logits exist, so that no product is ever repeated."""

    @staticmethod
    def forward(
        ctx: Any,
        vocabulary: BlockedVocabulary,
        wants_gradients: bool,
        tokens: Tensor,
        weight: Tensor,
        hidden: Tensor,
        query: Tensor,
        head_weight: Tensor,
        head_bias: Tensor,
        codebook: Tensor,
        target: Tensor | None,
        error_weight: Tensor | None,
        frozen: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        def per_token(per_row: Tensor) -> Tensor:
            return per_row.to(hidden.dtype)[:, None].expand_as(tokens).flatten()

        regression = None
        if target is not None and error_weight is not None and frozen is not None:
            regression = Regression(target.flatten(0, 1), per_token(error_weight)[:, None], per_token(frozen)[:, None])
        sums = _LossSums(vocabulary, Features(hidden, query), tokens.flatten(), per_token(weight), regression)
        for start in range(0, tokens.numel(), vocabulary.block):
            sums.add_block(slice(start, start + vocabulary.block), wants_gradients)
        cross_entropy, error = sums.cross_entropy.view_as(tokens), sums.residual.square().sum(-1).view_as(tokens)
        total = (weight[:, None] * cross_entropy).sum()
        regression_gradients: tuple[Tensor | None, ...] = (None, None)
        if regression is not None:
            cross_entropy *= weight[:, None] != 0
            total = total + (regression.weight * error.view(-1, 1)).sum()
            regression_gradients = (-2 * regression.weight * sums.residual).view_as(query), error.sum(-1)
        own = sums.hidden_gradient.view_as(hidden), sums.query_gradient.view_as(query)
        ctx.gradients = (*own, *map(sums.shared.get, ("weight", "bias", "codebook")), *regression_gradients)
        ctx.mark_non_differentiable(cross_entropy, error)
        return total, cross_entropy, error

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # With no other owner, autograd takes them over instead of copying.
        scaled = (None if gradient is None else gradient.mul_(incoming[0]) for gradient in gradients)
        return None, None, None, None, *scaled, None


class _LossSums:
    """The loss's values and gradients over flattened tokens, filled in block by block."""

    def __init__(
        self,
        vocabulary: BlockedVocabulary,
        features: Features,
        tokens: Tensor,
        weight: Tensor,
        regression: Regression | None,
    ) -> None:
        self._vocabulary, self._tokens, self._weight, self._regression = vocabulary, tokens, weight, regression
        self._hidden, self._query = (part.flatten(0, 1) for part in features)
        self.cross_entropy = torch.empty_like(weight)
        self.residual = torch.zeros_like(self._query)
        self.hidden_gradient, self.query_gradient = torch.zeros_like(self._hidden), torch.zeros_like(self._query)
        self.shared: dict[str, Tensor] = {}

    def _accumulate(self, name: str, rows: slice, by_row: Tensor, operand: Tensor) -> None:
        """shared[name][rows] += by_row·operand, where the operand is [n, k] or [n]."""
        if name not in self.shared:
            self.shared[name] = large_empty(self._hidden, len(self._vocabulary.table), *operand.shape[1:]).zero_()
        add_product(self.shared[name][rows].view(len(by_row), -1), by_row, operand.view(len(operand), -1))

    def add_block(self, place: slice, wants_gradients: bool) -> None:
        vocabulary, regression, table = self._vocabulary, self._regression, self._vocabulary.table
        block, tokens = Features(self._hidden[place], self._query[place]), self._tokens[place]
        # Gradients need the whole sum ΣE first, so this block's logits are kept for all of the vocabulary.
        logits, top = vocabulary.all_logits(block)
        picked = logits.gather(0, tokens[None])[0] - top
        tiles, total, mean = [], torch.zeros_like(top), torch.zeros_like(block.query)
        for rows in vocabulary.tiles:
            exponentials, tile_total = vocabulary.exponentiate(logits[rows], top, table.dtype)
            tiles.append(exponentials)
            total += tile_total
            if regression is not None:
                add_product(mean, exponentials.T, table[rows])
        self.cross_entropy[place] = total.log() - picked
        if regression is not None:
            mean /= total[:, None]
            self.residual[place] = mean - regression.target[place]
        if wants_gradients:
            self._add_gradients(place, tiles, total, picked.exp(), mean)

    def _add_gradients(self, place: slice, tiles: list[Tensor], total: Tensor, picked: Tensor, mean: Tensor) -> None:
        """∂/∂logits = p·(weight + g·C − g·x̂) − weight·one-hot, with g = ∂/∂x̂. A tile holds that over `scale`."""
        vocabulary, regression, table = self._vocabulary, self._regression, self._vocabulary.table
        tokens, weight = self._tokens[place], self._weight[place]
        if regression is None:
            scale = codebook_scale = (weight / total)[:, None]
        else:
            scale = 1 / total[:, None]
            codebook_scale = scale * (1 - regression.frozen[place])
            pull = 2 * regression.weight[place] * self.residual[place]
            offset, scaled_pull = weight - (pull * mean).sum(-1), pull * codebook_scale
        scaled_hidden, scaled_query = self._hidden[place] * scale, self._query[place] * codebook_scale
        for rows, gradient in zip(vocabulary.tiles, tiles, strict=True):
            index = (tokens - rows.start).clamp(0, len(gradient) - 1)[None]
            inside = index + rows.start == tokens
            if regression is None:
                # The difference is taken in float32, since it nearly cancels for a token that is well predicted.
                at_token = torch.where(inside, (picked - total).to(gradient.dtype), gradient.gather(0, index))
                gradient.scatter_(0, index, at_token)
            else:
                self._accumulate("codebook", rows, gradient, scaled_pull)
                factor = add_product(vocabulary.buffer("scratch", rows, len(tokens)).copy_(offset), table[rows], pull.T)
                gradient = factor.mul_(gradient).scatter_add_(0, index, -weight * total * inside).to(table.dtype)
            add_product(self.query_gradient[place], gradient.T, table[rows])
            if not vocabulary.detach:
                self._accumulate("codebook", rows, gradient, scaled_query)
            gradient = gradient.to(vocabulary.weight.dtype)
            add_product(self.hidden_gradient[place], gradient.T, vocabulary.weight[rows])
            self._accumulate("weight", rows, gradient, scaled_hidden)
            self._accumulate("bias", rows, gradient, scale[:, 0])
        self.hidden_gradient[place] *= scale
        self.query_gradient[place] *= scale
