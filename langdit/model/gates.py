"""The built-in gates. Each maps the first pass's confidence [B, L] to the weight w [B, L] on self-conditioning."""

import math

import torch
from torch import Tensor, nn

from langdit.config.settings import RunSpec
from langdit.model.randomness import Draws
from langdit.registry.table import implements


def confidence_of(entropy: Tensor, vocabulary_rows: int) -> Tensor:
    """Returns a prediction's confidence from its entropy: clip(1 − H(p)/ln V, 0, 1)."""
    return (1 - entropy / math.log(vocabulary_rows)).clamp(0, 1)


class Gate(nn.Module):
    """The base of the built-in gates."""

    reads_confidence = True
    """If false, the first pass need not compute its entropy."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()


@implements("gate", "none")
class OpenGate(Gate):
    """w = 1."""

    reads_confidence = False

    def forward(self, confidence: Tensor, draws: Draws) -> Tensor:
        return torch.ones_like(confidence)


@implements("gate", "confidence")
class ConfidenceGate(Gate):
    """w = the confidence (R7)."""

    def forward(self, confidence: Tensor, draws: Draws) -> Tensor:
        return confidence


@implements("gate", "shuffled")
class ShuffledGate(Gate):
    """The confidences, permuted within their own row. A row has one γ, so the noise level is held fixed."""

    def forward(self, confidence: Tensor, draws: Draws) -> Tensor:
        return confidence.gather(1, draws.uniform("gate", confidence.shape[1]).argsort(dim=1, stable=True))


@implements("gate", "fixed")
class FixedGate(Gate):
    """w = `self_cond.value`."""

    reads_confidence = False

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        assert spec.self_cond.value is not None
        self.value = spec.self_cond.value

    def forward(self, confidence: Tensor, draws: Draws) -> Tensor:
        return torch.full_like(confidence, self.value)


@implements("gate", "learned")
class LearnedGate(Gate):
    """One learned w for all tokens."""

    reads_confidence = False

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self.logit = nn.Parameter(torch.zeros(()))

    def forward(self, confidence: Tensor, draws: Draws) -> Tensor:
        return self.logit.sigmoid().expand_as(confidence)
