"""Samplers for any Gaussian formulation. For one `eval.nfe`, each makes as many calls as the formulation's own."""

import torch
from torch import Tensor

from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.gaussian.noise import ddpm_step, euler_step
from langdit.formulations.language_model import Sampling
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.randomness import Draws
from langdit.registry.table import implements


@implements("sampler", "euler")
def euler(model: Formulation, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
    """Takes deterministic first-order steps."""

    def transition(z: Tensor, mean: Tensor, gamma: Tensor, lower: Tensor, draws: Draws) -> Tensor:
        return euler_step(z, mean, gamma, lower)

    return model.sample_by(transition, draws, vocabulary, sampling)


@implements("sampler", "ddpm")
def ddpm(model: Formulation, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
    """Takes ancestral steps, each with fresh noise."""
    return model.sample_by(ddpm_step, draws, vocabulary, sampling)


@implements("sampler", "heun")
def heun(model: Formulation, draws: Draws, vocabulary: Vocabulary, sampling: Sampling) -> Tensor:
    """Takes Euler's step with the mean of x̂ here and at Euler's end point. A spare call takes a plain step, last."""
    calls = model.denoiser_calls(sampling.nfe) - 1
    steps = (calls + 1) // 2
    levels = model.noise_level(torch.linspace(1, 0, steps + 1, dtype=torch.float64, device=model.device))[0]
    z = model.first_state(draws, sampling)
    self_cond = None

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
    return model.final_tokens(z, levels[-1], self_cond, vocabulary)
