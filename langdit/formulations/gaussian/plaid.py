"""Plaid-style: a narrow state, trained on the three-term NELBO under a learned schedule, sampled with DDPM steps."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from langdit.config.cost_formulas import PLAID_NOISE_FEATURES, PLAID_SCHEDULE_WIDTH
from langdit.config.settings import RunSpec
from langdit.formulations.gaussian.codebook import normalise_rows
from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.gaussian.noise import add_noise, alpha_sigma, ddpm_step, prior_loss
from langdit.formulations.language_model import Batch, Loss, RateGroup
from langdit.model.corrections import note
from langdit.model.head.vocabulary import Regression, Vocabulary
from langdit.model.layers import ZeroLinear
from langdit.model.randomness import Draws, named, to_device
from langdit.registry.table import implements
from langdit.registry.traits import PLAID, PlaidSettings

_RATE = 1e-2
_END_POINT_DECAY = 0.1
_MOMENT_DECAY = 0.997
_MOMENTS = ("train/reconstruction", "train/diffusion", "train/reconstruction_squared", "train/diffusion_squared")
_LEAST_FACTOR = 2.0**-40
"""A loss weight of zero is raised to this. The network learns nothing from such a row, and the schedule still does."""


class _Split(NamedTuple):
    """What each row of a micro-batch estimates, [B] each."""

    reconstructs: Tensor
    reconstruction_share: Tensor
    diffusion_share: Tensor
    t: Tensor
    """Evenly spaced over the diffusion rows, and 0 on the others."""
    frozen: Tensor
    """The self-conditioned rows, which train neither schedule nor codebook."""

    def held(self, value: Tensor) -> Tensor:
        """Returns the value [B, …], detached on the frozen rows."""
        return torch.where(self.frozen.view(-1, *[1] * (value.ndim - 1)), value.detach(), value)


class _Estimate(NamedTuple):
    """A pass's loss and metrics, and each row's two terms [B], without weight or gradient."""

    value: Tensor
    metrics: dict[str, Tensor]
    reconstruction: Tensor
    diffusion: Tensor


def _varying_only_with(t: Tensor, value: Tensor) -> Tensor:
    """Returns a function's value at t [B], with a gradient into t and none into the function's own weights."""
    if not (t.requires_grad and value.requires_grad):
        return value.detach()
    (derivative,) = torch.autograd.grad(value.sum(), t, retain_graph=True, materialize_grads=True)
    return value.detach() + derivative * (t - t.detach())


class MonotoneShape(nn.Module):
    """shape(t) = (g(t) − g(0))/(g(1) − g(0)), with g(t) = 0.01·softplus(w₂)·tanh(softplus(w₁)(t − ½) + b₁)."""

    def __init__(self) -> None:
        super().__init__()
        self.w1, self.b1, self.w2 = (nn.Parameter(torch.randn(PLAID_SCHEDULE_WIDTH)) for _ in range(3))

    def forward(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """shape(t) and its derivative, in float64."""
        inner = functional.softplus(self.w1.double())
        outer = 0.01 * functional.softplus(self.w2.double())
        ends = torch.arange(2, dtype=torch.float64, device=t.device)
        hidden = torch.tanh(inner * (torch.cat([ends, t.double()])[:, None] - 0.5) + self.b1.double())
        g = hidden @ outer
        return (g[2:] - g[0]) / (g[1] - g[0]), (1 - hidden[2:] ** 2) @ (outer * inner) / (g[1] - g[0])


@implements("formulation", "plaid")
class Plaid(Formulation):
    """The Plaid-style formulation: a narrow state, trained on the NELBO under a learned schedule.

    Args:
        spec: The run's settings.

    Example:
        @plugins.formulation("half-steps")
        class Mine(plugins.Plaid):
            def denoiser_calls(self, nfe):
                return nfe // 2 + 1
    """

    traits = PLAID
    # e^(−γ) reaches thousands and multiplies ‖x̂ − x‖², so bfloat16's rounding of x̂ would show in the loss.
    precise_codebook = True
    trains_posterior_mean = True
    summed_metrics = (*_MOMENTS, "train/reconstruction_rows")
    moments: Tensor
    """Running means of the two per-row losses and their squares, and last their weight, for bias correction."""

    def __init__(self, spec: RunSpec) -> None:
        width = spec.model.width
        settings = spec.formulation
        assert isinstance(settings, PlaidSettings)
        super().__init__(spec, settings.state_width)
        rows = named("embedding", torch.randn, spec.model.vocab_rows, self.state_width)
        self.embedding = nn.Parameter(functional.normalize(rows, dim=-1))
        self.state_input = named("state_input", nn.Linear, self.state_width, width, bias=False)
        self.self_cond_input = ZeroLinear(self.state_width, width, bias=False)
        self.noise_input = ZeroLinear(PLAID_NOISE_FEATURES, width, bias=False)
        self.shape = named("shape", MonotoneShape)
        self.gamma_0 = nn.Parameter(torch.tensor(settings.gamma_0))
        self.gamma_1 = nn.Parameter(torch.tensor(settings.gamma_1))
        self.register_buffer("moments", torch.zeros(len(_MOMENTS) + 1, dtype=torch.float64))

    def detached_input_flops(self) -> int:
        return 2 * self.state_width * self.spec.model.width

    def codebook(self) -> Tensor:
        return normalise_rows(self.embedding, 1.0)

    def embed(self, z: Tensor, gamma: Tensor, self_cond: Tensor) -> Tensor:
        """h = W_z·z/√(α²/e + σ²) + W_sc·(√e·x_sc) + W_γ·[sin γf, cos γf], with f = exp(linspace(−5, 5, 32))."""
        alpha, sigma = alpha_sigma(gamma)
        frequencies = torch.linspace(-5, 5, PLAID_NOISE_FEATURES // 2, dtype=z.dtype, device=z.device).exp()
        angles = gamma[:, None, None] * frequencies
        h: Tensor = (
            self.state_input(z / (alpha**2 / self.state_width + sigma**2).sqrt())
            + self.self_cond_input(math.sqrt(self.state_width) * self_cond)
            + self.noise_input(torch.cat([angles.sin(), angles.cos()], dim=-1))
        )
        return h

    def noise_level(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """γ = γ₀ + (γ₁ − γ₀)·shape(t), and γ′."""
        shape, slope = self.shape(t)
        span = self.gamma_1.double() - self.gamma_0.double()
        return self.gamma_0.double() + span * shape, span * slope

    _built_in_level = noise_level

    def probe_levels(self, t: Tensor) -> Tensor:
        """Even steps between the end points, since the schedule's shape starts at random."""
        lowest, highest = self.noise_level(t.new_tensor([0, 1]))[0].unbind()
        return lowest + (highest - lowest) * t

    def _highest_level(self) -> Tensor:
        if self.noise_level == self._built_in_level:
            return self.gamma_1.double()  # By way of the shape it would round.
        note("noise_level")
        return self.noise_level(torch.ones(1, dtype=torch.float64, device=self.device))[0]

    def reconstruction_rows(self, batch_size: int) -> Tensor:
        """n = clamp(round(B·s_rec/(s_rec + s_diff)), 1, B − 1). A tensor, so that the host never waits for it."""
        means, squares = (self.moments[:-1] / self.moments[-1]).chunk(2)
        deviations = (squares - means**2).clamp_min(0).sqrt()
        share = (deviations[0] / deviations.sum()).nan_to_num(0)  # 0/0 before the first step, which has n = 1.
        return (batch_size * share).round().clamp(1, batch_size - 1)

    def _split(self, batch: Batch) -> _Split:
        draws = batch.draws
        n = self.reconstruction_rows(batch.size)
        index = to_device(np.asarray(draws.rows, dtype=np.float64), self.device)
        reconstructs = index < n
        t = torch.where(reconstructs, 0, (index - n + draws.shared("levels").random()) / (batch.size - n))
        frozen = to_device(self.self_conditioned_rows(batch)[draws.rows], self.device)
        return _Split(reconstructs, reconstructs / n, ~reconstructs / (batch.size - n), t, frozen)

    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss:
        """The first n rows estimate CE at γ₀, the others ½e^(−γ)·γ′(t)·‖x̂ − x‖², and all of them the prior.

        The schedule always learns from the unweighted loss at even times. Otherwise it would undo a loss weight or
        other times, by moving the loss to where it counts least.
        """
        split = self._split(batch)
        of_shape: list[Tensor] = []
        with self.shape.register_forward_hook(lambda module, inputs, outputs: of_shape.extend(outputs)):
            gamma, slope = map(split.held, self.noise_level(split.t))
        estimate = self._at_other_times if self.loss_parts.chosen("times") else self._at_even_times
        value, metrics, reconstruction, diffusion = estimate(batch, vocabulary, split, gamma, slope)
        # The NELBO does not depend on the shape, so the shape minimises the second moment: ∂(ℓ²) = 2ℓ·∂ℓ.
        factor = torch.where(split.reconstructs, 0, 2 * diffusion)
        for output in of_shape:
            if output.requires_grad and output.shape == factor.shape:
                output.register_hook(lambda gradient: gradient * factor)
        terms = ((split.reconstruction_share, reconstruction), (split.diffusion_share, diffusion))
        moments = [(share * term**power).sum() for power in (1, 2) for share, term in terms]
        metrics |= dict(zip(_MOMENTS, moments, strict=True))
        return Loss(value, metrics | {"train/reconstruction_rows": split.reconstructs.sum()})

    def _at_even_times(
        self, batch: Batch, vocabulary: Vocabulary, split: _Split, gamma: Tensor, slope: Tensor
    ) -> _Estimate:
        """One pass serves network and schedule. Rows do not interact, so the weight divides out of a row's gradient."""
        if not self.loss_parts.chosen("loss_weight"):
            return self._estimate(batch, vocabulary, split, gamma, slope, 1.0)
        factor = self.loss_parts.weight(split.t, gamma).clamp_min(_LEAST_FACTOR)
        divisor = factor.detach()
        for level in (gamma, slope):
            if level.requires_grad:
                level.register_hook(lambda gradient: gradient / divisor)
        return self._estimate(batch, vocabulary, split, gamma, slope, factor)

    def _at_other_times(
        self, batch: Batch, vocabulary: Vocabulary, split: _Split, gamma: Tensor, slope: Tensor
    ) -> _Estimate:
        """The schedule gets a pass of its own, since the chosen times need not cover its range."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):  # Both get the same dropout.
            even = self._estimate(batch, vocabulary, split, gamma, slope, 1.0)
        learned = [level for level in (gamma, slope) if level.requires_grad]
        gradients = torch.autograd.grad(even.value, learned) if learned else ()
        t = torch.where(split.reconstructs, 0, self.loss_parts.times(split.t))
        gamma, slope = (split.held(_varying_only_with(t, level)) for level in self.noise_level(t))
        own = self._estimate(batch, vocabulary, split, gamma, slope, self.loss_parts.weight(t, gamma))
        value = own.value
        for level, gradient in zip(learned, gradients, strict=True):
            value = value + ((level - level.detach()) * gradient).sum().to(value.dtype)  # Zero, with that gradient.
        return even._replace(value=value, metrics=own.metrics)

    def _estimate(
        self, batch: Batch, vocabulary: Vocabulary, split: _Split, gamma: Tensor, slope: Tensor, factor: Tensor | float
    ) -> _Estimate:
        """Runs the network at these levels. `factor` weights each row's term, but not its prior."""
        length = batch.tokens.shape[1]
        x = split.held(vocabulary.rows(batch.tokens))
        z = add_noise(x, gamma, batch.draws.normal("noise", *x.shape[1:]))
        features, metrics = self.training_features(z, gamma, batch, vocabulary)
        error_weight = torch.exp(-gamma) * slope / 2
        regression = Regression(x, (factor * split.diffusion_share * error_weight / length).to(x.dtype), split.frozen)
        weight = (factor * split.reconstruction_share / length).to(x.dtype)
        losses, terms = self.loss_parts.cross_entropy(vocabulary, features, batch.tokens, weight, regression)
        prior = prior_loss(x, split.held(self._highest_level().expand(len(x)))).mean(-1).sum() / batch.size
        return _Estimate(
            losses.total + prior.to(x.dtype),
            metrics | terms | {"train/prior": batch.mean_of(prior)},
            losses.cross_entropy.double().mean(-1),
            error_weight.detach() * losses.squared_error.mean(-1),
        )

    def loss_part_flops(self, call_flops: float) -> float:
        """The schedule's own pass is a first pass on some rows, a forward, and a backward to the inputs alone."""
        passes = 2 + self.spec.self_cond.fraction if self.loss_parts.chosen("times") else 0
        return super().loss_part_flops(call_flops) + passes * call_flops

    def rate_groups(self) -> list[RateGroup]:
        return [
            RateGroup([self.embedding, *self.shape.parameters()], _RATE),
            RateGroup([self.gamma_0, self.gamma_1], _RATE, _END_POINT_DECAY),
        ]

    def finish_step(self, metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        latest = torch.stack([*(metrics[name] for name in _MOMENTS), self.moments.new_ones(())])
        self.moments.lerp_(latest.to(self.moments.dtype), 1 - _MOMENT_DECAY)
        return {"schedule/gamma_0": self.gamma_0.detach(), "schedule/gamma_1": self.gamma_1.detach()}

    def denoiser_calls(self, nfe: int) -> int:
        return nfe + 1

    def transition(self, z: Tensor, mean: Tensor, gamma: Tensor, lower: Tensor, draws: Draws) -> Tensor:
        return ddpm_step(z, mean, gamma, lower, draws)
