"""LangFlow: cross-entropy under a learned Gumbel schedule, sampled with Euler–EDM steps."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import cast

import torch
from torch import Tensor, nn

from langdit.formulations.gaussian.codebook import normalise_rows
from langdit.formulations.gaussian.formulation import Feedback, Formulation
from langdit.formulations.gaussian.noise import add_noise, euler_step
from langdit.formulations.gaussian.ode import ode_bound
from langdit.formulations.language_model import Batch, Loss, RateGroup
from langdit.model.gates import ShuffledGate
from langdit.model.layers import ZeroLinear
from langdit.model.network import prepare_compiler
from langdit.model.randomness import Draws, named, to_device
from langdit.model.vocabulary import Features, Vocabulary
from langdit.spec.families import LANGFLOW, LangFlowSettings
from langdit.spec.settings import RunSpec

CUTOFF = 1e-5
_SMALLEST_BETA = 1e-3
# The release's starting values belong to width 768, s = 1 and GPT-2's vocabulary.
_RELEASED_MU, _RELEASED_WIDTH = 4.723, 768
_RELEASED_ENTROPY, _RELEASED_ROWS = 7.02, 50257
# One graph holds all logits at once, and takes longer to compile with every block.
_MOST_WHOLE_LOGITS, _MOST_WHOLE_DEPTH = 2**24, 4
_MOST_WHOLE_GRAPHS = 4096
"""A process may train every variant of a large sweep. Past its limit torch stops compiling, and rounds otherwise."""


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
        self._compiled_whole = False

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
        # The lookup stays outside the compiled graph, whose threads would add up its gradient in any order.
        x = vocabulary.rows(batch.tokens)
        gamma = self.training_levels(batch).to(x.dtype)
        z = add_noise(x, gamma, batch.draws.normal("noise", *x.shape[1:]))
        if self._compiled_whole:
            ramp = cast(float, x.new_tensor(batch.ramp))  # A tensor is an input of the graph, and no constant in it.
            return _compiled_loss()(self, z, gamma, batch.tokens, self._feedback(batch), ramp, vocabulary)
        features, metrics = self.training_features(z, gamma, batch, vocabulary)
        return self._loss_of(features, metrics, gamma, batch.tokens, batch.size, vocabulary)

    def _loss_of(
        self,
        features: Features,
        metrics: dict[str, Tensor],
        gamma: Tensor,
        tokens: Tensor,
        size: int,
        vocabulary: Vocabulary,
    ) -> Loss:
        losses = vocabulary.loss(features, tokens, torch.full_like(gamma, 1 / (size * tokens.shape[1])))
        misfit = (self.schedule.expected_loss(gamma) - losses.cross_entropy.mean(-1)).square().sum() / size
        parts = {"train/cross_entropy": losses.total.detach(), "train/schedule_loss": misfit.detach()}
        return Loss(losses.total + misfit, metrics | parts)

    def compile_training(self) -> bool:
        spec = self.spec
        logits = spec.train.batch * spec.data.length * spec.model.vocab_rows
        small = logits <= _MOST_WHOLE_LOGITS and spec.model.depth <= _MOST_WHOLE_DEPTH
        # The shuffled gate draws on the host, and a plugin may.
        on_host = isinstance(self.network.gate, ShuffledGate) or bool(spec.plugin_ids)
        self._compiled_whole = small and not on_host and self.device.type == "cpu" and spec.train.precision == "fp32"
        return self._compiled_whole or super().compile_training()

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


def _whole_loss(
    model: LangFlow, z: Tensor, gamma: Tensor, tokens: Tensor, feedback: Feedback, ramp: float, plain: Vocabulary
) -> Loss:
    """It reads no seed and no step, so one graph serves them all."""
    features, metrics = model._fed_back(z, gamma, feedback, ramp, plain)
    return model._loss_of(features, metrics, gamma, tokens, feedback.batch_size, plain)


@cache
def _compiled_loss() -> Callable[..., Loss]:
    prepare_compiler()
    torch._dynamo.config.accumulated_recompile_limit = _MOST_WHOLE_GRAPHS
    compiler: Callable[..., Callable[..., Loss]] = torch.compile  # Its annotations lack the limit.
    return compiler(_whole_loss, dynamic=False, recompile_limit=_MOST_WHOLE_GRAPHS)
