"""The perfect denoiser of a Markov chain, in the place of a model's network.

Shapes: B rows, L tokens, K states, e state width.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from langdit.config.corpus.chain import Chain
from langdit.formulations.autoregressive import Autoregressive
from langdit.formulations.discrete.masked import Masked
from langdit.formulations.gaussian.formulation import Formulation
from langdit.formulations.language_model import LanguageModel
from langdit.model.head.vocabulary import Features, Vocabulary

_RULED_OUT = -1e4
"""The logarithm of no chance. It is finite, so that an entropy has no 0·∞."""
_LEAST_EVIDENCE = -300.0
"""Under this the exponential is a denormal number, which is slow, and far less than any transition can make up for."""


class ForwardBackward:
    """Exact inference over a row of the chain, in float64."""

    def __init__(self, chain: Chain, device: torch.device) -> None:
        self.transitions = torch.from_numpy(chain.transitions).to(device)
        self.stationary = torch.from_numpy(chain.stationary).to(device)

    def log_context(self, log_evidence: Tensor) -> Tensor:
        """ln p(y_l | the evidence at every other position) up to a constant, from ln p(evidence_l | y_l), [B, L, K]."""
        relative = log_evidence - log_evidence.amax(-1, keepdim=True)
        evidence = relative.double().clamp_min(_LEAST_EVIDENCE).exp().unbind(1)
        from_left = [self.stationary.expand_as(evidence[0])]
        from_right = [torch.ones_like(evidence[0])]
        for left, right in zip(evidence[:-1], evidence[:0:-1], strict=True):
            from_left.append(_scaled(from_left[-1] * left) @ self.transitions)
            from_right.append(_scaled(from_right[-1] * right) @ self.transitions.T)
        return (torch.stack(from_left, 1) * torch.stack(from_right[::-1], 1)).log()

    def log_posterior(self, log_evidence: Tensor) -> Tensor:
        """ln p(y_l | the evidence at all positions), [B, L, K]."""
        return (self.log_context(log_evidence) + log_evidence).log_softmax(-1)


def _scaled(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


def _gaussian(model: Formulation, exact: ForwardBackward) -> Callable[..., tuple[Features, Tensor]]:
    def features(
        z: Tensor, gamma: Tensor, self_cond: Tensor | None, vocabulary: Vocabulary, ramp: float = 1.0
    ) -> tuple[Features, Tensor]:
        z = model.with_given(z, gamma, self_cond)[0]
        logits = exact.log_posterior(model.log_evidence(z, gamma, vocabulary))
        return Features(logits.to(z.dtype), torch.zeros_like(z)), z.new_ones(len(z))

    return features


def _masked(model: Masked, exact: ForwardBackward) -> Callable[..., Tensor]:
    # By noisy token: a state is evidence for itself alone, and the mask for every state alike.
    states = torch.eye(len(exact.stationary), device=model.device)
    log_evidence = functional.pad((1 - states) * _RULED_OUT, (0, 0, 0, 1))
    return lambda tokens, *_, **__: exact.log_posterior(log_evidence[tokens]).float()


def _autoregressive(exact: ForwardBackward) -> Callable[..., Tensor]:
    # By the token that is fed: a state, or the one after them that starts a row.
    log_next = torch.cat([exact.transitions, exact.stationary[None]]).log().float()
    return lambda tokens, *_, **__: log_next[tokens]


def _declared(model: LanguageModel, exact: ForwardBackward) -> Callable[..., Features]:
    return lambda state, gamma, vocabulary: Features.of(model.exact_logits(state, gamma, exact.log_context).float())


def with_perfect_denoiser(model: LanguageModel, chain: Chain) -> LanguageModel | None:
    """A copy of the model that has its sampler, schedule and codebook, and the chain's posterior for its network.

    It is None for a model whose noise is unknown.
    """
    if not model.has_built_in_noise():
        return None
    exact = ForwardBackward(chain, model.device)
    perfect = copy.copy(model)
    if type(perfect).exact_logits is not LanguageModel.exact_logits:
        vars(perfect)["noisy_features"] = _declared(perfect, exact)
    elif isinstance(perfect, Formulation):
        vars(perfect)["features"] = _gaussian(perfect, exact)
    elif isinstance(perfect, Masked):
        vars(perfect)["hidden"] = _masked(perfect, exact)
    elif isinstance(perfect, Autoregressive):
        vars(perfect)["hidden"] = _autoregressive(exact)
    else:
        return None
    vocabulary = model.vocabulary(plain=True)
    vars(vocabulary)["logits"] = lambda features: features.hidden  # There is no head.
    vars(perfect)["vocabulary"] = lambda *_, **__: vocabulary
    return perfect
