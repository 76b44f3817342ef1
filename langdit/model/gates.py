"""The weight w on self-conditioning. Each takes the first pass's confidence [B, L] and gives [B, L]."""

import math

import torch
from torch import Tensor, nn

from langdit.config.settings import RunSpec
from langdit.model.randomness import Draws
from langdit.registry.table import implements


def confidence_of(entropy: Tensor, vocabulary_rows: int) -> Tensor:
    """clip(1 − H(p)/ln V, 0, 1)"""
    return (1 - entropy / math.log(vocabulary_rows)).clamp(0, 1)


class Gate(nn.Module):
    reads_confidence = True
    """A gate that does not spares the first pass its entropy."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()


@implements("gate", "none")
class OpenGate(Gate):
    reads_confidence = False

    def forward(self, confidence: Tensor, draws: Draws) -> Tensor:
        return torch.ones_like(confidence)


@implements("gate", "confidence")
class ConfidenceGate(Gate):
    def forward(self, confidence: Tensor, draws: Draws) -> Tensor:
        return confidence


@implements("gate", "shuffled")
class ShuffledGate(Gate):
    """The true weights, permuted within their own row. A row has one γ, so the noise level is held fixed."""

    def forward(self, confidence: Tensor, draws: Draws) -> Tensor:
        return confidence.gather(1, draws.uniform("gate", confidence.shape[1]).argsort(dim=1, stable=True))


@implements("gate", "fixed")
class FixedGate(Gate):
    reads_confidence = False

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        assert spec.self_cond.value is not None
        self.value = spec.self_cond.value

    def forward(self, confidence: Tensor, draws: Draws) -> Tensor:
        return torch.full_like(confidence, self.value)


@implements("gate", "learned")
class LearnedGate(Gate):
    reads_confidence = False

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self.logit = nn.Parameter(torch.zeros(()))

    def forward(self, confidence: Tensor, draws: Draws) -> Tensor:
        return self.logit.sigmoid().expand_as(confidence)
