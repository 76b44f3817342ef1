"""What training, evaluation, costs and the benchmark know of a model. Shapes: B rows, L tokens, d width."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from langdit.config.cost_formulas import ModelCost
from langdit.config.settings import RunSpec
from langdit.model.causality import refuse_leaks
from langdit.model.counting import count_flops, count_parameters
from langdit.model.head.blocked import BlockedVocabulary, block_tokens
from langdit.model.head.vocabulary import Precision, Vocabulary
from langdit.model.network import Network
from langdit.model.randomness import Draws
from langdit.registry.traits import Traits

Role = Literal["matrix", "embedding", "gain", "schedule"]
_COUNTED_ROWS = 4
_TIMED_NFE = 4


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


class Given(NamedTuple):
    """Tokens that a sample must keep: a prompt, or both ends for infilling."""

    tokens: Tensor
    """[rows, L], with any id at the other positions."""
    where: Tensor
    """[L], true at the given positions."""

    def written_over(self, tokens: Tensor) -> Tensor:
        return torch.where(self.where, self.tokens, tokens)


@dataclass(frozen=True)
class Sampling:
    """What is asked of a sampler."""

    nfe: int
    temperature: float = 1.0
    weighted: bool = False
    """Whether self-conditioning is weighted by the run's gate."""
    start: Tensor | None = None
    """A first state, in place of noise."""
    given: Given | None = None
    """A Gaussian denoiser applies them itself. Any other sampler must keep them."""


class SamplingStep(NamedTuple):
    """A piece of sampling for the benchmark to repeat: how many calls it makes, and the tokens that pass through."""

    run: Callable[[Draws], object]
    calls: int
    tokens: int
    whole: bool
    """Whether it also chooses every token, as a whole sampling run does."""


class LanguageModel(nn.Module, ABC):
    """A whole model. A subclass gives a loss, samples, a likelihood, and its calls for a sampling budget."""

    traits: ClassVar[Traits] = Traits()
    network: Network
    """The shared Transformer. A model without it has a `head` of its own."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self.spec = spec
        self.end_of_text = spec.model.vocab_rows - 1
        """The tokenizer's id for it, once the model is built."""
        self.uses_first_estimator = False
        """Whether `nelbo_terms` draws its levels as training does, for `eval.nelbo_estimator: 1`."""

    @abstractmethod
    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss: ...

    @abstractmethod
    def draw_samples(self, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
        """Token ids [rows, L], by the model's own sampler."""

    @abstractmethod
    def nelbo_terms(self, tokens: Tensor, t: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, Tensor]:
        """Terms [B] whose sum estimates −ln p a token, or bounds it. t [B] is uniform, and stratified over the rows."""

    @abstractmethod
    def denoiser_calls(self, nfe: int) -> int:
        """The network's calls in sampling, for `eval.nfe`."""

    def conditioned(self, sample: Callable[[], Tensor], given: Given, draws: Draws, vocabulary: Vocabulary) -> Tensor:
        """Runs a sampler under given tokens. By default the sampler sees to them."""
        return sample()

    def rate_groups(self) -> list[RateGroup]:
        return []

    def finish_step(self, metrics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Called after each update with the global batch's metrics. Gives further values to log."""
        return {}

    def further_bounds(self, tokens: Tensor, draws: Draws, vocabulary: Vocabulary, steps: int) -> dict[str, Tensor]:
        """Costlier bounds a token, [B] each, on `eval.ode_rows` rows."""
        return {}

    def diagnostic_curves(self, tokens: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, list[float]]:
        """Series from a few held-out rows, which are stored with each evaluation."""
        return {}

    @property
    def device(self) -> torch.device:
        return self.output_layer().weight.device

    def output_layer(self) -> nn.Linear:
        """The head, from [B, L, d] to the logits. A `Vocabulary` applies it."""
        return self.network.head if hasattr(self, "network") else cast(nn.Linear, self.head)

    def shared_networks(self) -> list[Network]:
        return [module for module in self.modules() if isinstance(module, Network)]

    def vocabulary(self, *, bfloat16: bool = False, plain: bool = False) -> Vocabulary:
        """The head as it is now. Make one for each optimiser step or sampling run."""
        weight = self.output_layer().weight
        return self._vocabulary_of(weight.new_empty(len(weight), 0), True, bfloat16, bfloat16, plain)

    def _vocabulary_of(
        self, codebook: Tensor, detach: bool, bfloat16_head: bool, bfloat16_codebook: bool, plain: bool
    ) -> Vocabulary:
        resources, head = self.spec.resources, self.output_layer()
        precision = Precision(bfloat16_head, bfloat16_codebook, resources.compile and codebook.is_cuda)
        if plain:
            return Vocabulary(head, codebook, detach, precision)
        block = block_tokens(codebook.device, resources.gpu_share, len(codebook))
        return BlockedVocabulary(head, codebook, detach, precision, block)

    @contextmanager
    def vocabulary_for_step(self, *, bfloat16: bool, plain: bool) -> Iterator[Vocabulary]:
        """Spans the forward and backward passes of one update's micro-batches."""
        yield self.vocabulary(bfloat16=bfloat16, plain=plain)

    def training_batch(self, tokens: Tensor, draws: Draws) -> Batch:
        return Batch(tokens, draws, self.spec.train.batch)

    def parameter_roles(self) -> dict[nn.Parameter, Role]:
        """Optimisers go by these. An embedding is any table that is not a block's matrix: the head is one too."""
        scheduled = {parameter for group in self.rate_groups() for parameter in group.parameters}
        matrices = {matrix for network in self.shared_networks() for matrix in network.matrices()}

        def role(parameter: nn.Parameter) -> Role:
            if parameter in scheduled:
                return "schedule"
            return "matrix" if parameter in matrices else "embedding" if parameter.ndim > 1 else "gain"

        return {parameter: role(parameter) for parameter in self.parameters()}

    def compile_networks(self) -> None:
        for network in self.shared_networks():
            network.compile_blocks()

    def check_wiring(self) -> list[str]:
        """Refuses a plugin's layers that would make results false, and gives warnings. It runs without gradients."""
        for network in self.shared_networks() if self.traits.causal else ():
            self._refuse_leaks_in(network)
        return []

    def _refuse_leaks_in(self, network: Network) -> None:
        shape = 2, 1, self.spec.data.length, self.spec.model.width
        one, other = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(network.head.weight)
        refuse_leaks(lambda h: network(h, h.new_zeros(1))[0], one, other, self.spec)

    def counted_cost(self) -> ModelCost:
        """By running the model, which may be on the meta device."""
        rows, length = min(self.spec.train.batch, _COUNTED_ROWS), self.spec.data.length
        tokens = torch.zeros(rows, length, dtype=torch.int64, device=self.device)
        batch = Batch(tokens, Draws(0, 1, range(rows), self.device), rows)
        flops = count_flops(lambda: self.loss(batch, self.vocabulary(plain=True)).value.backward())
        return ModelCost(count_parameters(self), flops / tokens.numel())

    def sampling_step(self, rows: int, vocabulary: Vocabulary) -> SamplingStep:
        calls = self.denoiser_calls(_TIMED_NFE)
        tokens = rows * self.spec.data.length * (calls if self.traits.uses_nfe else 1)
        return SamplingStep(
            lambda draws: self.draw_samples(draws, vocabulary, Sampling(_TIMED_NFE)), calls, tokens, True
        )
