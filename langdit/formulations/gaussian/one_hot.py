"""Gaussian diffusion on one-hot vectors: C = I, with no shortcut and no self-conditioning.

Shapes: B rows, L tokens, V vocabulary rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from langdit.config import cost_formulas as formulas
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.gaussian.noise import alpha_sigma
from langdit.formulations.language_model import Batch
from langdit.model.head.blocked import BlockedVocabulary
from langdit.model.head.one_hot import BlockedOneHotVocabulary, OneHotVocabulary
from langdit.model.head.vocabulary import Features, Vocabulary
from langdit.model.randomness import Draws
from langdit.registry.traits import ONE_HOT


class OneHotFormulation(Formulation):
    """The base class of Gaussian formulations whose state is a noisy one-hot vector, [B, L, V].

    A subclass gives all that a `Formulation` does, apart from `codebook`.

    Args:
        spec: The run's settings.

    Example:
        @plugins.formulation("simplex")
        class Simplex(plugins.OneHotFormulation):
            def embed(self, z, gamma, self_cond):
                return z.softmax(-1) @ self.embedding
            ...
    """

    traits = ONE_HOT

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec, state_width=spec.model.vocab_rows)
        if type(self).codebook is not OneHotFormulation.codebook:
            raise InputError("its codebook would have no effect, since its state is one-hot. Override embed instead.")

    def codebook(self) -> Tensor:
        raise InputError(
            f"{self.spec.formulation.name} has a one-hot state, so its codebook is the identity and is never built. "
            "vocabulary.rows(tokens) gives the clean state."
        )

    def network_level(self, gamma: Tensor) -> Tensor:
        """Returns the level [B] that modulates the network. By default it is γ."""
        return gamma

    def vocabulary(self, codebook: Tensor | None = None, *, bfloat16: bool = False, plain: bool = False) -> Vocabulary:
        usual = super(Formulation, self).vocabulary(bfloat16=bfloat16, plain=plain)
        arguments = (usual.head, usual.codebook, usual.detach, usual.precision)
        if isinstance(usual, BlockedVocabulary):
            return BlockedOneHotVocabulary(*arguments, usual.block)
        return OneHotVocabulary(*arguments)

    @contextmanager
    def vocabulary_for_step(self, *, bfloat16: bool, plain: bool) -> Iterator[Vocabulary]:
        yield self.vocabulary(bfloat16=bfloat16, plain=plain)

    def noisy_state(self, tokens: Tensor, gamma: Tensor, draws: Draws, vocabulary: Vocabulary) -> Tensor:
        """Makes z = αx + σε in the noise's own memory, since each copy is as large as all the logits."""
        noise = draws.normal("noise", tokens.shape[1], self.state_width).to(vocabulary.codebook.dtype)
        alpha, sigma = (scale.to(noise.dtype) for scale in alpha_sigma(gamma))
        return noise.mul_(sigma).scatter_add_(-1, tokens[..., None], alpha.expand(*tokens.shape, 1))

    def log_evidence(self, z: Tensor, gamma: Tensor, vocabulary: Vocabulary) -> Tensor:
        alpha, sigma = alpha_sigma(gamma.double())
        return (alpha / sigma**2).to(z.dtype) * z

    def features(
        self, z: Tensor, gamma: Tensor, self_cond: Tensor | None, vocabulary: Vocabulary, ramp: float = 1.0
    ) -> tuple[Features, Tensor]:
        z = self.with_given(z, gamma, None)[0]
        gamma = gamma.expand(len(z))
        bfloat16 = vocabulary.precision.bfloat16_head
        with torch.autocast("cuda" if z.is_cuda else "cpu", torch.bfloat16, bfloat16 and not self.precise_input):
            inputs = self.embed(z, gamma.to(z.dtype), z.new_zeros(()).expand_as(z))
        hidden, gain = self.network(inputs.to(z.dtype), self.network_level(gamma).to(z.dtype), bfloat16)
        return Features.of(hidden), gain

    def training_features(
        self, z: Tensor, gamma: Tensor, batch: Batch, vocabulary: Vocabulary
    ) -> tuple[Features, dict[str, Tensor]]:
        return self.features(z, gamma, None, vocabulary)[0], {}

    def second_pass(self, z: Tensor, gamma: Tensor, vocabulary: Vocabulary) -> Features:
        """Without self-conditioning, it would only repeat the first."""
        return self.features(z, gamma, None, vocabulary)[0]

    def diagnostic_curves(self, tokens: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, list[float]]:
        return {}

    def loss_part_flops(self, call_flops: float) -> float:
        """Times that learn need the gradient of the state."""
        layers = map(self.loss_parts.layer, self.loss_parts.chosen("times"))
        learn = any(parameter.requires_grad for layer in layers for parameter in layer.parameters())
        return super().loss_part_flops(call_flops) + learn * self.detached_input_flops()

    def counted_cost(self) -> formulas.ModelCost:
        return formulas.one_hot(self.spec, self.counted_body(), self.detached_input_flops())
