"""The two gradients that reach the codebook at each level: through the noisy state, and through the shortcut."""

import torch
from torch import Tensor
from torch.nn import functional

from langdit.evaluation.probes.held_out import Curves, HeldOut
from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.language_model import LanguageModel
from langdit.registry.table import implements


@implements("probe", "codebook_gradient")
def codebook_gradient(model: LanguageModel, held_out: HeldOut) -> Curves:
    """Differentiates one pass's mean cross-entropy, as if the shortcut were not detached."""
    if not isinstance(model, Formulation):
        return {}
    codebook = model.codebook()

    @torch.enable_grad()
    def measure(gamma: float) -> dict[str, Tensor]:
        in_state, in_shortcut = (codebook.detach().requires_grad_() for _ in range(2))
        vocabulary = model.vocabulary(in_shortcut)
        vocabulary.detach = False
        for rows in held_out:
            z = rows.noisy(functional.embedding(rows.tokens, in_state), gamma)
            features, _ = model.features(z, rows.level(gamma), None, vocabulary)
            weight = z.new_full((len(z),), 1 / held_out.tokens.numel())
            torch.autograd.backward(vocabulary.loss(features, rows.tokens, weight).total)
        assert in_state.grad is not None
        assert in_shortcut.grad is not None
        one, other = in_state.grad.double(), in_shortcut.grad.double()
        cosine = one.flatten() @ other.flatten() / (one.norm() * other.norm())
        return {"through_state": one.norm(), "through_shortcut": other.norm(), "cosine": cosine}

    return held_out.by_level(measure)
