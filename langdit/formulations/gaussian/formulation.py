"""What Gaussian formulations share: the denoiser, with its shortcut and self-conditioning.

Shapes: B rows, L tokens, d width, e state width, V vocabulary rows.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from langdit.config import cost_formulas as formulas
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.formulations.gaussian import held_out, samplers
from langdit.formulations.gaussian.feedback import choose_feedback, fed_back
from langdit.formulations.gaussian.noise import alpha_sigma
from langdit.formulations.gaussian.replacement import Replacement
from langdit.formulations.language_model import Batch, Given, LanguageModel, Sampling, SamplingStep
from langdit.model.counting import count_flops, count_parameters
from langdit.model.gates import confidence_of
from langdit.model.head.vocabulary import Features, Vocabulary
from langdit.model.network import Network
from langdit.model.randomness import Draws
from langdit.registry.traits import GAUSSIAN


class Formulation(LanguageModel):
    """A subclass gives its state, schedule, objective and sampling step; the rest follows."""

    traits = GAUSSIAN
    precise_codebook = False
    """Whether the shortcut and x̂ stay in float32 under bfloat16, whatever the settings say."""
    precise_input = True
    """Whether `embed` stays in float32 under bfloat16."""
    trains_posterior_mean = False
    """Whether the loss has a regression on x̂, which the FLOP count of a plugin's formulation needs to know."""

    def __init__(self, spec: RunSpec, state_width: int) -> None:
        super().__init__(spec)
        self.state_width = state_width
        self.network = Network(spec)
        self._replacement: Replacement | None = None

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
    def denoiser_calls(self, nfe: int) -> int:
        """The sampler's calls for `eval.nfe`. They sit at even steps of t."""

    @abstractmethod
    def transition(self, z: Tensor, mean: Tensor, gamma: Tensor, lower: Tensor, draws: Draws) -> Tensor:
        """One sampling step from level `gamma` to `lower`, given x̂. All are float64."""

    def vocabulary(self, codebook: Tensor | None = None, *, bfloat16: bool = False, plain: bool = False) -> Vocabulary:
        """The head and the codebook as they are now. Make one for each optimiser step or sampling run."""
        precise = self.precise_codebook or self.spec.shortcut.float32
        codebook = self.codebook() if codebook is None else codebook
        return self._vocabulary_of(codebook, self.spec.shortcut.detach, bfloat16, bfloat16 and not precise, plain)

    @contextmanager
    def vocabulary_for_step(self, *, bfloat16: bool, plain: bool) -> Iterator[Vocabulary]:
        # The codebook is normalised once. Micro-batches add up their gradients in this leaf.
        codebook = self.codebook()
        leaf = codebook.detach().requires_grad_()
        yield self.vocabulary(leaf, bfloat16=bfloat16, plain=plain)
        if codebook.requires_grad and leaf.grad is not None:
            codebook.backward(leaf.grad)

    def training_batch(self, tokens: Tensor, draws: Draws) -> Batch:
        warmup = self.spec.shortcut.warmup
        return Batch(tokens, draws, self.spec.train.batch, min(draws.step / warmup, 1) if warmup else 1)

    def features(
        self, z: Tensor, gamma: Tensor, self_cond: Tensor | None, vocabulary: Vocabulary, ramp: float = 1.0
    ) -> tuple[Features, Tensor]:
        """What the logits are made of, and the shortcut's multiplier a [B]. The query is r·a·(α/σ²)·z."""
        if self._replacement is not None:
            z, self_cond = self._replacement.applied(z, gamma, self_cond)
        level = gamma.to(z.dtype).expand(len(z))
        bfloat16 = vocabulary.precision.bfloat16_head
        with torch.autocast(
            "cuda" if z.is_cuda else "cpu", torch.bfloat16, enabled=bfloat16 and not self.precise_input
        ):
            inputs = self.embed(z, level, torch.zeros_like(z) if self_cond is None else self_cond)
        hidden, gain = self.network(inputs.to(z.dtype), level, bfloat16)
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
        return fed_back(self, z, gamma, choose_feedback(self, batch), batch.ramp, vocabulary)

    def second_pass(self, z: Tensor, gamma: Tensor, vocabulary: Vocabulary) -> Features:
        """The pass whose x_sc is the plain x̂ of a first one. Gradients flow through both."""
        first, _ = self.features(z, gamma, None, vocabulary)
        return self.features(z, gamma, vocabulary.posterior_mean(first), vocabulary)[0]

    def held_out_times(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The times at which the NELBO's integral is sampled for a uniform t, and their derivative by t."""
        return t, torch.ones_like(t)

    @torch.no_grad()
    def nelbo_terms(self, tokens: Tensor, t: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, Tensor]:
        return held_out.nelbo_terms(self, tokens, t, draws, vocabulary)

    @torch.no_grad()
    def diagnostic_curves(self, tokens: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, list[float]]:
        return held_out.curves(self, tokens, draws, vocabulary)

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
        """Token ids [rows, L], by the formulation's own `transition`."""
        sampling = Sampling(nfe, temperature, weighted, start)
        return samplers.one_call_a_step(self, draws, vocabulary, sampling, self.transition)

    def draw_samples(self, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
        if sampling.start is not None:
            return self.sample(draws, vocabulary, sampling.nfe, sampling.temperature, start=sampling.start)
        return self.sample(draws, vocabulary, sampling.nfe, sampling.temperature, sampling.weighted)

    def conditioned(self, sample: Callable[[], Tensor], given: Given, draws: Draws, vocabulary: Vocabulary) -> Tensor:
        """In the denoiser, so that it holds for every sampler."""
        self._replacement = replacement = Replacement(given, draws, vocabulary)
        try:
            tokens = sample()
        finally:
            self._replacement = None
        if not replacement.was_applied:
            raise InputError("this sampler never calls Formulation.features, so it cannot continue given tokens.")
        return given.written_over(tokens)

    def sampling_step(self, rows: int, vocabulary: Vocabulary) -> SamplingStep:
        gamma, lower = self.sampling_levels(128)[64:66]
        z = Draws(0, 0, range(rows), self.device).normal("start", self.spec.data.length, self.state_width)

        def run(draws: Draws) -> Tensor:
            mean, _ = self.denoise(z, gamma, z, vocabulary, 1.0, None)
            return self.transition(z.double(), mean.double(), gamma, lower, draws)

        return SamplingStep(run, 1, rows * self.spec.data.length, False)

    def detached_input_flops(self) -> int:
        """Those of `embed`, a token, whose input needs no gradient."""
        return 0

    def counted_cost(self) -> formulas.ModelCost:
        """It counts one pass of `features`. The loss is taken to make one, and one more on self-conditioned rows."""
        z = torch.ones(1, self.spec.data.length, self.state_width, device=self.device)
        vocabulary = self.vocabulary(plain=True)
        flops = count_flops(lambda: self.features(z, z.new_zeros(1), z, vocabulary))
        body = formulas.Cost(count_parameters(self), flops / self.spec.data.length)
        return formulas.gaussian(
            self.spec, body, self.state_width, self.trains_posterior_mean, self.detached_input_flops()
        )
