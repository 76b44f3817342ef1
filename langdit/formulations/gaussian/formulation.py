"""What Gaussian formulations share: the denoiser with its shortcut and self-conditioning, the NELBO, and sampling.

Shapes: B rows, L tokens, d width, e state width, V vocabulary rows.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from langdit.config import cost_formulas as formulas
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.formulations.gaussian.noise import add_noise, alpha_sigma, prior_loss
from langdit.formulations.gaussian.replacement import Replacement
from langdit.formulations.language_model import Batch, Given, LanguageModel, Sampling, SamplingStep
from langdit.model.counting import count_flops, count_parameters
from langdit.model.gates import confidence_of
from langdit.model.head.vocabulary import Features, Vocabulary
from langdit.model.network import Network
from langdit.model.randomness import Draws, to_device
from langdit.registry.traits import GAUSSIAN

_CURVE_LEVELS = 25
Transition = Callable[[Tensor, Tensor, Tensor, Tensor, Draws], Tensor]


class Formulation(LanguageModel):
    """The base class of Gaussian formulations. A subclass gives its state, schedule, loss and sampling step.

    Args:
        spec: The run's settings.
        state_width: e, the width of a token's noisy embedding.

    Example:
        @plugins.formulation("narrow")
        class Narrow(plugins.Formulation):
            def __init__(self, spec):
                super().__init__(spec, state_width=8)
            ...
    """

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
        """Returns the token embeddings C, [V, e]."""

    @abstractmethod
    def embed(self, z: Tensor, gamma: Tensor, self_cond: Tensor) -> Tensor:
        """Returns the network's input [B, L, d], from the state, its level [B] and the self-conditioning input."""

    @abstractmethod
    def noise_level(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Returns γ(t) and γ′(t) in float64. γ rises from t = 0 to 1."""

    @abstractmethod
    def denoiser_calls(self, nfe: int) -> int:
        """Returns the sampler's calls for this `eval.nfe`. They sit at even steps of t."""

    @abstractmethod
    def transition(self, z: Tensor, mean: Tensor, gamma: Tensor, lower: Tensor, draws: Draws) -> Tensor:
        """Takes one sampling step from level `gamma` to `lower`, given x̂. All are float64."""

    def vocabulary(self, codebook: Tensor | None = None, *, bfloat16: bool = False, plain: bool = False) -> Vocabulary:
        """Returns the operations over the head and the codebook as they are now."""
        precise = self.precise_codebook or self.spec.shortcut.float32
        codebook = self.codebook() if codebook is None else codebook
        return self._vocabulary_of(codebook, self.spec.shortcut.detach, bfloat16, bfloat16 and not precise, plain)

    @contextmanager
    def vocabulary_for_step(self, *, bfloat16: bool, plain: bool) -> Iterator[Vocabulary]:
        # The codebook is normalised once. Micro-batches add up their gradients in this leaf.
        codebook = self.codebook()
        leaf = codebook.detach().requires_grad_(codebook.requires_grad)
        yield self.vocabulary(leaf, bfloat16=bfloat16, plain=plain)
        if leaf.grad is not None:
            codebook.backward(leaf.grad)

    def training_batch(self, tokens: Tensor, draws: Draws) -> Batch:
        warmup = self.spec.shortcut.warmup
        ramp = min(draws.step / warmup, 1) if warmup else 1
        return Batch(tokens, draws, self.spec.train.batch, ramp)

    def with_given(self, z: Tensor, gamma: Tensor, self_cond: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the denoiser's z and x_sc, with any given tokens written into them."""
        return (z, self_cond) if self._replacement is None else self._replacement.applied(z, gamma, self_cond)

    def features(
        self, z: Tensor, gamma: Tensor, self_cond: Tensor | None, vocabulary: Vocabulary, ramp: float = 1.0
    ) -> tuple[Features, Tensor]:
        """Runs the denoiser, for its features and the shortcut's multiplier a [B]. The query is r·a·(α/σ²)·z."""
        z, self_cond = self.with_given(z, gamma, self_cond)
        level = gamma.to(z.dtype).expand(len(z))
        bfloat16 = vocabulary.precision.bfloat16_head
        device_type = "cuda" if z.is_cuda else "cpu"
        with torch.autocast(device_type, torch.bfloat16, enabled=bfloat16 and not self.precise_input):
            inputs = self.embed(z, level, torch.zeros_like(z) if self_cond is None else self_cond)
        hidden, gain = self.network(inputs.to(z.dtype), level, bfloat16)
        alpha, sigma = alpha_sigma(gamma)
        return Features(hidden, z * (ramp * gain[:, None, None] * (alpha / sigma**2).to(z.dtype))), gain

    def self_conditioned_rows(self, batch: Batch) -> NDArray[np.bool_]:
        """Marks evenly spaced rows of the global batch from a random offset, so micro-batches keep their shapes."""
        offset = batch.draws.shared("self-conditioning").random()
        return np.diff(np.floor(np.arange(batch.size + 1) * self.spec.self_cond.fraction + offset)) > 0

    def gate_weights(self, entropy: Tensor, draws: Draws) -> Tensor:
        """Returns the gate's weights w [B, L] on self-conditioning, from a pass's entropy [B, L]."""
        weights: Tensor = self.network.gate(confidence_of(entropy, self.spec.model.vocab_rows), draws)
        return weights

    def training_features(
        self, z: Tensor, gamma: Tensor, batch: Batch, vocabulary: Vocabulary
    ) -> tuple[Features, dict[str, Tensor]]:
        """Runs the training pass, with x_sc = w·sg[x̂] on the self-conditioned rows. Also returns the gates' metrics."""
        chosen = self.self_conditioned_rows(batch)
        positions = np.flatnonzero(chosen[batch.draws.rows])
        self_cond = None
        weight_sum = z.new_zeros(())
        if len(positions):
            index = to_device(positions, batch.tokens.device)
            mean, entropy = self._first_pass(z, gamma, index, vocabulary, batch.ramp)
            weights = self.gate_weights(entropy, batch.draws.subset(positions.tolist()))
            self_cond = torch.zeros_like(z).index_copy(0, index, weights[..., None] * mean)
            weight_sum = weights.detach().mean(-1).sum()
        features, gain = self.features(z, gamma, self_cond, vocabulary, batch.ramp)
        metrics = {"gate/shortcut": gain.detach().mean()}
        if chosen.any():
            metrics["gate/feedback"] = batch.mean_of(weight_sum / int(chosen.sum()))
        return features, metrics

    @torch.no_grad()
    def _first_pass(
        self, z: Tensor, gamma: Tensor, index: Tensor, vocabulary: Vocabulary, ramp: float
    ) -> tuple[Tensor, Tensor]:
        """x̂ and its entropy, on the rows in `index`. The entropy is zero if the gate does not read it."""
        features, _ = self.features(z[index], gamma[index], None, vocabulary, ramp)
        if getattr(self.network.gate, "reads_confidence", True):
            return vocabulary.posterior(features)
        return vocabulary.posterior_mean(features), z.new_zeros(features.query.shape[:2])

    def second_pass(self, z: Tensor, gamma: Tensor, vocabulary: Vocabulary) -> Features:
        """Runs two passes, the second with the first's x̂ as x_sc. Gradients flow through both."""
        first, _ = self.features(z, gamma, None, vocabulary)
        return self.features(z, gamma, vocabulary.posterior_mean(first), vocabulary)[0]

    def probe_levels(self, t: Tensor) -> Tensor:
        return self.noise_level(t)[0]

    def noisy_state(self, tokens: Tensor, gamma: Tensor, draws: Draws, vocabulary: Vocabulary) -> Tensor:
        x = vocabulary.rows(tokens)
        return add_noise(x, gamma, draws.normal("probe", *x.shape[1:]))

    def noisy_features(self, state: Tensor, gamma: Tensor, vocabulary: Vocabulary) -> Features:
        return self.second_pass(state, gamma, vocabulary)

    def log_evidence(self, z: Tensor, gamma: Tensor, vocabulary: Vocabulary) -> Tensor:
        """Returns ln p(z | token j) up to a constant, [B, L, V]: (α/σ²)·(z·C_j − α‖C_j‖²/2)."""
        alpha, sigma = alpha_sigma(gamma.double())
        codebook = vocabulary.codebook.double()
        return alpha / sigma**2 * (z.double() @ codebook.T - alpha * codebook.square().sum(-1) / 2)

    def held_out_times(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Maps a uniform t to the times at which the NELBO's integral is sampled, and their derivative by t."""
        return t, torch.ones_like(t)

    @torch.no_grad()
    def nelbo_terms(self, tokens: Tensor, t: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, Tensor]:
        """CE at the lowest γ, ½e^(−γ)·γ′(t)·‖x̂ − x‖² for a uniform t [B], and the prior. Each is [B], a token."""
        x = vocabulary.rows(tokens)
        lowest, highest = self.noise_level(t.new_tensor([0, 1]))[0].split(1)
        times, stretch = self.held_out_times(t)
        gamma, slope = self.noise_level(times)
        nearly_clean = add_noise(x, lowest, draws.normal("reconstruction", *x.shape[1:]))
        noisy = add_noise(x, gamma, draws.normal("diffusion", *x.shape[1:]))
        error = (vocabulary.posterior_mean(self.second_pass(noisy, gamma, vocabulary)) - x).square().sum(-1)
        cross_entropy = vocabulary.cross_entropy(self.second_pass(nearly_clean, lowest, vocabulary), tokens)
        return {
            "reconstruction": cross_entropy.mean(-1),
            "diffusion": torch.exp(-gamma) * slope * stretch * error.mean(-1) / 2,
            "prior": prior_loss(x, highest).mean(-1),
        }

    @torch.no_grad()
    def diagnostic_curves(self, tokens: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, list[float]]:
        """The schedule, the shortcut's multiplier and the mean feedback weight, over the levels."""
        x = vocabulary.rows(tokens)
        # Closer together at the ends, where γ moves fastest.
        t = (1 - torch.linspace(0, torch.pi, _CURVE_LEVELS, dtype=torch.float64, device=self.device).cos()) / 2
        levels = self.noise_level(t)[0]
        noise = draws.normal("curves", *x.shape[1:])
        curves = {"t": t.tolist(), "gamma": levels.tolist(), "shortcut": [], "feedback": []}
        for gamma in levels:
            features, gain = self.features(add_noise(x, gamma, noise), gamma, None, vocabulary)
            curves["shortcut"].append(fmean(gain.tolist()))
            curves["feedback"].append(float(self.gate_weights(vocabulary.posterior(features)[1], draws).mean()))
        return curves

    def sampling_levels(self, nfe: int) -> Tensor:
        """Returns γ for each call of the formulation's own sampler, falling."""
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
        """Makes one sampling call, and returns x̂ and the next call's x_sc. With `gated`, the gate weights x_sc."""
        features, _ = self.features(z.to(vocabulary.codebook.dtype), gamma, self_cond, vocabulary)
        if gated is None:
            mean = vocabulary.posterior_mean(features, temperature)
            return mean, mean
        mean, entropy = vocabulary.posterior(features, temperature)
        return mean, self.gate_weights(entropy, gated)[..., None] * mean

    def first_state(self, draws: Draws, sampling: Sampling) -> Tensor:
        """Returns the state that sampling starts from, in float64: `sampling.start`, or else z ~ N(0, I)."""
        if sampling.start is not None:
            return sampling.start.double()
        return draws.normal("start", self.spec.data.length, self.state_width).double()

    def final_tokens(self, z: Tensor, gamma: Tensor, self_cond: Tensor | None, vocabulary: Vocabulary) -> Tensor:
        """Makes a sampler's last call, and returns its argmax [B, L]."""
        return vocabulary.argmax(self.features(z.to(vocabulary.codebook.dtype), gamma, self_cond, vocabulary)[0])

    @torch.no_grad()
    def sample_by(self, transition: Transition, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
        """Samples token ids [B, L], taking one step of `transition` after each call but the last."""
        levels = self.sampling_levels(sampling.nfe)
        z = self.first_state(draws, sampling)
        self_cond = None
        for call in range(len(levels) - 1):
            gated = draws.at(call) if sampling.weighted else None
            mean, self_cond = self.denoise(z, levels[call], self_cond, vocabulary, sampling.temperature, gated)
            z = transition(z, mean.double(), levels[call], levels[call + 1], draws.at(call))
        return self.final_tokens(z, levels[-1], self_cond, vocabulary)

    @torch.no_grad()
    def draw_samples(self, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
        return self.sample(draws, vocabulary, sampling.nfe, sampling.temperature, sampling.weighted, sampling.start)

    def sample(
        self,
        draws: Draws,
        vocabulary: Vocabulary,
        nfe: int,
        temperature: float = 1.0,
        weighted: bool = False,
        start: Tensor | None = None,
    ) -> Tensor:
        """A hook of `draw_samples` that stored plugins override. New code calls and overrides `draw_samples`.

        A checkpoint loads only with its plugin unchanged, so without this hook theirs would give other samples.
        """
        return self.sample_by(self.transition, draws, vocabulary, Sampling(nfe, temperature, weighted, start))

    def conditioned(self, sample: Callable[[], Tensor], given: Given, draws: Draws, vocabulary: Vocabulary) -> Tensor:
        """Applies the given tokens inside the denoiser, so that they hold for every sampler."""
        replacement = Replacement(given, draws, vocabulary)
        self._replacement = replacement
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

        return SamplingStep(run, 1, self.spec.data.length, rows * self.spec.data.length, whole=False)

    def detached_input_flops(self) -> int:
        """Returns the FLOPs a token of the products in `embed` whose input needs no gradient."""
        return 0

    def counted_body(self) -> formulas.Cost:
        """Counts the parameters, and the FLOPs a token of one pass of `features`."""
        z = torch.ones(1, self.spec.data.length, self.state_width, device=self.device)
        vocabulary = self.vocabulary(plain=True)
        flops = count_flops(lambda: self.features(z, z.new_zeros(1), z, vocabulary))
        return formulas.Cost(count_parameters(self), flops / self.spec.data.length)

    def counted_cost(self) -> formulas.ModelCost:
        """The loss is taken to make one pass, and one more on self-conditioned rows."""
        return formulas.gaussian(
            self.spec, self.counted_body(), self.state_width, self.trains_posterior_mean, self.detached_input_flops()
        )
