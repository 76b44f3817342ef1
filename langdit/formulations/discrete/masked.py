"""The masked diffusion baseline, after MDLM. Masks are drawn on the host, so that no step waits for a GPU."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from langdit.config import cost_formulas as formulas
from langdit.config.cost_formulas import EARLIEST_TIME
from langdit.config.settings import RunSpec
from langdit.formulations.discrete.base import Discrete
from langdit.formulations.language_model import Batch, Loss, Sampling
from langdit.formulations.loss_parts import LossParts
from langdit.model.head.vocabulary import Features, Vocabulary
from langdit.model.randomness import Draws, to_device
from langdit.registry.table import implements
from langdit.registry.traits import MASKED

_COUNTED_TIMES = 1024

_END_TIME = 1e-5


class _Masks(NamedTuple):
    where: NDArray[np.bool_]
    """[B, L]"""
    t: NDArray[np.float64]
    """[B]"""


def _independent_masks(u: NDArray[np.float64], draws: Draws, length: int) -> _Masks:
    """Masks each token with probability 0.999t, for t = 0.001 + 0.999u."""
    t = EARLIEST_TIME + (1 - EARLIEST_TIME) * u
    return _Masks(draws.precise_uniform("mask", length) < (1 - EARLIEST_TIME) * t[:, None], t)


def _counted_masks(u: NDArray[np.float64], draws: Draws, length: int) -> _Masks:
    """Masks exactly k tokens, for k uniform from 1 to L. That integrates t out, so no rare mask weighs 1,000."""
    count = np.minimum(np.floor(u * length) + 1, length)
    return _Masks(draws.precise_uniform("mask", length).argsort().argsort() < count[:, None], count / length)


def _at(hidden: Tensor, positions: Tensor) -> Features:
    """Some positions of the flattened batch, each as a row of one token. Only they need the head."""
    return Features.of(hidden.flatten(0, 1).index_select(0, positions)[:, None])


@implements("formulation", "masked")
class Masked(Discrete):
    """The masked diffusion baseline, which predicts the tokens that were replaced by a mask.

    Args:
        spec: The run's settings.

    Example:
        @plugins.formulation("scaled")
        class Mine(plugins.Masked):
            def hidden(self, tokens, vocabulary, cache=None):
                return 0.5 * super().hidden(tokens, vocabulary, cache)
    """

    traits = MASKED

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec, spec.model.vocab_rows + 1)
        self.mask = spec.model.vocab_rows
        """The embedding's last row. The head has none for it, so it is never predicted."""

    def _at_masks(self, tokens: Tensor, masks: _Masks, vocabulary: Vocabulary) -> tuple[Features, Tensor, Tensor]:
        """The features and the tokens at the masked positions, and those positions in the flattened batch."""
        positions = to_device(np.flatnonzero(masks.where), self.device)
        hidden = self.hidden(tokens.flatten().index_fill(0, positions, self.mask).view_as(tokens), vocabulary)
        return _at(hidden, positions), tokens.flatten()[positions, None], positions

    def _training_masks(self, batch: Batch) -> tuple[_Masks, Tensor]:
        """The masks, and their t [B] on the device. Only times that have weights make the host wait for it."""
        length = batch.tokens.shape[1]
        u = batch.draws.stratified("levels", batch.size)
        times = self.loss_parts.times(torch.from_numpy(u)) if self.loss_parts.chosen("times") else None
        masks = _independent_masks(u if times is None else times.numpy(force=True), batch.draws, length)
        if times is not None and times.requires_grad:
            return masks, EARLIEST_TIME + (1 - EARLIEST_TIME) * times
        return masks, to_device(masks.t, self.device)

    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss:
        """The sum over masked tokens of CE/t, for each token of the batch."""
        length = batch.tokens.shape[1]
        masks, t = self._training_masks(batch)
        chance = (1 - EARLIEST_TIME) * t
        weight = torch.full_like(t, 1 / (batch.size * length)) / t * self.loss_parts.weight(t, chance.logit())
        if t.requires_grad:
            weight = weight * self.loss_parts.score_function(chance, to_device(masks.where, self.device))
        features, tokens, positions = self._at_masks(batch.tokens, masks, vocabulary)
        weight = weight[positions // length].to(features.hidden.dtype)
        losses, metrics = self.loss_parts.cross_entropy(vocabulary, features, tokens, weight)
        return Loss(losses.total, metrics)

    @torch.no_grad()
    def nelbo_terms(self, tokens: Tensor, t: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, Tensor]:
        masks = _counted_masks(t.cpu().numpy(), draws, tokens.shape[1])
        features, targets, positions = self._at_masks(tokens, masks, vocabulary)
        weight = to_device(1 / masks.t, self.device)[positions // tokens.shape[1]].to(features.hidden.dtype)
        losses = weight * vocabulary.cross_entropy(features, targets)[:, 0]
        by_token = weight.new_zeros(tokens.numel()).index_copy(0, positions, losses)
        return {"masked": by_token.view_as(tokens).mean(-1)}

    def probe_levels(self, t: Tensor) -> Tensor:
        return torch.logit((1 - EARLIEST_TIME) * t)

    def noisy_state(self, tokens: Tensor, gamma: Tensor, draws: Draws, vocabulary: Vocabulary) -> Tensor:
        uniform = to_device(draws.precise_uniform("probe", tokens.shape[1]), self.device)
        return tokens.masked_fill(uniform < torch.sigmoid(gamma)[:, None], self.mask)

    def noisy_features(self, state: Tensor, gamma: Tensor, vocabulary: Vocabulary) -> Features:
        return Features.of(self.hidden(state, vocabulary))

    def denoiser_calls(self, nfe: int) -> int:
        return nfe + 1

    def _steps(self, nfe: int) -> int:
        """The calls that reveal tokens. A subclass's own `draw_samples` decides those, by the `nfe` it passes on."""
        return self.denoiser_calls(nfe) - 1 if type(self).draw_samples is Masked.draw_samples else nfe

    @torch.no_grad()
    def draw_samples(self, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
        """From t to s a masked token is revealed with probability (t − s)/t, and a last call fills in by argmax.

        So a token is still masked at t with probability t, and one uniform number says when it is revealed.
        """
        length = self.spec.data.length
        steps = self._steps(sampling.nfe)
        times = np.linspace(1, _END_TIME, steps + 1)
        revealed_by = np.searchsorted(-times[1:], -draws.precise_uniform("reveal", length).ravel())
        uniform = to_device(draws.precise_uniform("token", length).ravel(), self.device)
        tokens = torch.full_like(uniform, self.mask, dtype=torch.int64)
        if sampling.given is not None:
            tokens = sampling.given.written_over(tokens.view(-1, length)).flatten()
            revealed_by.reshape(-1, length)[:, sampling.given.where.cpu().numpy()] = -1
        for call in range(steps + 1):
            hidden = self.hidden(tokens.view(-1, length), vocabulary)
            positions = to_device(np.flatnonzero(revealed_by == call), self.device)
            if not len(positions):
                continue
            if call < steps:
                chosen = vocabulary.draw(_at(hidden, positions), uniform[positions, None], sampling.temperature)
            else:
                chosen = vocabulary.argmax(_at(hidden, positions))
            tokens[positions] = chosen[:, 0]
        return tokens.view(-1, length)

    def loss_part_flops(self, call_flops: float) -> float:
        """Other times mask another share of the tokens, and only masked tokens need the head."""
        share = formulas.MASKED_SHARE
        if self.loss_parts.chosen("times"):
            with torch.device("cpu"), torch.no_grad():  # The model may be on the meta device.
                u = (torch.arange(_COUNTED_TIMES, dtype=torch.float64) + 0.5) / _COUNTED_TIMES
                t = EARLIEST_TIME + (1 - EARLIEST_TIME) * LossParts(self.spec).times(u)
            share = (1 - EARLIEST_TIME) * float(t.mean())
        head = 3 * 2 * self.output_layer().weight.numel()
        return self.loss_parts.counted_flops(self.spec, self.device, share) + (share - formulas.MASKED_SHARE) * head

    def counted_cost(self) -> formulas.ModelCost:
        other_calls = {nfe: self._steps(nfe) + 1 for nfe in self.spec.eval.nfe if self._steps(nfe) != nfe}
        return replace(formulas.masked(self.spec, self.counted_body()), corrected_calls=other_calls)
