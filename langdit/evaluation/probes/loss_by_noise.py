"""The cross-entropy at each noise level, and how much of it the context and self-conditioning save."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from langdit.evaluation.probes.held_out import Curves, HeldOut
from langdit.formulations.autoregressive import Autoregressive
from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.language_model import LanguageModel
from langdit.model.head.blocked import BlockedVocabulary, block_tokens
from langdit.model.head.vocabulary import Features, Precision, Vocabulary
from langdit.registry.probes import DEFAULT_PROBE, VALIDATION_SERIES
from langdit.registry.table import implements

_UNSEEN_COUNT = 0.5
"""What a token counts as if training has none, which keeps its cross-entropy finite."""


@implements("probe", DEFAULT_PROBE)
def loss_by_noise(model: LanguageModel, held_out: HeldOut) -> Curves:
    """Gives no curves for a model of which it cannot know how it corrupts and predicts tokens."""
    counts = torch.from_numpy(held_out.corpus.token_counts(model.spec.model.vocab_rows)).double()
    log_frequencies = (counts.clamp_min(_UNSEEN_COUNT) / counts.sum()).log().to(model.output_layer().weight)
    if isinstance(model, Formulation) and model.traits.one_hot:
        return held_out.by_level(partial(_one_hot, model, held_out, log_frequencies))
    if isinstance(model, Formulation):
        return held_out.by_level(partial(_gaussian, model, held_out, _without_context(model, log_frequencies)))
    if isinstance(model, Autoregressive):
        losses = [rows.vocabulary.cross_entropy(rows.features(), rows.tokens) for rows in held_out]
        series = _series(torch.cat(losses).double().mean(0), -log_frequencies[held_out.tokens].double().mean(0))
        return {name: dict(enumerate(values.tolist())) for name, values in series.items()}
    return held_out.by_level(partial(_discrete, held_out, log_frequencies))


def _series(cross_entropy: Tensor, alone: Tensor) -> dict[str, Tensor]:
    return {VALIDATION_SERIES: cross_entropy, "alone": alone, "context_gain": alone - cross_entropy}


def _mean(losses: list[Tensor]) -> Tensor:
    return torch.cat(losses).double().mean()


def _without_context(model: Formulation, log_frequencies: Tensor) -> Vocabulary:
    """Bayes' rule for one position: logits = ln P + (α/σ²)·zCᵀ − (α²/2σ²)·‖C‖². The head's one input is −α²/2σ²."""
    codebook = model.codebook()
    squares = codebook.square().sum(-1, keepdim=True)
    head = nn.Linear(1, len(codebook)).to(codebook).requires_grad_(False)
    head.weight.copy_(squares - squares.mean())  # Zero where the rows have one norm.
    head.bias.copy_(log_frequencies)
    block = block_tokens(model.device, model.spec.resources.gpu_share, len(codebook))
    return BlockedVocabulary(head, codebook, True, Precision(), block)


def _gaussian(model: Formulation, held_out: HeldOut, without_context: Vocabulary, gamma: float) -> dict[str, Tensor]:
    signal_to_noise = math.exp(-gamma)
    query_scale = math.sqrt(signal_to_noise * (1 + signal_to_noise))  # α/σ²
    first, second, alone = [], [], []
    for rows in held_out:
        z = rows.state(gamma)
        features, _ = model.features(z, rows.level(gamma), None, rows.vocabulary)
        mean, losses = rows.vocabulary.mean_and_cross_entropy(features, rows.tokens)
        first.append(losses)
        features, _ = model.features(z, rows.level(gamma), mean, rows.vocabulary)
        second.append(rows.vocabulary.cross_entropy(features, rows.tokens))
        evidence = Features(z.new_full((*rows.tokens.shape, 1), -signal_to_noise / 2), query_scale * z)
        alone.append(without_context.cross_entropy(evidence, rows.tokens))
    return _series(_mean(second), _mean(alone)) | {"self_conditioning_gain": _mean(first) - _mean(second)}


def _one_hot(model: Formulation, held_out: HeldOut, log_frequencies: Tensor, gamma: float) -> dict[str, Tensor]:
    losses, alone = [], []
    for rows in held_out:
        z = rows.state(gamma)
        features = model.noisy_features(z, rows.level(gamma), rows.vocabulary)
        losses.append(rows.vocabulary.cross_entropy(features, rows.tokens))
        logits = log_frequencies + model.log_evidence(z, rows.level(gamma), rows.vocabulary)
        alone.append(-logits.log_softmax(-1).gather(-1, rows.tokens[..., None]))
    return _series(_mean(losses), _mean(alone))


def _discrete(held_out: HeldOut, log_frequencies: Tensor, gamma: float) -> dict[str, Tensor]:
    losses, alone = [], []
    for rows in held_out:
        is_corrupted = rows.state(gamma) != rows.tokens
        if is_corrupted.any():
            tokens = rows.tokens[is_corrupted][:, None]
            features = Features.of(rows.features(gamma).hidden[is_corrupted][:, None])
            losses.append(rows.vocabulary.cross_entropy(features, tokens))
            alone.append(-log_frequencies[tokens])
    return _series(_mean(losses), _mean(alone)) if losses else {}
