"""Given tokens in a Gaussian state. Replacing the state there only approximates conditioning on them."""

import torch
from torch import Tensor

from langdit.formulations.gaussian.noise import add_noise
from langdit.formulations.language_model import Given
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.randomness import Draws


class Replacement:
    """Writes the given tokens into the denoiser's inputs at each call of a sampler."""

    def __init__(self, given: Given, draws: Draws, vocabulary: Vocabulary) -> None:
        self._where = given.where[:, None]
        self._x = vocabulary.rows(given.tokens)
        self._noise = draws.normal("given", *self._x.shape[1:])
        self.was_applied = False

    def applied(self, z: Tensor, gamma: Tensor, self_cond: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns z and x_sc. At the given positions, z = αx + σε with one ε for all calls, and x_sc = x."""
        self.was_applied = True
        return (
            torch.where(self._where, add_noise(self._x, gamma, self._noise), z),
            torch.where(self._where, self._x, 0 if self_cond is None else self_cond),
        )
