"""Uniform-state diffusion, after UDLM and Duo: a token is kept with probability a, or else drawn again from all V.

y is the clean token and k the noisy one. This file uses only what a plugin may use.
Shapes: B rows, L tokens, V vocabulary rows, n positions.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from langdit.config.settings import RunSpec
from langdit.formulations.language_model import Batch, LanguageModel, Loss, Sampling
from langdit.model.head.vocabulary import Features, Vocabulary
from langdit.model.network import Network
from langdit.model.randomness import Draws, named, to_device
from langdit.registry.table import implements
from langdit.registry.traits import Traits

_EARLIEST_TIME = 0.001
_FALL = 0.999
"""a = 1 − 0.999t"""
_END_TIME = 1e-5
_CACHED_LOGITS = 2**20
"""A CPU works on so many at once, so that the temporaries stay in its cache and need no fresh pages."""
Term = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""A term of the NELBO [n], from the logits [n, V] and each position's y, k and γ."""


def _level(t: Tensor) -> Tensor:
    """γ = ln((1 − a)/a)"""
    return torch.logit(_FALL * t.double())


def _log_w(logits: Tensor, c: Tensor, ids: Tensor) -> Tensor:
    """ln w at each of the ids [n, 2], and then its sum over the vocabulary, [n, 3]."""
    log_w = (logits.softmax(-1) * c.to(logits.dtype)[:, None]).log1p()
    return torch.cat([log_w.gather(-1, ids), log_w.sum(-1, keepdim=True)], -1)


