"""Self-conditioning in training: the host chooses the rows, and the device makes the two passes."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from langdit.formulations.language_model import Batch
from langdit.model.head.vocabulary import Features, Vocabulary
from langdit.model.randomness import Draws, to_device

if TYPE_CHECKING:
    from langdit.formulations.gaussian.formulation import Formulation


class Feedback(NamedTuple):
    """Of one micro-batch."""

    positions: Tensor
    """Of its self-conditioned rows."""
    draws: Draws
    """Of those rows."""
    chosen: int
    """How many the whole global batch has."""
    batch_size: int


def choose_feedback(model: Formulation, batch: Batch) -> Feedback:
    chosen = model.self_conditioned_rows(batch)
    positions = np.flatnonzero(chosen[batch.draws.rows])
    index, draws = to_device(positions, batch.tokens.device), batch.draws.subset(positions.tolist())
    return Feedback(index, draws, int(chosen.sum()), batch.size)


def fed_back(
    model: Formulation, z: Tensor, gamma: Tensor, feedback: Feedback, ramp: float, vocabulary: Vocabulary
) -> tuple[Features, dict[str, Tensor]]:
    index, self_cond, weight_sum = feedback.positions, None, z.new_zeros(())
    if len(index):
        with torch.no_grad():
            first, _ = model.features(z[index], gamma[index], None, vocabulary, ramp)
            if getattr(model.network.gate, "reads_confidence", True):
                mean, entropy = vocabulary.posterior(first)
            else:
                mean, entropy = vocabulary.posterior_mean(first), first.query.new_zeros(first.query.shape[:2])
        weights = model.gate_weights(entropy, feedback.draws)
        self_cond = torch.zeros_like(z).index_copy(0, index, weights[..., None] * mean)
        weight_sum = weights.detach().mean(-1).sum()
    features, gain = model.features(z, gamma, self_cond, vocabulary, ramp)
    metrics = {"gate/shortcut": gain.detach().sum() / feedback.batch_size}
    return features, metrics | {"gate/feedback": weight_sum / feedback.chosen} if feedback.chosen else metrics
