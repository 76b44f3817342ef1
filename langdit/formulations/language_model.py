"""`LanguageModel`: all that training, evaluation, costs and the benchmark know of a model.

Shapes: B rows, L tokens, d width.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import ClassVar, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from langdit.config.cost_formulas import ModelCost
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.formulations.loss_parts import LossParts
from langdit.model.causality import refuse_leaks
from langdit.model.counting import count_flops, count_parameters
from langdit.model.head.blocked import BlockedVocabulary, block_tokens
from langdit.model.head.vocabulary import Features, Precision, Vocabulary
from langdit.model.network import Network
from langdit.model.randomness import Draws, to_device
from langdit.registry.traits import Traits

Role = Literal["matrix", "embedding", "gain", "schedule"]
_COUNTED_ROWS = 4
_TIMED_NFE = 4
_TRAINING_METHODS = ("loss", "training_batch", "training_features", "noisy_state", "predictions")
_INFERENCE_METHODS = ("nelbo_terms", "draw_samples", "sample", "sample_by", "first_state", "predictions")


@dataclass(frozen=True)
class Batch:
    """A micro-batch: some rows of a step's global batch.

    Example:
        weight = torch.full((len(batch.tokens),), 1 / (batch.size * batch.tokens.shape[1]))
    """

    tokens: Tensor
    """[B, L]"""
    draws: Draws
    """The random numbers of these rows at this step."""
    size: int
    """The rows of the whole global batch."""
    ramp: float = 1.0
    """r, the shortcut's warm-up factor."""

    def uniform(self) -> Tensor:
        """Draws u [B] for `loss_parts.times`, in float64: one stratum of [0, 1) for each row of the global batch."""
        return to_device(self.draws.stratified("levels", self.size), self.draws.device)

    def mean_of(self, share: Tensor) -> Tensor:
        """Turns these rows' share of a mean over the global batch, such as their loss, into their own mean."""
        return share.detach().double() * (self.size / len(self.tokens))


class Loss(NamedTuple):
    """A micro-batch's share of the step's mean loss, and its metrics.

    Example:
        return plugins.Loss(losses.total, {"train/cross_entropy": losses.cross_entropy.mean()})
    """

    value: Tensor
    """The scalar that is differentiated. The shares of all micro-batches and workers add up."""
    metrics: dict[str, Tensor]
    """Further scalars to log, by name. Each is a mean over these rows, and the step logs the mean over all rows."""


class RateGroup(NamedTuple):
    """Parameters that follow `train.schedule_lr` instead of the network's learning rate.

    Example:
        def rate_groups(self):
            return [plugins.RateGroup([self.table], default_rate=0.05)]
    """

    parameters: list[nn.Parameter]
    default_rate: float | None = None
    """Their rate if `train.schedule_lr` is not set. Without either, they take `train.lr`."""
    weight_decay: float = 0.0


class Given(NamedTuple):
    """Tokens that a sample must keep: a prompt, or both ends for infilling.

    Example:
        if sampling.given is not None:
            tokens = sampling.given.written_over(tokens)
    """

    tokens: Tensor
    """[rows, L], with any id at the other positions."""
    where: Tensor
    """[L], true at the given positions."""

    def written_over(self, tokens: Tensor) -> Tensor:
        """Returns `tokens` [rows, L] with the given ones in their positions."""
        return torch.where(self.where, self.tokens, tokens)


@dataclass(frozen=True)
class Sampling:
    """The settings of one call of a sampler.

    Example:
        tokens = model.draw_samples(draws, model.vocabulary(), plugins.Sampling(nfe=32, temperature=0.9))
    """

    nfe: int
    """The budget, `eval.nfe`. `denoiser_calls` turns it into calls of the network."""
    temperature: float = 1.0
    weighted: bool = False
    """Whether self-conditioning is weighted by the run's gate."""
    start: Tensor | None = None
    """A first state, in place of noise."""
    given: Given | None = None
    """Tokens to keep. A Gaussian denoiser applies them itself, and any other sampler must."""


class SamplingStep(NamedTuple):
    """A piece of sampling for the benchmark to repeat: how many calls it makes, and the tokens that pass through."""

    run: Callable[[Draws], object]
    calls: int
    positions: int
    """The positions of a row that it works on."""
    tokens: int
    whole: bool
    """Whether it also chooses the token of each position, as a whole sampling run does."""


