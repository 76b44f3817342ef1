"""Samplers for any Gaussian formulation. For one `eval.nfe`, each makes as many calls as the formulation's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from langdit.formulations.gaussian.noise import ddpm_step, euler_step
from langdit.formulations.language_model import Sampling
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.randomness import Draws
from langdit.registry.table import implements

if TYPE_CHECKING:
    from langdit.formulations.gaussian.formulation import Formulation

Transition = Callable[[Tensor, Tensor, Tensor, Tensor, Draws], Tensor]


def _first_state(model: Formulation, draws: Draws, sampling: Sampling) -> Tensor:
    start = sampling.start
    return (draws.normal("start", model.spec.data.length, model.state_width) if start is None else start).double()


def _tokens(model: Formulation, z: Tensor, gamma: Tensor, self_cond: Tensor | None, vocabulary: Vocabulary) -> Tensor:
    return vocabulary.argmax(model.features(z.to(vocabulary.codebook.dtype), gamma, self_cond, vocabulary)[0])


def one_call_a_step(
    model: Formulation, draws: Draws, vocabulary: Vocabulary, sampling: Sampling, transition: Transition
) -> Tensor:
    """From z ~ N(0, I), each call takes a step, but the last, which takes the argmax."""
    levels, z, self_cond = model.sampling_levels(sampling.nfe), _first_state(model, draws, sampling), None
    for call in range(len(levels) - 1):
        gated = draws.at(call) if sampling.weighted else None
        mean, self_cond = model.denoise(z, levels[call], self_cond, vocabulary, sampling.temperature, gated)
        z = transition(z, mean.double(), levels[call], levels[call + 1], draws.at(call))
    return _tokens(model, z, levels[-1], self_cond, vocabulary)


@implements("sampler", "euler")
def euler(model: Formulation, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
    return one_call_a_step(model, draws, vocabulary, sampling, lambda z, mean, t, s, _: euler_step(z, mean, t, s))


@implements("sampler", "ddpm")
def ddpm(model: Formulation, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
    return one_call_a_step(model, draws, vocabulary, sampling, ddpm_step)


@implements("sampler", "heun")
def heun(model: Formulation, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
    """Euler's step with the mean of x̂ here and at Euler's end point. A spare call takes a plain step, last."""
    calls = model.denoiser_calls(sampling.nfe) - 1
    steps = (calls + 1) // 2
    levels = model.noise_level(torch.linspace(1, 0, steps + 1, dtype=torch.float64, device=model.device))[0]
    z, self_cond = _first_state(model, draws, sampling), None

    def denoised(z: Tensor, gamma: Tensor, self_cond: Tensor | None, call: int) -> tuple[Tensor, Tensor]:
        gated = draws.at(call) if sampling.weighted else None
        mean, feedback = model.denoise(z, gamma, self_cond, vocabulary, sampling.temperature, gated)
        return mean.double(), feedback

    for step in range(steps):
        gamma, lower = levels[step], levels[step + 1]
        mean, self_cond = denoised(z, gamma, self_cond, 2 * step)
        if 2 * step + 1 < calls:
            ahead, self_cond = denoised(euler_step(z, mean, gamma, lower), lower, self_cond, 2 * step + 1)
            mean = (mean + ahead) / 2
        z = euler_step(z, mean, gamma, lower)
    return _tokens(model, z, levels[-1], self_cond, vocabulary)
