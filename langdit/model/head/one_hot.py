"""The vocabulary operations for a one-hot state. Its codebook is the identity, which is never built, so x̂ is p.

Shapes: B rows, L tokens, V vocabulary rows.
"""

import torch
from torch import Tensor

from langdit.model.head.blocked import BlockedVocabulary
from langdit.model.head.vocabulary import Features, Vocabulary


class OneHotVocabulary(Vocabulary):
    """A `Vocabulary` whose rows and posterior means are [B, L, V]. Its `codebook` is empty, as without a shortcut."""

    def rows(self, tokens: Tensor) -> Tensor:
        return self.codebook.new_zeros(*tokens.shape, len(self.codebook)).scatter_(-1, tokens[..., None], 1)

    def posterior_mean(self, features: Features, temperature: float | Tensor = 1.0) -> Tensor:
        return (self.logits(features) / temperature).softmax(-1)

    @torch.no_grad()
    def posterior(self, features: Features, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        p = self.posterior_mean(features, temperature)
        return p, torch.special.entr(p).sum(-1)

    mean_and_cross_entropy = Vocabulary.mean_and_cross_entropy


class BlockedOneHotVocabulary(OneHotVocabulary, BlockedVocabulary):
    """The same, which works in blocks wherever the result is not V wide."""