class LanguageModel(nn.Module, ABC):
    """The base class of every formulation: a whole model, with its loss, sampler and likelihood.

    A subclass implements `loss`, `draw_samples`, `nelbo_terms` and `denoiser_calls`, and sets `network` or `head`.

    Args:
        spec: The run's settings.

    Example:
        @plugins.formulation("bigram")
        class Bigram(plugins.LanguageModel):
            def __init__(self, spec):
                super().__init__(spec)
                self.table = plugins.named("table", nn.Embedding, spec.model.vocab_rows, spec.model.width)
                self.head = plugins.named("head", nn.Linear, spec.model.width, spec.model.vocab_rows)
            ...
    """

    traits: ClassVar[Traits] = Traits()
    summed_metrics: ClassVar[tuple[str, ...]] = ()
    """The names of the loss's metrics that are added up over micro-batches and workers, and not averaged."""
    network: Network
    """The shared Transformer. A model without it has a `head` of its own."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self.spec = spec
        self.end_of_text = spec.model.vocab_rows - 1
        """The tokenizer's id for it, once the model is built."""
        self.loss_parts = LossParts(spec)
        """The chosen training times, loss weight and further terms, for `loss` to call."""

    @abstractmethod
    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss:
        """Returns this micro-batch's share of the step's loss, so a mean over rows divides by `batch.size`."""

    @abstractmethod
    def draw_samples(self, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
        """Returns token ids [rows, L] from the model's own sampler."""

    @abstractmethod
    def nelbo_terms(self, tokens: Tensor, t: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, Tensor]:
        """Returns named terms [B] whose sum estimates or bounds −ln p a token. t [B] is uniform and stratified."""

    @abstractmethod
    def denoiser_calls(self, nfe: int) -> int:
        """Returns how often the model's own sampler calls the network for this `eval.nfe`."""

    def conditioned(self, sample: Callable[[], Tensor], given: Given, draws: Draws, vocabulary: Vocabulary) -> Tensor:
        """Runs the sampler `sample` so that it keeps the given tokens. By default that is left to the sampler."""
        return sample()

    def rate_groups(self) -> list[RateGroup]:
        """Returns the parameters that have a learning rate of their own."""
        return []

    def finish_step(self, metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Runs after each update, with the global batch's metrics. Returns further values to log."""
        return {}

    def further_bounds(self, tokens: Tensor, draws: Draws, vocabulary: Vocabulary, steps: int) -> dict[str, Tensor]:
        """Returns costlier bounds on −ln p a token, [B] each. They are computed on `eval.ode_rows` rows."""
        return {}

    def diagnostic_curves(self, tokens: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, list[float]]:
        """Returns named series from a few held-out rows, which are stored with each evaluation."""
        return {}

    def probe_levels(self, t: Tensor) -> Tensor:
        """Returns the levels γ at which probes measure it, for even times t. Without a noise level there are none."""
        return t[:0]

    def noisy_state(self, tokens: Tensor, gamma: Tensor, draws: Draws, vocabulary: Vocabulary) -> Tensor:
        """Returns the tokens [B, L] as corrupted at the levels γ [B], which are in float64."""
        raise InputError(
            f"{self.spec.formulation.name} has no noisy state. Give the probe a family=, which leaves other "
            "models out, or call the model's own methods on rows.tokens."
        )

    def noisy_features(self, state: Tensor, gamma: Tensor, vocabulary: Vocabulary) -> Features:
        """Returns the model's prediction from a noisy state at the levels γ [B]."""
        raise InputError(f"{self.spec.formulation.name} has a noisy_state, so give it a noisy_features too.")

    def exact_logits(self, state: Tensor, gamma: Tensor, context: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the best logits [B, L, V] for `noisy_features` on a known chain, which give it a perfect denoiser.

        `context` maps each position's ln Pr(state | token) to ln Pr(token | the state at every other position).
        """
        raise NotImplementedError

    def has_built_in_noise(self) -> bool:
        """Returns whether it corrupts tokens as its built-in parent does, or the class that gave it `exact_logits`.

        A subclass that changes how it trains, and also how it samples or is bounded, may not. Override this if it does.
        """
        later = takewhile(lambda each: "exact_logits" not in vars(each), type(self).__mro__)
        plugins = [each for each in later if not each.__module__.startswith(("langdit.", "torch."))]
        own = {name for each in plugins for name in vars(each)}
        return own.isdisjoint(_TRAINING_METHODS) or own.isdisjoint(_INFERENCE_METHODS)

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return self.output_layer().weight.device

    @property
    def samples_token_by_token(self) -> bool:
        """Whether its own sampler passes one token of each row at a time, so that many more rows fit in memory."""
        return False

    def output_layer(self) -> nn.Linear:
        """Returns the head, which maps [B, L, d] to the logits. A `Vocabulary` applies it."""
        return self.network.head if hasattr(self, "network") else cast(nn.Linear, self.head)

    def shared_networks(self) -> list[Network]:
        """Returns every `Network` inside the model."""
        return [module for module in self.modules() if isinstance(module, Network)]

    def vocabulary(self, *, bfloat16: bool = False, plain: bool = False) -> Vocabulary:
        """Returns the operations over the head as it is now. Make one for each optimiser step or sampling run.

        `plain` gives the reference version, which holds all logits at once.
        """
        weight = self.output_layer().weight
        no_codebook = weight.new_empty(len(weight), 0)
        return self._vocabulary_of(no_codebook, True, bfloat16, bfloat16, plain)

    def _vocabulary_of(
        self, codebook: Tensor, detach: bool, bfloat16_head: bool, bfloat16_codebook: bool, plain: bool
    ) -> Vocabulary:
        resources = self.spec.resources
        head = self.output_layer()
        precision = Precision(bfloat16_head, bfloat16_codebook, resources.compile and codebook.is_cuda)
        if plain:
            return Vocabulary(head, codebook, detach, precision)
        block = block_tokens(codebook.device, resources.gpu_share, len(codebook))
        return BlockedVocabulary(head, codebook, detach, precision, block)

    @contextmanager
    def vocabulary_for_step(self, *, bfloat16: bool, plain: bool) -> Iterator[Vocabulary]:
        """Provides the vocabulary for the forward and backward passes of one update's micro-batches."""
        yield self.vocabulary(bfloat16=bfloat16, plain=plain)

    def training_batch(self, tokens: Tensor, draws: Draws) -> Batch:
        """Wraps a micro-batch's tokens and draws for `loss`."""
        return Batch(tokens, draws, self.spec.train.batch)

    def parameter_roles(self) -> dict[nn.Parameter, Role]:
        """Returns each parameter's role for the optimiser. Any table outside the blocks' matrices is an embedding."""
        scheduled = {parameter for group in self.rate_groups() for parameter in group.parameters}
        matrices = {matrix for network in self.shared_networks() for matrix in network.matrices()}

        def role(parameter: nn.Parameter) -> Role:
            if parameter in scheduled:
                return "schedule"
            if parameter in matrices:
                return "matrix"
            return "embedding" if parameter.ndim > 1 else "gain"

        return {parameter: role(parameter) for parameter in self.parameters()}

    def compile_networks(self) -> None:
        """Compiles the blocks of every `Network`, for `resources.compile`."""
        for network in self.shared_networks():
            network.compile_blocks()

    def check_wiring(self) -> list[str]:
        """Refuses a plugin's layers that would make results false, and returns warnings. It runs without gradients."""
        if self.traits.causal:
            for network in self.shared_networks():
                self._refuse_leaks_in(network)
        return []

    def _refuse_leaks_in(self, network: Network) -> None:
        shape = (2, 1, self.spec.data.length, self.spec.model.width)
        one, other = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(network.head.weight)
        refuse_leaks(lambda h: network(h, h.new_zeros(1))[0], one, other, self.spec)

    def counted_cost(self) -> ModelCost:
        """Counts parameters and FLOPs by running the model, which may be on the meta device."""
        rows = min(self.spec.train.batch, _COUNTED_ROWS)
        tokens = torch.zeros(rows, self.spec.data.length, dtype=torch.int64, device=self.device)
        batch = Batch(tokens, Draws(0, 1, range(rows), self.device), rows)
        flops = count_flops(lambda: self.loss(batch, self.vocabulary(plain=True)).value.backward())
        return ModelCost(count_parameters(self), flops / tokens.numel())

    def loss_part_flops(self, call_flops: float) -> float:
        """Counts the training FLOPs a token that the loss parts add to a formula's, in which a call has so many."""
        return self.loss_parts.counted_flops(self.spec, self.device, 1)

    def sampling_step(self, rows: int, vocabulary: Vocabulary) -> SamplingStep:
        """Returns a piece of sampling on so many rows, for the benchmark to time."""
        calls = self.denoiser_calls(_TIMED_NFE)
        tokens = rows * self.spec.data.length
        if self.traits.uses_nfe:
            tokens *= calls

        def run(draws: Draws) -> Tensor:
            return self.draw_samples(draws, vocabulary, Sampling(_TIMED_NFE))

        return SamplingStep(run, calls, self.spec.data.length, tokens, whole=True)
