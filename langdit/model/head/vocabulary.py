"""Operations over the whole vocabulary, in their plain form. It is the reference for tests and benchmarks.

logits = hidden·Wᵀ + b + query·Cᵀ, where the query is the state times the shortcut's whole factor.
A model without a shortcut has e = 0.
Shapes: B rows, L tokens, d width, e state width, V vocabulary rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from langdit.model.corrections import note


class Features(NamedTuple):
    """What the logits are made of: the head's input, and the shortcut's query.

    Example:
        features = plugins.Features.of(hidden)
    """

    hidden: Tensor
    """[B, L, d]"""
    query: Tensor
    """[B, L, e]"""

    @classmethod
    def of(cls, hidden: Tensor) -> "Features":
        """Returns the features of a model without a shortcut, from the head's input [B, L, d]."""
        return cls(hidden, hidden.new_empty(*hidden.shape[:-1], 0))


class Regression(NamedTuple):
    """A squared error on the posterior mean, as a second term of the loss.

    Example:
        vocabulary.loss(features, tokens, weight, plugins.Regression(x, error_weight, frozen))
    """

    target: Tensor
    """[B, L, e]"""
    weight: Tensor
    """[B]"""
    frozen: Tensor
    """[B]: rows whose loss sends no gradient into the codebook, through shortcut or mean."""


class TokenLosses(NamedTuple):
    """The result of `Vocabulary.loss`."""

    total: Tensor
    """The weighted sum over all tokens. Only this has a gradient."""
    cross_entropy: Tensor
    """[B, L]; beside a regression, zero on the rows whose weight is a constant zero."""
    squared_error: Tensor
    """[B, L]; zero without a regression."""


@dataclass(frozen=True)
class Precision:
    """Which of the vocabulary's products take bfloat16 operands, and whether its exponentials are compiled."""

    bfloat16_head: bool = False
    bfloat16_codebook: bool = False
    compile: bool = False


