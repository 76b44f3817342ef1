"""What a probe is given beside the model: the held-out rows, the noise levels, and a noisy state at a level."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import SupportsFloat, TypeVar

import torch
from torch import Tensor

from langdit.data.tokens import Corpus
from langdit.evaluation.model_evaluator import Sharder
from langdit.formulations.autoregressive import Autoregressive
from langdit.formulations.gaussian.noise import add_noise
from langdit.formulations.language_model import LanguageModel
from langdit.model.head.vocabulary import Features, Vocabulary
from langdit.model.randomness import Draws
from langdit.training.memory import rows_at_once

Item = TypeVar("Item")
Result = TypeVar("Result")
Curves = dict[str, dict[float, float]]
"""A probe's result: the value at each x, for each series."""
_ROWS = 256
_LEVELS = 16
_DECIMALS = 3


@torch.no_grad()
def starting_levels(untrained: LanguageModel) -> tuple[float, ...]:
    """γ at t = (i + ½)/16 on a model's schedule. They are rounded, so that every machine has the very same."""
    t = (torch.arange(_LEVELS, dtype=torch.float64) + 0.5) / _LEVELS
    return tuple(round(level, _DECIMALS) for level in untrained.probe_levels(t).tolist())


@dataclass(frozen=True)
class Rows:
    """Some of the held-out rows, as few as fit in memory. Every run and every level has the same noise for a row.

    Example:
        for rows in held_out:
            losses = rows.vocabulary.cross_entropy(rows.features(gamma), rows.tokens)
    """

    model: LanguageModel
    tokens: Tensor
    """[B, L]"""
    draws: Draws

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The operations over the head. These rows have their own, since a backward pass frees its codebook's graph."""
        return self.model.vocabulary()

    def level(self, gamma: float) -> Tensor:
        """Returns γ as the tensor [B] that a model's methods take."""
        return torch.full((len(self.tokens),), gamma, dtype=torch.float64, device=self.tokens.device)

    def noisy(self, x: Tensor, gamma: float) -> Tensor:
        """Returns z = αx + σε with these rows' noise, for embeddings x [B, L, e]."""
        return add_noise(x, self.level(gamma), self.draws.normal("probe", *x.shape[1:]))

    def state(self, gamma: float) -> Tensor:
        """Returns the noisy state at a level: z [B, L, e], or for a discrete model the corrupted ids [B, L]."""
        return self.model.noisy_state(self.tokens, self.level(gamma), self.draws, self.vocabulary)

    def features(self, gamma: float = 0.0) -> Features:
        """Runs the model at a level. With self-conditioning that is two passes. An autoregressive one has no level."""
        if isinstance(self.model, Autoregressive):
            return self.model.predictions(self.tokens, self.vocabulary)
        return self.model.noisy_features(self.state(gamma), self.level(gamma), self.vocabulary)


@dataclass(frozen=True)
class HeldOut:
    """The 256 held-out rows that every probe reads. Looping over it gives them a few at a time, as `Rows`.

    Example:
        right = [rows.vocabulary.argmax(rows.features(held_out.levels[8])) == rows.tokens for rows in held_out]
    """

    model: LanguageModel
    corpus: Corpus
    seed: int
    levels: tuple[float, ...]
    """The sixteen γ of the formulation's starting schedule, rising. Empty if it has no noise level."""
    micro_batch: int
    sharder: Sharder
    heartbeat: Callable[[], object]

    @cached_property
    def tokens(self) -> Tensor:
        """All of the rows, [256, L], or fewer if fewer are held out."""
        return torch.from_numpy(self.corpus.held_out_rows(self.seed, _ROWS)).to(self.model.device)

    def __iter__(self) -> Iterator[Rows]:
        size = rows_at_once(self.model, self.micro_batch, gradients=torch.is_grad_enabled())
        for index, tokens in enumerate(self.tokens.split(size)):
            self.heartbeat()
            ids = range(index * size, index * size + len(tokens))
            yield Rows(self.model, tokens, Draws(self.seed, 0, ids, tokens.device))

    def map(self, measure: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Returns `measure(item)` for each item. The run's workers share the items, and all get every result."""
        return self.sharder.map(range(len(items)), 1, lambda chunk: [measure(items[chunk.start])])

    def by_level(self, measure: Callable[[float], Mapping[str, SupportsFloat]]) -> Curves:
        """Makes curves from `measure(gamma)`, which gives a number for each series at one level."""
        found = self.map(lambda gamma: _numbers(measure(gamma)), self.levels)
        curves: Curves = {}
        for gamma, values in zip(self.levels, found, strict=True):
            for name, value in values.items():
                curves.setdefault(name, {})[gamma] = value
        return curves


def _numbers(measured: Mapping[str, SupportsFloat]) -> dict[str, float]:
    if not isinstance(measured, Mapping):
        raise TypeError(f"the function of by_level must give {{series: value}}, not a {type(measured).__name__}.")
    return {name: float(value) for name, value in measured.items()}
