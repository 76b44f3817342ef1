"""How sure the first pass is at each level, how often it is right, and whether its entropy tracks its variance."""

import math

import torch
from torch import Tensor

from langdit.evaluation.probes.held_out import Curves, HeldOut
from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.language_model import LanguageModel
from langdit.model.gates import confidence_of
from langdit.model.head.vocabulary import Features
from langdit.registry.table import implements

_LOGITS_AT_ONCE = 2**25
_FLOOR = -80.0
"""Logits further below the largest are raised to it, since denormal numbers are slow."""


def _posterior(logits: Tensor, codebook: Tensor, squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The argmax, the entropy and the variance Σp‖C‖² − ‖x̂‖², each [n].

    They are summed about the argmax. At low noise the plain formulas leave only rounding, and that would be ranked.
    """
    top, best = logits.max(-1, keepdim=True)
    shifted = (logits - top).clamp_min_(_FLOOR)
    others = shifted.exp().scatter_(-1, best, 0)
    rest = others.sum(-1)
    entropy = rest.log1p() - (others * shifted).sum(-1) / (1 + rest)
    centre = codebook[best[:, 0]]
    weighted = others @ codebook
    spread = others @ squares - 2 * (weighted * centre).sum(-1) + rest * squares[best[:, 0]]
    offset = (weighted - rest[:, None] * centre) / (1 + rest[:, None])
    return best[:, 0], entropy, spread / (1 + rest) - offset.square().sum(-1)


def _rank_correlation(one: Tensor, other: Tensor) -> float:
    from scipy.stats import spearmanr  # It takes a second, which runs without this probe need not wait for.

    if one.min() == one.max() or other.min() == other.max():
        return math.nan
    return float(spearmanr(one.cpu(), other.cpu()).statistic)


@implements("probe", "confidence")
def confidence(model: LanguageModel, held_out: HeldOut) -> Curves:
    """Reads the first pass, which is what the gate reads."""
    if not isinstance(model, Formulation):
        return {}
    codebook = model.codebook()
    squares = codebook.square().sum(-1)
    size = max(_LOGITS_AT_ONCE // len(codebook), 1)

    def measure(gamma: float) -> dict[str, float]:
        found = []
        for rows in held_out:
            features, _ = model.features(rows.state(gamma), rows.level(gamma), None, rows.vocabulary)
            blocks = zip(*(part.flatten(0, 1).split(size) for part in features), strict=True)
            pieces = [_posterior(rows.vocabulary.logits(Features(*block)), codebook, squares) for block in blocks]
            best, entropy, variance = (torch.cat(each).view_as(rows.tokens) for each in zip(*pieces, strict=True))
            found.append((best == rows.tokens, entropy, variance, model.gate_weights(entropy, rows.draws)))
        right, entropy, variance, weights = (torch.cat(each).double().flatten() for each in zip(*found, strict=True))
        return {
            "weight": float(weights.mean()),
            "confidence": float(confidence_of(entropy, len(codebook)).mean()),
            "accuracy": float(right.mean()),
            "rank_correlation": _rank_correlation(entropy, variance),
        }

    return held_out.by_level(measure)
