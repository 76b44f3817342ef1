"""The vocabulary operations, a block of tokens at a time, in working memory that does not grow with the tokens.

Within a block, E = exp(logits − max) is never normalised: 1/ΣE is folded into the small operands instead.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from langdit.model.vocabulary import Features, Precision, Regression, TokenLosses, Vocabulary

BLOCK_ELEMENTS = {"cpu": 40 * 2**20, "cuda": 640 * 2**20}
_MOST_BLOCK_TOKENS = {"cpu": 512, "cuda": 8192}
# Logits this far below the largest are raised to it: e^-60 is lost in any sum, and denormal numbers are slow.
_FLOOR = -60.0


def block_tokens(device: torch.device, vocabulary_rows: int) -> int:
    kind = "cuda" if device.type == "cuda" else "cpu"
    fitting = max(BLOCK_ELEMENTS[kind] // vocabulary_rows, 1)
    return min(1 << (fitting.bit_length() - 1), _MOST_BLOCK_TOKENS[kind])


def _add_product(into: Tensor, left: Tensor, right: Tensor, beta: float = 1) -> Tensor:
    """into ← beta·into + left·right. bfloat16 operands still give float32, since logits near 50 would lose 0.25."""
    left = left.to(right.dtype)
    if right.dtype == into.dtype:
        return into.addmm_(left, right, beta=beta)
    if into.is_cuda:
        return torch.addmm(into, left, right, out_dtype=into.dtype, beta=beta, out=into)
    return into.addmm_(left.to(into.dtype), right.to(into.dtype), beta=beta)


def _product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    return _add_product(like.new_empty(len(left), right.shape[1]), left, right, beta=0)


def _exponentiate(logits: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """E, the largest logit [n, 1] and ΣE [n, 1]. The logits are overwritten."""
    top = logits.amax(-1, keepdim=True)
    exponentials = logits.sub_(top).clamp_min_(_FLOOR).exp_()
    return exponentials.to(dtype), top, exponentials.sum(-1, keepdim=True)


@cache
def _compiled_exponentiate() -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    return torch.compile(_exponentiate)


class BlockedVocabulary(Vocabulary):
    def __init__(
        self, head: nn.Linear, codebook: Tensor, detach: bool, precision: Precision, block: int | None = None
    ) -> None:
        super().__init__(head, codebook, detach, precision)
        self.block = block or block_tokens(codebook.device, len(codebook))
        self.weight = head.weight.detach().to(torch.bfloat16 if precision.bfloat16_head else codebook.dtype)
        self.table = codebook.detach().to(torch.bfloat16 if precision.bfloat16_codebook else codebook.dtype)
        self.exponentiate = _compiled_exponentiate() if precision.compile else _exponentiate
        self._buffers: dict[int, Tensor] = {}

    def buffer(self, index: int, tokens: int) -> Tensor:
        """[tokens, V], reused from block to block: fresh memory of this size costs a page fault every 4 KiB."""
        if index not in self._buffers or len(self._buffers[index]) < tokens:
            self._buffers[index] = self.codebook.new_empty(tokens, len(self.codebook))
        return self._buffers[index][:tokens]

    def blocks(self, features: Features, temperature: float = 1.0) -> Iterator[tuple[slice, Tensor]]:
        """Each block's place among the flattened tokens, and its logits [n, V], which the caller may overwrite."""
        hidden, query = (part.detach().flatten(0, -2) / temperature for part in features)
        bias = self.head.bias.detach() / temperature
        for start in range(0, len(hidden), self.block):
            place = slice(start, start + self.block)
            logits = self.buffer(0, len(hidden[place])).copy_(bias)
            _add_product(logits, hidden[place], self.weight.T)
            yield place, _add_product(logits, query[place], self.table.T)

    def posterior_mean(self, features: Features, temperature: float = 1.0) -> Tensor:
        if torch.is_grad_enabled():
            # Each block's logits are dropped, and computed again in the backward pass.
            plain = super().posterior_mean
            pieces = zip(*(part.flatten(0, -2).split(self.block) for part in features), strict=True)
            means = [checkpoint(plain, Features(*piece), temperature, use_reentrant=False) for piece in pieces]
            return torch.cat(means).view_as(features.query)
        means = []
        for _, logits in self.blocks(features, temperature):
            exponentials, _, total = self.exponentiate(logits, self.table.dtype)
            means.append(_product(exponentials, self.table, total) / total)
        return torch.cat(means).view_as(features.query)

    @torch.no_grad()
    def posterior(self, features: Features, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        means, entropies = [], []
        for _, logits in self.blocks(features, temperature):
            shifted = logits.sub_(logits.amax(-1, keepdim=True)).clamp_min_(_FLOOR)
            exponentials = torch.exp(shifted, out=self.buffer(1, len(logits)))
            total = exponentials.sum(-1, keepdim=True)
            means.append(_product(exponentials, self.table, total) / total)
            # H = ln ΣE − Σ E·(logits − max)/ΣE
            entropies.append(total.log() - shifted.mul_(exponentials).sum(-1, keepdim=True) / total)
        return torch.cat(means).view_as(features.query), torch.cat(entropies).view(features.query.shape[:-1])

    @torch.no_grad()
    def argmax(self, features: Features) -> Tensor:
        return torch.cat([logits.argmax(-1) for _, logits in self.blocks(features)]).view(features.query.shape[:-1])

    def loss(
        self, features: Features, tokens: Tensor, weight: Tensor, regression: Regression | None = None
    ) -> TokenLosses:
        inputs = (*features, self.head.weight, self.head.bias, self.codebook, *(regression or (None, None, None)))
        return TokenLosses(*_BlockedLoss.apply(self, torch.is_grad_enabled(), tokens, weight, *inputs))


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
            return per_row.to(hidden.dtype)[:, None].expand_as(tokens).reshape(-1, 1)

        regression = None
        if target is not None and error_weight is not None and frozen is not None:
            regression = Regression(target.flatten(0, 1), per_token(error_weight), per_token(frozen))
        sums = _LossSums(vocabulary, Features(hidden, query), tokens, per_token(weight), regression, wants_gradients)
        for place, logits in vocabulary.blocks(Features(hidden, query)):
            sums.add_block(place, logits)
        cross_entropy, error = sums.cross_entropy.view_as(tokens), sums.residual.square().sum(-1).view_as(tokens)
        total = (weight[:, None] * cross_entropy).sum()
        regression_gradients: tuple[Tensor | None, ...] = (None, None)
        if regression is not None:
            cross_entropy *= weight[:, None] != 0
            total = total + (regression.weight * error.view(-1, 1)).sum()
            regression_gradients = (-2 * regression.weight * sums.residual).view_as(query), error.sum(-1)
        own = sums.hidden_gradient.view_as(hidden), sums.query_gradient.view_as(query)
        ctx.gradients = (
            *own,
            *(sums.shared.get(name) for name in ("weight", "bias", "codebook")),
            *regression_gradients,
        )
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
        wants_gradients: bool,
    ) -> None:
        self._vocabulary, self._regression, self._wants_gradients = vocabulary, regression, wants_gradients
        self._hidden, self._query = (part.flatten(0, 1) for part in features)
        self._tokens, self._weight = tokens.reshape(-1, 1), weight
        self.cross_entropy = torch.empty_like(weight)
        self.residual = torch.zeros_like(self._query)
        self.hidden_gradient, self.query_gradient = torch.empty_like(self._hidden), torch.empty_like(self._query)
        self.shared: dict[str, Tensor] = {}

    def _accumulate(self, name: str, by_vocabulary: Tensor, operand: Tensor) -> None:
        """shared[name] += by_vocabularyᵀ·operand"""
        operand = operand.to(by_vocabulary.dtype)
        if name in self.shared:
            _add_product(self.shared[name], by_vocabulary.T, operand)
        else:
            self.shared[name] = _product(by_vocabulary.T, operand, self._hidden)

    def add_block(self, place: slice, logits: Tensor) -> None:
        vocabulary, regression = self._vocabulary, self._regression
        tokens, weight, table = self._tokens[place], self._weight[place], vocabulary.table
        picked = logits.gather(1, tokens)
        exponentials, top, total = vocabulary.exponentiate(logits, table.dtype)
        self.cross_entropy[place] = total.log() - (picked - top)
        if regression is not None:
            mean = _product(exponentials, table, total) / total
            self.residual[place] = mean - regression.target[place]
        if not self._wants_gradients:
            return
        if regression is None:
            # ∂/∂logits = weight·(p − one-hot) = scale·(E − ΣE·one-hot)
            gradient = exponentials.scatter_(1, tokens, ((picked - top).exp() - total).to(table.dtype))
            scale, reaches_codebook = weight / total, torch.ones_like(total)
        else:
            # With g = ∂/∂x̂: ∂/∂logits = p·(weight + g·C − g·x̂) − weight·one-hot
            pull = 2 * regression.weight[place] * self.residual[place]
            scale, reaches_codebook = 1 / total, 1 - regression.frozen[place]
            self._accumulate("codebook", exponentials, pull * scale * reaches_codebook)
            factor = vocabulary.buffer(1, len(logits)).copy_(weight - (pull * mean).sum(-1, keepdim=True))
            gradient = _add_product(factor, pull, table.T).mul_(exponentials).scatter_add_(1, tokens, -weight * total)
        for_codebook = gradient.to(table.dtype)
        self.query_gradient[place] = _product(for_codebook, table, total) * scale
        if not vocabulary.detach:
            self._accumulate("codebook", for_codebook, self._query[place] * (scale * reaches_codebook))
        for_head = gradient.to(vocabulary.weight.dtype)
        self.hidden_gradient[place] = _product(for_head, vocabulary.weight, total) * scale
        self._accumulate("weight", for_head, self._hidden[place] * scale)
        bias = _product(scale.T, for_head, total)[0]
        self.shared["bias"] = self.shared["bias"] + bias if "bias" in self.shared else bias
