"""The autoregressive baseline: causal attention, next-token cross-entropy, and an exact likelihood."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from langdit.config import cost_formulas as formulas
from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.formulations.discrete.base import Discrete
from langdit.formulations.language_model import Batch, Loss, Sampling, SamplingStep
from langdit.model.cache import KeyValueCache
from langdit.model.causality import cache_agrees, refuse_leaks
from langdit.model.head.vocabulary import Features, Vocabulary
from langdit.model.randomness import Draws, to_device
from langdit.registry.plugin_code import definitions
from langdit.registry.table import implements
from langdit.registry.traits import AUTOREGRESSIVE

_TIMED_POSITIONS = 32


@implements("formulation", "autoregressive")
class Autoregressive(Discrete):
    """The autoregressive baseline, which predicts each token from those before it.

    Args:
        spec: The run's settings.

    Example:
        @plugins.formulation("scaled")
        class Mine(plugins.Autoregressive):
            def hidden(self, tokens, vocabulary, cache=None):
                return 0.5 * super().hidden(tokens, vocabulary, cache)
    """

    traits = AUTOREGRESSIVE

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec, formulas.fed_tokens(spec))
        self.end_of_text = len(self.embedding) - 1
        self.uses_cache = True
        """Whether sampling uses the key-value cache. With a plugin in the model, `check_wiring` decides."""

    def predictions(self, tokens: Tensor, vocabulary: Vocabulary) -> Features:
        """Returns the features that predict each token. EOS is fed before the first, so that all L are predicted."""
        return Features.of(self.hidden(functional.pad(tokens[:, :-1], (1, 0), value=self.end_of_text), vocabulary))

    def loss(self, batch: Batch, vocabulary: Vocabulary) -> Loss:
        features = self.predictions(batch.tokens, vocabulary)
        weight = features.hidden.new_full((len(batch.tokens),), 1 / (batch.size * batch.tokens.shape[1]))
        losses, metrics = self.loss_parts.cross_entropy(vocabulary, features, batch.tokens, weight)
        return Loss(losses.total, {"train/cross_entropy": losses.cross_entropy.double().mean()} | metrics)

    @torch.no_grad()
    def nelbo_terms(self, tokens: Tensor, t: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, Tensor]:
        return {"exact": vocabulary.cross_entropy(self.predictions(tokens, vocabulary), tokens).mean(-1)}

    def denoiser_calls(self, nfe: int) -> int:
        return self.spec.data.length

    @property
    def samples_token_by_token(self) -> bool:
        return self.uses_cache and type(self).draw_samples is Autoregressive.draw_samples

    def draw_samples(self, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
        return self._first_tokens(self.spec.data.length, draws, vocabulary, sampling)

    @torch.no_grad()
    def _first_tokens(self, count: int, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
        length = self.spec.data.length
        uniform = to_device(draws.precise_uniform("token", length), self.device)
        cache = KeyValueCache(length) if self.uses_cache else None
        fed = torch.full((len(uniform), length + 1), self.end_of_text, device=self.device)
        prompt_length = 0 if sampling.given is None else sampling.given.where.cpu().numpy().cumprod().sum()
        for position in range(count):
            here = slice(position, position + 1)
            if cache is None:
                hidden = self.hidden(fed[:, :-1], vocabulary)[:, here]
            else:
                hidden = self.hidden(fed[:, here], vocabulary, cache)
            if sampling.given is not None and position < prompt_length:
                chosen = sampling.given.tokens[:, here]
            else:
                chosen = vocabulary.draw(Features.of(hidden), uniform[:, here], sampling.temperature)
            fed[:, position + 1] = chosen[:, 0]
        return fed[:, 1 : count + 1]

    def sampling_step(self, rows: int, vocabulary: Vocabulary) -> SamplingStep:
        """The cache has one shape, so the first positions cost what the later ones do."""
        if not self.samples_token_by_token:
            return super().sampling_step(rows, vocabulary)
        count = min(self.spec.data.length, _TIMED_POSITIONS)

        def run(draws: Draws) -> Tensor:
            return self._first_tokens(count, draws, vocabulary, Sampling(nfe=count))

        return SamplingStep(run, count, count, rows * count, whole=True)

    def check_wiring(self) -> list[str]:
        """Checks from token ids, so that it covers whatever a subclass does before and after the network."""
        rows = self.spec.model.vocab_rows
        vocabulary = self.vocabulary(plain=True)
        generator = torch.Generator().manual_seed(0)
        one = torch.randint(rows, (2, self.spec.data.length), generator=generator).to(self.device)
        other = (one + 1) % rows
        refuse_leaks(lambda tokens: self.predictions(tokens, vocabulary).hidden, one, other, self.spec, lag=1)
        offered = self.network.takes_cache
        self.uses_cache = offered and cache_agrees(lambda tokens, cache: self.hidden(tokens, vocabulary, cache), one)
        if self.uses_cache or not offered:
            return []
        return [
            f"{definitions(self.spec.parts.values())} gives other values with the key-value cache than without, "
            "so each call takes the whole row. The samples are right, and cost more FLOPs."
        ]

    def counted_cost(self) -> formulas.ModelCost:
        """No formula knows what a plugin's attention saves by the cache, so sampling is counted as it runs."""
        calls = self.denoiser_calls(self.spec.eval.nfe[0])
        if calls != self.spec.data.length and type(self).draw_samples is Autoregressive.draw_samples:
            raise InputError(
                f"its sampler makes one call for each token, not the {calls} of denoiser_calls. "
                "Override draw_samples too."
            )
        return replace(formulas.autoregressive(self.spec, self.counted_body()), call_flops=None, choice_flops=0)
