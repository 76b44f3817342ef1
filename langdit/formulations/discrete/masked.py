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
from langdit.model.head.vocabulary import Features, TokenLosses, Vocabulary
from langdit.model.randomness import Draws, to_device
from langdit.registry.table import implements
from langdit.registry.traits import MASKED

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

    def _losses(
        self, tokens: Tensor, masks: _Masks, vocabulary: Vocabulary, share: float
    ) -> tuple[TokenLosses, Tensor, Tensor]:
        """share·Σ over masked tokens of CE/t. Also those tokens' positions and weights."""
        chosen = np.flatnonzero(masks.where)
        positions = to_device(chosen, self.device)
        hidden = self.hidden(tokens.flatten().index_fill(0, positions, self.mask).view_as(tokens), vocabulary)
        weight = to_device(share / masks.t[chosen // tokens.shape[1]], self.device).to(hidden.dtype)
        return vocabulary.loss(_at(hidden, positions), tokens.flatten()[positions, None], weight), positions, weight

    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss:
        u = batch.draws.stratified("levels", batch.size)
        share = 1 / (batch.size * batch.tokens.shape[1])
        masks = _independent_masks(u, batch.draws, batch.tokens.shape[1])
        return Loss(self._losses(batch.tokens, masks, vocabulary, share)[0].total, {})

    @torch.no_grad()
    def nelbo_terms(self, tokens: Tensor, t: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, Tensor]:
        masks = _counted_masks(t.cpu().numpy(), draws, tokens.shape[1])
        losses, positions, weight = self._losses(tokens, masks, vocabulary, 1)
        by_token = weight.new_zeros(tokens.numel()).index_copy(0, positions, weight * losses.cross_entropy[:, 0])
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

    def counted_cost(self) -> formulas.ModelCost:
        other_calls = {nfe: self._steps(nfe) + 1 for nfe in self.spec.eval.nfe if self._steps(nfe) != nfe}
        return replace(formulas.masked(self.spec, self.counted_body()), corrected_calls=other_calls)
