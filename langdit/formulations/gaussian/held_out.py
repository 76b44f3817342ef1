"""What is measured of a Gaussian formulation on held-out rows: its NELBO, and its learned curves."""

from __future__ import annotations

from statistics import fmean
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from langdit.formulations.gaussian.noise import add_noise, prior_loss
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.randomness import Draws

if TYPE_CHECKING:
    from langdit.formulations.gaussian.formulation import Formulation

_CURVE_LEVELS = 25


def nelbo_terms(
    model: Formulation, tokens: Tensor, t: Tensor, draws: Draws, vocabulary: Vocabulary
) -> dict[str, Tensor]:
    """CE at the lowest γ, ½e^(−γ)·γ′(t)·‖x̂ − x‖² for a uniform t [B], and the prior. Each is [B], a token."""
    x = vocabulary.rows(tokens)
    lowest, highest = model.noise_level(t.new_tensor([0, 1]))[0].split(1)
    times, stretch = (t, 1) if model.uses_first_estimator else model.held_out_times(t)
    gamma, slope = model.noise_level(times)
    nearly_clean = add_noise(x, lowest, draws.normal("reconstruction", *x.shape[1:]))
    noisy = add_noise(x, gamma, draws.normal("diffusion", *x.shape[1:]))
    error = (vocabulary.posterior_mean(model.second_pass(noisy, gamma, vocabulary)) - x).square().sum(-1)
    return {
        "reconstruction": vocabulary.cross_entropy(model.second_pass(nearly_clean, lowest, vocabulary), tokens).mean(
            -1
        ),
        "diffusion": torch.exp(-gamma) * slope * stretch * error.mean(-1) / 2,
        "prior": prior_loss(x, highest).mean(-1),
    }


def curves(model: Formulation, tokens: Tensor, draws: Draws, vocabulary: Vocabulary) -> dict[str, list[float]]:
    """The schedule, the shortcut's multiplier and the mean feedback weight, over the levels."""
    x = vocabulary.rows(tokens)
    # Closer together at the ends, where γ moves fastest.
    t = (1 - torch.linspace(0, torch.pi, _CURVE_LEVELS, dtype=torch.float64, device=model.device).cos()) / 2
    levels, noise = model.noise_level(t)[0], draws.normal("curves", *x.shape[1:])
    shortcut, feedback = [], []
    for gamma in levels:
        features, gain = model.features(add_noise(x, gamma, noise), gamma, None, vocabulary)
        shortcut.append(fmean(gain.tolist()))
        feedback.append(float(model.gate_weights(vocabulary.posterior(features)[1], draws).mean()))
    return {"t": t.tolist(), "gamma": levels.tolist(), "shortcut": shortcut, "feedback": feedback}
