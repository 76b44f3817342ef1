"""The interface that training and evaluation use, and what variance-preserving formulations have in common.

γ is the log noise-to-signal ratio, one value a row: α² = sigmoid(−γ), σ² = sigmoid(γ), z = αx + σε.
Shapes: B rows, L tokens, d width, e state width, V vocabulary rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from langdit.model.blocked import BlockedVocabulary
from langdit.model.gates import confidence_of
from langdit.model.network import Network
from langdit.model.randomness import Draws, to_device
from langdit.model.vocabulary import Features, Precision, Vocabulary
from langdit.spec.settings import RunSpec


@dataclass(frozen=True)
class Batch:
    """Some rows of a step's global batch."""

    tokens: Tensor
    draws: Draws
    size: int
    """The rows of the whole global batch."""
    ramp: float = 1.0
    """r, the shortcut's warm-up factor."""


class Loss(NamedTuple):
    """These rows' share of the step's means: over micro-batches and workers, the shares add up."""

    value: Tensor
    metrics: dict[str, Tensor]


class RateGroup(NamedTuple):
    """Parameters that follow `train.schedule_lr` instead of the network's rate."""

    parameters: list[nn.Parameter]
    default_rate: float | None = None
    weight_decay: float = 0.0


def alpha_sigma(gamma: Tensor) -> tuple[Tensor, Tensor]:
    """α and σ, shaped to multiply [B, L, e]."""
    gamma = gamma.reshape(-1, 1, 1)
    return torch.sigmoid(-gamma).sqrt(), torch.sigmoid(gamma).sqrt()


def add_noise(x: Tensor, gamma: Tensor, noise: Tensor) -> Tensor:
    """z = αx + σε"""
    alpha, sigma = alpha_sigma(gamma)
    return alpha.to(x.dtype) * x + sigma.to(x.dtype) * noise


def prior_loss(x: Tensor, gamma: Tensor) -> Tensor:
    """½(α²‖x‖² + e(σ² − 1 − ln σ²)) a token, [B, L]. gamma is the highest level, [B] or [1]."""
    signal = torch.sigmoid(-gamma)[:, None]
    spread = -signal - nn.functional.logsigmoid(gamma)[:, None]
    return (signal * x.square().sum(-1) + x.shape[-1] * spread) / 2