class Vocabulary:
    """Applies the head and the shortcut to `Features`, for a loss, a posterior or a choice of tokens.

    A model's methods are handed one. This class holds all logits at once; runs use `BlockedVocabulary`.

    Args:
        head: The output layer.
        codebook: C, [V, e].
        detach: Whether the shortcut sends no gradient into the codebook.
        precision: Which products are in bfloat16.

    Example:
        total = vocabulary.loss(plugins.Features.of(hidden), tokens, weight).total
    """

    def __init__(self, head: nn.Linear, codebook: Tensor, detach: bool, precision: Precision) -> None:
        self.head = head
        self.codebook = codebook
        self.detach = detach
        self.precision = precision

    def rows(self, tokens: Tensor) -> Tensor:
        """Looks up the tokens' codebook rows: x = C[y]."""
        return functional.embedding(tokens, self.codebook)

    def _head_logits(self, hidden: Tensor) -> Tensor:
        device_type = "cuda" if hidden.is_cuda else "cpu"  # Counting runs on the meta device, which has no autocast.
        with torch.autocast(device_type, torch.bfloat16, enabled=self.precision.bfloat16_head):
            logits = functional.linear(hidden, self.head.weight, self.head.bias)
        return logits.to(hidden.dtype)

    def logits(self, features: Features) -> Tensor:
        """Returns all logits, [B, L, V]."""
        codebook = self.codebook.detach() if self.detach else self.codebook
        return self._head_logits(features.hidden) + features.query @ codebook.T

    def map_logits(self, function: Callable[..., Tensor], features: Features, *per_position: Tensor) -> Tensor:
        """Applies a function to the logits, a block of n positions at a time, under ordinary autograd.

        The function is called again in the backward pass, so that no block's logits are kept.

        Args:
            function: Maps logits [n, V] and a block [n, …] of each further argument to [n, …]. It must treat each
                position on its own.
            features: What the logits are made of.
            per_position: Further arguments, [B, L, …] each. Give one value a row as [B, 1, …].

        Returns:
            The function's values, [B, L, …].

        Example:
            log_p = vocabulary.map_logits(lambda logits, y: -F.cross_entropy(logits, y, reduction="none"), features, y)
        """
        shape = features.hidden.shape[:2]
        arguments = (each.expand(*shape, *each.shape[2:]).flatten(0, 1) for each in per_position)
        values = self._map_flat(function, features, *arguments)
        return values.reshape(*shape, *values.shape[1:])

    def _map_flat(self, function: Callable[..., Tensor], features: Features, *arguments: Tensor) -> Tensor:
        return function(self.logits(features).flatten(0, 1), *arguments)

    def posterior_mean(self, features: Features, temperature: float | Tensor = 1.0) -> Tensor:
        """Returns x̂ = softmax(logits/temperature)·C, [B, L, e]. It can be differentiated."""
        logits = self.logits(features)
        is_neutral = not isinstance(temperature, Tensor) and temperature == 1  # A learned one needs its gradient.
        return (logits if is_neutral else logits / temperature).softmax(-1) @ self.codebook

    @torch.no_grad()
    def posterior(self, features: Features, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Returns x̂ and the entropy H(p), [B, L], without gradient."""
        logits = self.logits(features)
        log_p = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        p = log_p.exp()
        return p @ self.codebook, -(p * log_p).sum(-1)

    @torch.no_grad()
    def argmax(self, features: Features) -> Tensor:
        """Returns the likeliest tokens, [B, L]."""
        return self.logits(features).argmax(-1)

    @torch.no_grad()
    def draw(self, features: Features, uniform: Tensor, temperature: float = 1.0) -> Tensor:
        """Samples tokens [B, L] from softmax(logits/temperature): where the cumulative sum passes `uniform` [B, L].

        It works in float64, since float32 cuts off the tail and so acts as a lower temperature.
        """
        cumulative = (self.logits(features).double() / temperature).softmax(-1).cumsum(-1)
        return (cumulative[..., :-1] <= uniform[..., None] * cumulative[..., -1:]).sum(-1)

    @torch.no_grad()
    def cross_entropy(self, features: Features, tokens: Tensor, temperature: float = 1.0) -> Tensor:
        """Returns each token's cross-entropy under softmax(logits/temperature), [B, L], without gradient."""
        return _cross_entropy(self.logits(features) / temperature, tokens)

    @torch.no_grad()
    def mean_and_cross_entropy(self, features: Features, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns x̂ and each token's cross-entropy, without gradient. In blocks, one softmax gives both."""
        return self.posterior_mean(features), self.cross_entropy(features, tokens)

    def loss(
        self, features: Features, tokens: Tensor, weight: Tensor, regression: Regression | None = None
    ) -> TokenLosses:
        """Sums weight·CE + regression.weight·‖x̂ − target‖² over the tokens. `weight` is [B], and may be learned."""
        if weight.requires_grad:
            note("loss_weight")
        if regression is None:
            cross_entropy = _cross_entropy(self.logits(features), tokens)
            total = (weight[:, None] * cross_entropy).sum()
            return TokenLosses(total, cross_entropy.detach(), torch.zeros_like(cross_entropy))
        codebooks = torch.where(regression.frozen[:, None, None], self.codebook.detach(), self.codebook)
        shortcut_codebooks = codebooks.detach() if self.detach else codebooks
        logits = self._head_logits(features.hidden) + features.query @ shortcut_codebooks.mT
        error = (logits.softmax(-1) @ codebooks - regression.target).square().sum(-1)
        rows = torch.arange(len(weight), device=weight.device) if weight.requires_grad else weight.nonzero()[:, 0]
        of_weighted_rows = _cross_entropy(logits.index_select(0, rows), tokens[rows])
        cross_entropy = torch.zeros_like(error).index_copy(0, rows, of_weighted_rows)
        total = (weight[:, None] * cross_entropy + regression.weight[:, None] * error).sum()
        return TokenLosses(total, cross_entropy.detach(), error.detach())


def _cross_entropy(logits: Tensor, tokens: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none").view_as(tokens)
