"""LangFlow: cross-entropy under a learned Gumbel schedule, sampled with Euler–EDM steps."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from langdit.config.settings import RunSpec
from langdit.formulations.gaussian.codebook import normalise_rows
from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.gaussian.noise import add_noise, euler_step
from langdit.formulations.gaussian.ode import ode_bound
from langdit.formulations.language_model import Batch, Loss, RateGroup
from langdit.model.corrections import note
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.layers import ZeroLinear
from langdit.model.randomness import Draws, named
from langdit.registry.table import implements
from langdit.registry.traits import LANGFLOW, LangFlowSettings

CUTOFF = 1e-5
_SMALLEST_BETA = 1e-3
# LangFlow's published starting values belong to width 768, s = 1 and GPT-2's vocabulary.
_RELEASED_MU = 4.723
_RELEASED_WIDTH = 768
_RELEASED_ENTROPY = 7.02
_RELEASED_ROWS = 50257


class GumbelSchedule(nn.Module):
    """LangFlow's learned noise schedule: a Gumbel distribution of γ, fitted to the loss at each level."""

    def __init__(self, mu: float, beta: float, entropy: float) -> None:
        super().__init__()
        self.mu = nn.Parameter(torch.tensor(mu))
        self.beta = nn.Parameter(torch.tensor(beta))
        self.entropy = nn.Parameter(torch.tensor(entropy))

    def gamma(self, u: Tensor) -> Tensor:
        """Returns the level at quantile u, without gradient: γ(u) = μ − β·ln(−ln u)."""
        return self.mu.detach() - self.beta.detach() * torch.log(-torch.log(u.double().clamp(CUTOFF, 1 - CUTOFF)))

    def expected_loss(self, gamma: Tensor) -> Tensor:
        """Returns the loss that the schedule predicts at a level: H·exp(−exp(−(γ − μ)/β))."""
        return self.entropy * torch.exp(-torch.exp((self.mu - gamma) / self.beta))


@implements("formulation", "langflow")
class LangFlow(Formulation):
    """LangFlow, the default formulation: a state as wide as the network, trained on cross-entropy.

    Args:
        spec: The run's settings.

    Example:
        @plugins.formulation("high-noise")
        class Mine(plugins.LangFlow):
            def noise_level(self, t):
                gamma, slope = super().noise_level(t)
                return gamma + 1, slope
    """

    traits = LANGFLOW
    precise_input = False  # z itself is added in float32, as in every residual branch.

    def __init__(self, spec: RunSpec) -> None:
        width = spec.model.width
        rows = spec.model.vocab_rows
        settings = spec.formulation
        assert isinstance(settings, LangFlowSettings)
        super().__init__(spec, state_width=width)
        self.row_norm = settings.codebook_scale * math.sqrt(width)
        limit = 1 / math.sqrt(width)
        self.embedding = nn.Parameter(named("embedding", torch.empty(rows, width).uniform_, -limit, limit))
        self.input = ZeroLinear(2 * width, width, bias=False)
        # The useful noise range moves with the codebook's norm.
        mu = _RELEASED_MU + math.log(self.row_norm**2 / _RELEASED_WIDTH) if settings.mu is None else settings.mu
        entropy = settings.entropy or _RELEASED_ENTROPY * math.log(rows) / math.log(_RELEASED_ROWS)
        self.schedule = GumbelSchedule(mu, settings.beta, entropy)

    def codebook(self) -> Tensor:
        return normalise_rows(self.embedding, self.row_norm)

    def embed(self, z: Tensor, gamma: Tensor, self_cond: Tensor) -> Tensor:
        """h = z + W·[z ; x_sc]"""
        projected: Tensor = self.input(torch.cat([z, self_cond], dim=-1))
        return z + projected

    def noise_level(self, t: Tensor) -> tuple[Tensor, Tensor]:
        span = 1 - 2 * CUTOFF
        u = CUTOFF + span * t.double()
        return self.schedule.gamma(u), -span * self.schedule.beta.detach() / (u * u.log())

    _built_in_level = noise_level

    def held_out_times(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """γ gets a logistic density. The Gumbel's is so thin at low noise that one row there can add 0.1 nats.

        The logistic quantile v has γ = μ + β·logit(v), which is the Gumbel quantile u = exp(1 − 1/v).
        """
        lowest, highest = (1 / (1 - math.log(u)) for u in (CUTOFF, 1 - CUTOFF))
        v = lowest + (highest - lowest) * t.double()
        u = torch.exp(1 - 1 / v)
        span = 1 - 2 * CUTOFF
        return (u - CUTOFF) / span, (highest - lowest) * u / (span * v**2)

    def training_levels(self, batch: Batch) -> Tensor:
        """Draws γ [B], one stratum a row. Strata are dealt out at random, so γ is independent of self-conditioning."""
        return self._level_at(self.loss_parts.times(batch.uniform()))

    _built_in_training_levels = training_levels

    def _level_at(self, quantile: Tensor) -> Tensor:
        if self.noise_level == self._built_in_level:
            return self.schedule.gamma(quantile)  # From the quantile to t and back would round.
        note("noise_level")
        return self.noise_level(((quantile - CUTOFF) / (1 - 2 * CUTOFF)).clamp(0, 1))[0]

    def _weighted_levels(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """γ and the loss weight, [B] each. A subclass that draws its own levels has no t, and so no weight."""
        if self.training_levels != self._built_in_training_levels:
            gamma = self.training_levels(batch)
            return gamma, torch.ones_like(gamma)
        t = self.loss_parts.times(batch.uniform())
        gamma = self._level_at(t)
        return gamma, self.loss_parts.weight(t, gamma)

    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss:
        """Mean token CE + the mean over rows of (expected_loss(γ) − sg[the row's CE])².

        The schedule is fitted to the plain CE, without the loss weight and the further terms.
        """
        x = vocabulary.rows(batch.tokens)
        gamma, factor = (each.to(x.dtype) for each in self._weighted_levels(batch))
        z = add_noise(x, gamma, batch.draws.normal("noise", *x.shape[1:]))
        features, metrics = self.training_features(z, gamma, batch, vocabulary)
        weight = factor * (1 / (batch.size * batch.tokens.shape[1]))
        losses, terms = self.loss_parts.cross_entropy(vocabulary, features, batch.tokens, weight)
        # Times that learn must not move to where the schedule fits best.
        expected = self.schedule.expected_loss(gamma.detach() if self.loss_parts.chosen("times") else gamma)
        schedule_loss = (expected - losses.cross_entropy.mean(-1)).square().sum() / batch.size
        parts = {
            "train/cross_entropy": losses.cross_entropy.double().mean(),
            "train/schedule_loss": batch.mean_of(schedule_loss),
        }
        return Loss(losses.total + schedule_loss, metrics | parts | terms)

    def rate_groups(self) -> list[RateGroup]:
        return [RateGroup(list(self.schedule.parameters()))]

    def finish_step(self, metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self.schedule.beta.detach().clamp_(min=_SMALLEST_BETA)
        return {f"schedule/{name}": value.detach() for name, value in self.schedule.named_parameters()}

    def denoiser_calls(self, nfe: int) -> int:
        return nfe

    def transition(self, z: Tensor, mean: Tensor, gamma: Tensor, lower: Tensor, draws: Draws) -> Tensor:
        return euler_step(z, mean, gamma, lower)

    def further_bounds(self, tokens: Tensor, draws: Draws, vocabulary: Vocabulary, steps: int) -> dict[str, Tensor]:
        return {"ode_bound": ode_bound(self, tokens, draws, vocabulary, steps)}