class Formulation(nn.Module, ABC):
    """A whole model. A subclass gives its state, schedule, objective and sampling step; the rest follows."""

    precise_codebook = False
    """Whether the shortcut and x̂ stay in float32 under bfloat16, whatever the settings say."""
    trains_posterior_mean = False
    """Whether the loss has a regression on x̂, which the FLOP count of a plugin's formulation needs to know."""

    def __init__(self, spec: RunSpec, state_width: int) -> None:
        super().__init__()
        self.spec, self.state_width = spec, state_width
        self.network = Network(spec)

    @abstractmethod
    def codebook(self) -> Tensor:
        """C, [V, e]."""

    @abstractmethod
    def embed(self, z: Tensor, gamma: Tensor, self_cond: Tensor) -> Tensor:
        """The network's input [B, L, d]."""

    @abstractmethod
    def noise_level(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """γ(t) and γ′(t) in float64, rising from t = 0 to 1."""

    @abstractmethod
    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss: ...

    @abstractmethod
    def denoiser_calls(self, nfe: int) -> int:
        """The sampler's calls for `eval.nfe`. They sit at even steps of t."""

    @abstractmethod
    def transition(self, z: Tensor, mean: Tensor, gamma: Tensor, lower: Tensor, draws: Draws) -> Tensor:
        """One sampling step from level `gamma` to `lower`, given x̂. All are float64."""

    def rate_groups(self) -> list[RateGroup]:
        return []

    def finish_step(self, metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Called after each update with the global batch's metrics. Gives further values to log."""
        return {}

    def further_bounds(self, tokens: Tensor, draws: Draws, vocabulary: Vocabulary, steps: int) -> dict[str, Tensor]:
        """Costlier bounds a token, [B] each, on `eval.ode_rows` rows."""
        return {}

    @property
    def device(self) -> torch.device:
        return self.network.head.weight.device

    def vocabulary(self, codebook: Tensor | None = None, *, bfloat16: bool = False, plain: bool = False) -> Vocabulary:
        """The head and the codebook as they are now. Make one for each optimiser step or sampling run."""
        precise = self.precise_codebook or self.spec.shortcut.float32
        precision = Precision(
            bfloat16, bfloat16 and not precise, self.spec.resources.compile and self.device.type == "cuda"
        )
        kind = Vocabulary if plain else BlockedVocabulary
        return kind(
            self.network.head, self.codebook() if codebook is None else codebook, self.spec.shortcut.detach, precision
        )

    def features(
        self, z: Tensor, gamma: Tensor, self_cond: Tensor | None, vocabulary: Vocabulary, ramp: float = 1.0
    ) -> tuple[Features, Tensor]:
        """What the logits are made of, and the shortcut's multiplier a [B]. The query is r·a·(α/σ²)·z."""
        level = gamma.to(z.dtype).expand(len(z))
        inputs = self.embed(z, level, torch.zeros_like(z) if self_cond is None else self_cond)
        hidden, gain = self.network(inputs, level, vocabulary.precision.bfloat16_head)
        alpha, sigma = alpha_sigma(gamma)
        return Features(hidden, z * (ramp * gain[:, None, None] * (alpha / sigma**2).to(z.dtype))), gain

    def self_conditioned_rows(self, batch: Batch) -> NDArray[np.bool_]:
        """Evenly spaced rows of the global batch from a random offset, so that micro-batches keep their shapes."""
        offset = batch.draws.shared("self-conditioning").random()
        return np.diff(np.floor(np.arange(batch.size + 1) * self.spec.self_cond.fraction + offset)) > 0

    def gate_weights(self, entropy: Tensor, draws: Draws) -> Tensor:
        weights: Tensor = self.network.gate(confidence_of(entropy, self.spec.model.vocab_rows), draws)
        return weights

    def training_features(
        self, z: Tensor, gamma: Tensor, batch: Batch, vocabulary: Vocabulary
    ) -> tuple[Features, dict[str, Tensor]]:
        """The training pass, with x_sc = w·sg[x̂] on the self-conditioned rows, and the gates' metrics."""
        chosen = self.self_conditioned_rows(batch)
        positions = np.flatnonzero(chosen[batch.draws.rows])
        self_cond, weight_sum = None, z.new_zeros(())
        if len(positions):
            index = to_device(positions, z.device)
            with torch.no_grad():
                first, _ = self.features(z[index], gamma[index], None, vocabulary, batch.ramp)
                if getattr(self.network.gate, "reads_confidence", True):
                    mean, entropy = vocabulary.posterior(first)
                else:
                    mean, entropy = vocabulary.posterior_mean(first), first.query.new_zeros(first.query.shape[:2])
            weights = self.gate_weights(entropy, batch.draws.subset(positions.tolist()))
            self_cond = torch.zeros_like(z).index_copy(0, index, weights[..., None] * mean)
            weight_sum = weights.detach().mean(-1).sum()
        features, gain = self.features(z, gamma, self_cond, vocabulary, batch.ramp)
        metrics = {"gate/shortcut": gain.detach().sum() / batch.size}
        return features, metrics | {"gate/feedback": weight_sum / int(chosen.sum())} if chosen.any() else metrics

    def second_pass(self, z: Tensor, gamma: Tensor, vocabulary: Vocabulary) -> Features:
        """The pass whose x_sc is the plain x̂ of a first one. Gradients flow through both."""
        first, _ = self.features(z, gamma, None, vocabulary)
        return self.features(z, gamma, vocabulary.posterior_mean(first), vocabulary)[0]

    @torch.no_grad()
    def nelbo_terms(self, tokens: Tensor, t: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, Tensor]:
        """CE at the lowest γ, ½e^(−γ)·γ′(t)·‖x̂ − x‖² for a uniform t [B], and the prior. Each is [B], a token."""
        x = vocabulary.rows(tokens)
        lowest, highest = self.noise_level(t.new_tensor([0, 1]))[0].split(1)
        gamma, slope = self.noise_level(t)
        nearly_clean = add_noise(x, lowest, draws.normal("reconstruction", *x.shape[1:]))
        noisy = add_noise(x, gamma, draws.normal("diffusion", *x.shape[1:]))
        error = (vocabulary.posterior_mean(self.second_pass(noisy, gamma, vocabulary)) - x).square().sum(-1)
        return {
            "reconstruction": vocabulary.cross_entropy(self.second_pass(nearly_clean, lowest, vocabulary), tokens).mean(
                -1
            ),
            "diffusion": torch.exp(-gamma) * slope * error.mean(-1) / 2,
            "prior": prior_loss(x, highest).mean(-1),
        }

    def sampling_levels(self, nfe: int) -> Tensor:
        calls = self.denoiser_calls(nfe)
        return self.noise_level(torch.linspace(1, 0, calls, dtype=torch.float64, device=self.device))[0]

    def denoise(
        self,
        z: Tensor,
        gamma: Tensor,
        self_cond: Tensor | None,
        vocabulary: Vocabulary,
        temperature: float,
        gated: Draws | None,
    ) -> tuple[Tensor, Tensor]:
        """One sampling call: x̂, and what the next call is conditioned on. `gated` weights that by the run's gate."""
        features, _ = self.features(z.to(vocabulary.codebook.dtype), gamma, self_cond, vocabulary)
        if gated is None:
            mean = vocabulary.posterior_mean(features, temperature)
            return mean, mean
        mean, entropy = vocabulary.posterior(features, temperature)
        return mean, self.gate_weights(entropy, gated)[..., None] * mean

    @torch.no_grad()
    def sample(
        self,
        draws: Draws,
        vocabulary: Vocabulary,
        nfe: int,
        temperature: float = 1.0,
        weighted: bool = False,
        start: Tensor | None = None,
    ) -> Tensor:
        """Token ids [rows, L]. From z ~ N(0, I), each call takes a step, but the last, which takes the argmax."""
        levels = self.sampling_levels(nfe)
        z = (draws.normal("start", self.spec.data.length, self.state_width) if start is None else start).double()
        self_cond = None
        for call in range(len(levels) - 1):
            gated = draws.at(call) if weighted else None
            mean, self_cond = self.denoise(z, levels[call], self_cond, vocabulary, temperature, gated)
            z = self.transition(z, mean.double(), levels[call], levels[call + 1], draws.at(call))
        return vocabulary.argmax(self.features(z.to(vocabulary.codebook.dtype), levels[-1], self_cond, vocabulary)[0])
