"""The likelihood bound of the probability-flow ODE. With v = z/σ and q = e^(−γ/2), the flow is dv/dq = x̂."""

import torch
from torch import Tensor

from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.gaussian.noise import add_noise, alpha_sigma
from langdit.model.head.vocabulary import Vocabulary
from langdit.model.randomness import Draws


def mean_and_divergence(
    model: Formulation, z: Tensor, gamma: Tensor, probe: Tensor, vocabulary: Vocabulary
) -> tuple[Tensor, Tensor]:
    """Returns x̂, and Hutchinson's estimate of its divergence: probeᵀ·(∂x̂/∂z)·probe, [B].

    The derivative runs through the first self-conditioning pass too. Without that the result is not a bound.
    """
    with torch.enable_grad():
        z = z.detach().requires_grad_()
        mean = vocabulary.posterior_mean(model.second_pass(z, gamma, vocabulary))
        (pulled,) = torch.autograd.grad(mean, z, probe)
    return mean.detach(), (pulled * probe).sum((1, 2))


@torch.no_grad()
def ode_bound(model: Formulation, tokens: Tensor, draws: Draws, vocabulary: Vocabulary, steps: int) -> Tensor:
    """Returns each row's bound on −ln p a token, by Heun steps from the lowest γ up.

    It is (CE at the lowest γ − ∫σ·div x̂ dq + ‖v_end‖²/2 − Le/2)/L.
    """
    x = vocabulary.rows(tokens)
    levels = model.noise_level(torch.linspace(0, 1, steps + 1, dtype=torch.float64, device=x.device))[0]
    q = torch.exp(-levels / 2)
    sigma = alpha_sigma(levels)[1].flatten()
    z = add_noise(x, levels[0], draws.normal("ode-start", *x.shape[1:]))
    bound = vocabulary.cross_entropy(model.second_pass(z, levels[0], vocabulary), tokens).double().sum(-1)
    v = z.double() / sigma[0]

    def slopes(v: Tensor, level: int, probe: Tensor) -> tuple[Tensor, Tensor]:
        mean, divergence = mean_and_divergence(model, (sigma[level] * v).to(x.dtype), levels[level], probe, vocabulary)
        return mean.double(), sigma[level] * divergence.double()

    for step in range(steps):
        probe = (2 * (draws.at(step).uniform("ode-probe", *x.shape[1:]) < 0.5) - 1).to(x.dtype)
        dq = q[step + 1] - q[step]
        velocity, divergence = slopes(v, step, probe)
        next_velocity, next_divergence = slopes(v + dq * velocity, step + 1, probe)
        v = v + dq * (velocity + next_velocity) / 2
        bound -= dq * (divergence + next_divergence) / 2
    return (bound + (v.square() - 1).sum((1, 2)) / 2) / tokens.shape[1]
