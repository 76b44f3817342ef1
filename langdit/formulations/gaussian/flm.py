"""FLM, the flow language model: Gaussian diffusion on one-hot vectors, on a clock of how well they can be decoded.

Its state is (1 − s)·ε + s·onehot(y). That is z/(α + σ) here, and r = s/(1 − s) = α/σ. Its clock τ rises to 1 at the
clean end, so t = 1 − τ. This file uses only what a plugin may use.
Shapes: B rows, L tokens, V vocabulary rows.
"""

import math
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor, nn

from langdit.config.settings import RunSpec
from langdit.formulations.gaussian.noise import alpha_sigma, euler_step
from langdit.formulations.gaussian.one_hot import OneHotFormulation
from langdit.formulations.language_model import Batch, Loss
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.randomness import Draws, named, to_device
from langdit.registry.table import implements

_LEAST_RATIO = 1e-3
_LEAST_ERROR = 1e-5
"""The argmax of the cleanest state is wrong at most this often."""
_PIECES = 1024


class _Clock:
    """t in proportion to the chance that argmax z is wrong, as a table over even steps of r.

    A place is a share of the way along the table. Both directions interpolate it alike, so they are exact inverses.
    """

    def __init__(self, rows: int) -> None:
        self.highest = -math.sqrt(2) * NormalDist().inv_cdf(_LEAST_ERROR / rows)
        self.span = self.highest - _LEAST_RATIO
        ratios = np.linspace(self.highest, _LEAST_RATIO, _PIECES + 1)
        # The chance is ∫φ(x − r)·(1 − Φ(x)^(V−1))dx. On so smooth a function, an even grid is exact to rounding.
        x = np.arange(-8, self.highest + 8, 0.05)
        beaten = -np.expm1((rows - 1) * np.log([math.erfc(-each / math.sqrt(2)) / 2 for each in x]))
        wrong = np.exp(-np.square(x - ratios[:, None]) / 2) @ beaten
        self.times = (wrong - wrong[0]) / (wrong[-1] - wrong[0])

    def time_at(self, place: Tensor) -> tuple[Tensor, Tensor]:
        """Returns t, and its derivative by the place."""
        times = to_device(self.times, place.device)
        steps = place.double().clamp(0, 1) * _PIECES
        piece = steps.long().clamp_max(_PIECES - 1)
        rise = times.diff().take(piece)
        return times.take(piece) + (steps - piece) * rise, rise * _PIECES

    def ratio_at(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Returns r, and its derivative by t."""
        times = to_device(self.times, t.device)
        t = t.double().contiguous()
        piece = torch.bucketize(t.detach(), times[1:-1], right=True)
        slope = 1 / (times.diff().take(piece) * _PIECES)
        place = piece.double() / _PIECES + (t - times.take(piece)) * slope
        return self.highest - self.span * place, -self.span * slope


@implements("formulation", "flm")
class FLM(OneHotFormulation):
    """The flow language model: a noisy one-hot state, trained on cross-entropy and sampled with Euler steps.

    Args:
        spec: The run's settings.

    Example:
        @plugins.formulation("told-gamma")
        class Mine(plugins.FLM):
            def network_level(self, gamma):
                return gamma
    """

    precise_input = False

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        limit = 1 / math.sqrt(spec.model.width)
        table = torch.empty(spec.model.vocab_rows, spec.model.width)
        self.embedding = nn.Parameter(named("embedding", table.uniform_, -limit, limit))
        self._clock = _Clock(spec.model.vocab_rows)

    def embed(self, z: Tensor, gamma: Tensor, self_cond: Tensor) -> Tensor:
        alpha, sigma = alpha_sigma(gamma)
        return z @ self.embedding / (alpha + sigma)

    def detached_input_flops(self) -> int:
        return 2 * self.embedding.numel()

    def noise_level(self, t: Tensor) -> tuple[Tensor, Tensor]:
        ratio, slope = self._clock.ratio_at(t)
        return -2 * ratio.log(), -2 * slope / ratio

    def network_level(self, gamma: Tensor) -> Tensor:
        """τ"""
        ratio = torch.exp(-gamma.double() / 2)
        return 1 - self._clock.time_at((self._clock.highest - ratio) / self._clock.span)[0]

    def held_out_times(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Even in r, where the integrand is at most 2r. Even in τ, a rare row near the clean end would outweigh all."""
        return self._clock.time_at(t)

    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss:
        t = self.loss_parts.times(batch.uniform())
        gamma = self.noise_level(t)[0]
        z = self.noisy_state(batch.tokens, gamma, batch.draws, vocabulary)
        features = self.noisy_features(z, gamma, vocabulary)
        weight = self.loss_parts.weight(t, gamma).to(z.dtype) / (batch.size * batch.tokens.shape[1])
        losses, metrics = self.loss_parts.cross_entropy(vocabulary, features, batch.tokens, weight)
        return Loss(losses.total, metrics)

    def denoiser_calls(self, nfe: int) -> int:
        return nfe

    def sampling_levels(self, nfe: int) -> Tensor:
        """Each call starts one of N even steps of τ. The last step would end at x̂, so that call is the argmax."""
        calls = self.denoiser_calls(nfe)
        return self.noise_level(1 - torch.arange(calls, dtype=torch.float64, device=self.device) / calls)[0]

    def transition(self, z: Tensor, mean: Tensor, gamma: Tensor, lower: Tensor, draws: Draws) -> Tensor:
        return euler_step(z, mean, gamma, lower)