def _diffusion(logits: Tensor, tokens: Tensor, state: Tensor, gamma: Tensor) -> Tensor:
    """Σ_j (s_j − r_j + r_j·ln(r_j/s_j))/(Va), for r = u/u_k and s = w/w_k.

    Up to a shared factor, u_j = 1 + c·[j = y] and w_j = 1 + c·p_j, with c = Va/(1 − a). Each sums to V + c. So only
    Σ ln w_j runs over the vocabulary, and the rest is in float64, since it nearly cancels at high noise.
    """
    rows = logits.shape[-1]
    c = rows * torch.exp(-gamma)
    at_once = max(_CACHED_LOGITS // rows if logits.is_cpu else len(logits), 1)
    pieces = (each.split(at_once) for each in (logits, c, torch.stack([tokens, state], -1)))
    log_w_y, log_w_k, sum_of_logs = torch.cat(list(map(_log_w, *pieces))).double().unbind(-1)
    log_u_y = c.log1p()
    log_u_k = log_u_y * (state == tokens)
    weighted_logs = (1 + c) * log_u_y - sum_of_logs - c * log_w_y + (rows + c) * (log_w_k - log_u_k)
    total = (rows + c) * (torch.exp(-log_w_k) - torch.exp(-log_u_k)) + weighted_logs * torch.exp(-log_u_k)
    return total / (rows * torch.sigmoid(-gamma))


def _log_evidence(state: Tensor, gamma: Tensor, rows: int) -> Tensor:
    """ln Pr(k | y = j) up to a constant, [..., V]. γ has the shape of the state."""
    at_state = (rows * torch.exp(-gamma)).log1p()[..., None]
    return at_state.new_zeros(*state.shape, rows).scatter_(-1, state[..., None], at_state)


def _reconstruction(logits: Tensor, tokens: Tensor, state: Tensor, gamma: Tensor) -> Tensor:
    """−ln Pr(y | k) under the sampler's last step, which weighs p by the evidence of k."""
    posterior = logits + _log_evidence(state, gamma.to(logits.dtype), logits.shape[-1])
    return functional.cross_entropy(posterior, tokens, reduction="none")


@implements("formulation", "uniform")
class Uniform(LanguageModel):
    """Uniform-state diffusion, trained on its NELBO. At its best, p leaves a position's own token out of account.

    Args:
        spec: The run's settings.

    Example:
        @plugins.formulation("timeless")
        class Mine(plugins.Uniform):
            def noisy_features(self, state, gamma, vocabulary):
                return super().noisy_features(state, torch.zeros_like(gamma), vocabulary)
    """

    traits = Traits("uniform", conditioned=True)

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        self.network = Network(spec)
        limit = 1 / math.sqrt(spec.model.width)
        table = torch.empty(spec.model.vocab_rows, spec.model.width)
        self.embedding = nn.Parameter(named("embedding", table.uniform_, -limit, limit))

    def probe_levels(self, t: Tensor) -> Tensor:
        return _level(t)

    def _uniform(self, draws: Draws, purpose: str) -> Tensor:
        return to_device(draws.precise_uniform(purpose, self.spec.data.length), self.device)

    def _random_tokens(self, draws: Draws, purpose: str) -> Tensor:
        return (self._uniform(draws, purpose) * self.spec.model.vocab_rows).long()

    def _redrawn(self, gamma: Tensor, draws: Draws) -> Tensor:
        return self._uniform(draws, "redrawn") < torch.sigmoid(gamma)[:, None]

    def noisy_state(self, tokens: Tensor, gamma: Tensor, draws: Draws, vocabulary: Vocabulary) -> Tensor:
        return torch.where(self._redrawn(gamma, draws), self._random_tokens(draws, "noise"), tokens)

    def noisy_features(self, state: Tensor, gamma: Tensor, vocabulary: Vocabulary) -> Features:
        h = functional.embedding(state, self.embedding)
        level = functional.softplus(gamma).to(h.dtype)  # −ln a
        return Features.of(self.network(h, level, vocabulary.precision.bfloat16_head)[0])

    def exact_logits(self, state: Tensor, gamma: Tensor, context: Callable[[Tensor], Tensor]) -> Tensor:
        return context(_log_evidence(state, gamma[:, None].expand_as(state), self.spec.model.vocab_rows))

    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss:
        """The NELBO's integrand, at every position."""
        t = _EARLIEST_TIME + (1 - _EARLIEST_TIME) * self.loss_parts.times(batch.uniform())
        gamma = _level(t)
        state = self.noisy_state(batch.tokens, gamma, batch.draws, vocabulary)
        weight = self.loss_parts.weight(t, gamma) / (batch.size * batch.tokens.shape[1])
        if t.requires_grad:
            weight = weight * self.loss_parts.score_function(_FALL * t, self._redrawn(gamma, batch.draws))

        def of_block(logits: Tensor, tokens: Tensor, state: Tensor, gamma: Tensor) -> Tensor:
            nelbo = _FALL * _diffusion(logits, tokens, state, gamma)
            return torch.cat([nelbo[:, None], self.loss_parts.terms(logits, tokens)], 1)

        features = self.noisy_features(state, gamma, vocabulary)
        values = vocabulary.map_logits(of_block, features, batch.tokens, state, gamma[:, None])
        of_terms, metrics = self.loss_parts.sum_of_terms(values[..., 1:], weight)
        return Loss(((weight[:, None] * values[..., 0]).sum() + of_terms).to(features.hidden.dtype), metrics)

    def _expected(self, term: Term, tokens: Tensor, gamma: Tensor, draws: Draws, vocabulary: Vocabulary) -> Tensor:
        """Estimates a term's mean over the noise without bias, [B], from kept and from redrawn positions apart.

        The rarer kind has the larger terms, so a plain draw is very noisy. Here one random position is made to be of
        the kind. The mean over that kind's positions is then that of a typical one, and is weighted by its chance.
        """
        noise = self._random_tokens(draws, "noise")
        redrawn = self._redrawn(gamma, draws)
        order = self._uniform(draws, "forced")
        forced = order == order.amin(-1, keepdim=True)

        def mean(where_redrawn: Tensor, counted: Tensor) -> Tensor:
            state = torch.where(where_redrawn, noise, tokens)
            features = self.noisy_features(state, gamma, vocabulary)
            values = vocabulary.map_logits(term, features, tokens, state, gamma[:, None])
            return (values * counted).sum(-1) / counted.sum(-1)

        of_kept = mean(redrawn & ~forced, ~redrawn | forced)
        of_redrawn = mean(redrawn | forced, redrawn | forced)
        return torch.sigmoid(-gamma) * of_kept + torch.sigmoid(gamma) * of_redrawn

    @torch.no_grad()
    def nelbo_terms(self, tokens: Tensor, t: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, Tensor]:
        """The integral over training's times, and the terms for both ends. Without those it would be no bound."""
        rows = self.spec.model.vocab_rows
        gamma = _level(_EARLIEST_TIME + (1 - _EARLIEST_TIME) * t)
        lowest = _level(torch.full_like(gamma, _EARLIEST_TIME))
        at_clean = _FALL + rows * (1 - _FALL)  # V·Pr(k = y) at t = 1. Any other k has 0.999.
        prior = (at_clean * math.log(at_clean) + (rows - 1) * _FALL * math.log(_FALL)) / rows
        return {
            "reconstruction": self._expected(_reconstruction, tokens, lowest, draws.at(draws.step + 1), vocabulary),
            "diffusion": _FALL * (1 - _EARLIEST_TIME) * self._expected(_diffusion, tokens, gamma, draws, vocabulary),
            "prior": torch.full_like(gamma, prior),
        }

    def denoiser_calls(self, nfe: int) -> int:
        return nfe + 1

    @torch.no_grad()
    def draw_samples(self, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
        """Takes even steps of t, and a last one to a = 1. Given tokens stay clean, which approximates conditioning."""
        times = np.linspace(1, _END_TIME, self.denoiser_calls(sampling.nfe))

        def with_given(state: Tensor) -> Tensor:
            return state if sampling.given is None else sampling.given.written_over(state)

        state = with_given(self._random_tokens(draws, "start"))
        for call, (t, earlier) in enumerate(pairwise([*times.tolist(), 0.0])):
            state = with_given(self._step(state, t, earlier, draws.at(call), vocabulary, sampling.temperature))
        return state

    def _step(
        self, state: Tensor, t: float, earlier: float, draws: Draws, vocabulary: Vocabulary, temperature: float
    ) -> Tensor:
        """From a to the cleaner b, Pr(j) ∝ (a·[j = k] + (b − a)/V)·w_j, with w_j = b·p_j + (1 − b)/V.

        That is a mixture: a token moves with probability (b − a)/(Va·w_k + b − a), and is then drawn from w. The chance
        is greatest at p_k = 0, so the host knows the few positions that may move, and only they need the head.
        """
        rows = self.spec.model.vocab_rows
        a = 1 - _FALL * t
        b = 1 - _FALL * earlier
        gamma = _level(torch.full((len(state),), t, dtype=torch.float64, device=self.device))
        hidden = self.noisy_features(state, gamma, vocabulary).hidden
        uniforms = draws.precise_uniform("step", state.shape[1], 4).reshape(-1, 4)
        may_move = np.flatnonzero(uniforms[:, 0] < (b - a) / (b * (1 - a)))
        if not len(may_move):
            return state
        positions = to_device(may_move, self.device)
        move, source, from_p, from_all = to_device(uniforms[may_move], self.device).split(1, -1)
        features = Features.of(hidden.flatten(0, 1).index_select(0, positions)[:, None])
        present = state.take(positions)[:, None]
        p_k = torch.exp(-vocabulary.cross_entropy(features, present, temperature).double())
        moves = move < (b - a) / (a * (rows * b * p_k + 1 - b) + b - a)
        drawn = torch.where(source < b, vocabulary.draw(features, from_p, temperature), (from_all * rows).long())
        return state.flatten().index_copy(0, positions, torch.where(moves, drawn, present)[:, 0]).view_as(state)
