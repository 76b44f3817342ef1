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
from langdit.model.head.vocabulary import Features, Vocabulary
from langdit.model.layers import ZeroLinear
from langdit.model.randomness import Draws, named, to_device
from langdit.registry.table import implements
from langdit.registry.traits import LANGFLOW, LangFlowSettings

CUTOFF = 1e-5
_SMALLEST_BETA = 1e-3
# The release's starting values belong to width 768, s = 1 and GPT-2's vocabulary.
_RELEASED_MU, _RELEASED_WIDTH = 4.723, 768
_RELEASED_ENTROPY, _RELEASED_ROWS = 7.02, 50257


class GumbelSchedule(nn.Module):
    def __init__(self, mu: float, beta: float, entropy: float) -> None:
        super().__init__()
        self.mu, self.beta, self.entropy = (nn.Parameter(torch.tensor(value)) for value in (mu, beta, entropy))

    def gamma(self, u: Tensor) -> Tensor:
        """γ(u) = μ − β·ln(−ln u), without gradient."""
        return self.mu.detach() - self.beta.detach() * torch.log(-torch.log(u.double().clamp(CUTOFF, 1 - CUTOFF)))

    def expected_loss(self, gamma: Tensor) -> Tensor:
        """H·exp(−exp(−(γ − μ)/β))"""
        return self.entropy * torch.exp(-torch.exp((self.mu - gamma) / self.beta))


@implements("formulation", "langflow")
class LangFlow(Formulation):
    traits = LANGFLOW
    precise_input = False  # z itself is added in float32, as in every residual branch.

    def __init__(self, spec: RunSpec) -> None:
        width, rows, settings = spec.model.width, spec.model.vocab_rows, spec.formulation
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

    def held_out_times(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """γ gets a logistic density. The Gumbel's is so thin at low noise that one row there can add 0.1 nats.

        The logistic quantile v has γ = μ + β·logit(v), which is the Gumbel quantile u = exp(1 − 1/v).
        """
        lowest, highest = (1 / (1 - math.log(u)) for u in (CUTOFF, 1 - CUTOFF))
        v = lowest + (highest - lowest) * t.double()
        u, span = torch.exp(1 - 1 / v), 1 - 2 * CUTOFF
        return (u - CUTOFF) / span, (highest - lowest) * u / (span * v**2)

    def training_levels(self, batch: Batch) -> Tensor:
        """One stratum of u a row. They are dealt out at random, so that γ is independent of self-conditioning."""
        return self.schedule.gamma(to_device(batch.draws.stratified("levels", batch.size), self.device))

    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss:
        """Mean token CE + the mean over rows of (expected_loss(γ) − sg[the row's CE])²."""
        z, gamma = noised(self, batch, vocabulary)
        features, metrics = self.training_features(z, gamma, batch, vocabulary)
        return loss_of(self, features, metrics, gamma, batch.tokens, batch.size, vocabulary)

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


def noised(model: LangFlow, batch: Batch, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """z and γ"""
    x = vocabulary.rows(batch.tokens)
    gamma = model.training_levels(batch).to(x.dtype)
    return add_noise(x, gamma, batch.draws.normal("noise", *x.shape[1:])), gamma


def loss_of(
    model: LangFlow,
    features: Features,
    metrics: dict[str, Tensor],
    gamma: Tensor,
    tokens: Tensor,
    batch_size: int,
    vocabulary: Vocabulary,
) -> Loss:
    losses = vocabulary.loss(features, tokens, torch.full_like(gamma, 1 / (batch_size * tokens.shape[1])))
    misfit = (model.schedule.expected_loss(gamma) - losses.cross_entropy.mean(-1)).square().sum() / batch_size
    parts = {"train/cross_entropy": losses.total.detach(), "train/schedule_loss": misfit.detach()}
    return Loss(losses.total + misfit, metrics | parts)
