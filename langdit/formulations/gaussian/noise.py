"""The variance-preserving process.

γ is the log noise-to-signal ratio, one value a row: α² = sigmoid(−γ), σ² = sigmoid(γ), z = αx + σε.
Shapes: B rows, L tokens, e state width.
"""

import torch
from torch import Tensor, nn

from langdit.model.randomness import Draws


def alpha_sigma(gamma: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scales α of the signal and σ of the noise, shaped to multiply [B, L, e].

    Args:
        gamma: The noise level: [B], or one value for all rows.

    Example:
        alpha, sigma = plugins.alpha_sigma(gamma)
    """
    gamma = gamma.reshape(-1, 1, 1)
    return torch.sigmoid(-gamma).sqrt(), torch.sigmoid(gamma).sqrt()


def add_noise(x: Tensor, gamma: Tensor, noise: Tensor) -> Tensor:
    """Returns the noisy state z = αx + σε.

    Args:
        x: The clean embeddings, [B, L, e].
        gamma: The noise level: [B], or one value for all rows.
        noise: ε from N(0, I), [B, L, e].

    Example:
        z = plugins.add_noise(x, gamma, draws.normal("noise", *x.shape[1:]))
    """
    alpha, sigma = alpha_sigma(gamma)
    return alpha.to(x.dtype) * x + sigma.to(x.dtype) * noise


def prior_loss(x: Tensor, gamma: Tensor) -> Tensor:
    """Returns the NELBO's prior term, ½(α²‖x‖² + e(σ² − 1 − ln σ²)), [B, L]. gamma is the highest level."""
    signal = torch.sigmoid(-gamma)[:, None]
    spread = -signal - nn.functional.logsigmoid(gamma)[:, None]
    return (signal * x.square().sum(-1) + x.shape[-1] * spread) / 2


def euler_step(z: Tensor, mean: Tensor, gamma: Tensor, lower: Tensor) -> Tensor:
    """Takes an Euler step: z ← α_s·x̂ + (σ_s/σ_t)(z − α_t·x̂). With v = z/σ and q = α/σ, that is v ← v + Δq·x̂.

    Args:
        z: The state, [B, L, e].
        mean: x̂, [B, L, e].
        gamma: The state's noise level.
        lower: The level to step to.

    Example:
        def transition(self, z, mean, gamma, lower, draws):
            return plugins.euler_step(z, mean, gamma, lower)
    """
    alpha_t, sigma_t = alpha_sigma(gamma)
    alpha_s, sigma_s = alpha_sigma(lower)
    return alpha_s * mean + sigma_s / sigma_t * (z - alpha_t * mean)


def ddpm_step(z: Tensor, mean: Tensor, gamma: Tensor, lower: Tensor, draws: Draws) -> Tensor:
    """Takes an ancestral step: z ← (1 − k)(α_s/α_t)·z + k·α_s·x̂ + σ_s·√k·ξ, with k = 1 − exp(γ_s − γ_t)."""
    alpha_t, _ = alpha_sigma(gamma)
    alpha_s, sigma_s = alpha_sigma(lower)
    k = -torch.expm1(lower - gamma)
    noise = draws.normal("step", *z.shape[1:])
    return (1 - k) * alpha_s / alpha_t * z + k * alpha_s * mean + sigma_s * k.sqrt() * noise
