"""`LossParts`: the training times, the loss weight and the further terms that the `loss` settings choose.

Shapes: B rows, L tokens, V vocabulary rows, n positions of a block, K terms.
"""

import math
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn import functional

from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.model.counting import count_flops
from langdit.model.head.vocabulary import Features, Regression, TokenLosses, Vocabulary
from langdit.model.randomness import named
from langdit.registry.plugin_code import definitions
from langdit.registry.table import Part

LOSS_KINDS = ("times", "loss_weight", "loss_term")
_COUNTED_ROWS = 2
_LEAST_UNIFORM = 2**-24
"""u stays this far inside (0, 1), so that it rounds to neither end in float32."""
_RANGES = {"times": (1.0, "times from 0 to 1"), "loss_weight": (math.inf, "finite weights of 0 or more")}


class LossPartError(InputError):
    """A refusal of chosen times, a loss weight or a loss term, which names the part."""


class LossParts(nn.Module):
    """The parts that `loss.times`, `loss.weight` and `loss.terms` choose. Every model has them as `loss_parts`.

    A formulation's `loss` calls those that make sense for it. Choosing a part that it never calls is an error.

    Example:
        t = self.loss_parts.times(batch.uniform())
        gamma = self.noise_level(t)[0]
        weight = self.loss_parts.weight(t, gamma).float() / (batch.size * length)
        losses, metrics = self.loss_parts.cross_entropy(vocabulary, features, batch.tokens, weight)
        return plugins.Loss(losses.total, metrics)
    """

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self._parts = {kind: [part for part in spec.chosen(kind) if part.origin] for kind in LOSS_KINDS}
        self._parts["loss_term"].sort(key=lambda part: part.name)  # Their order is no part of a run's identity.
        self.called: list[Part] = []
        """The parts that have been called, from which planning learns what a formulation's loss uses."""
        for part in self.chosen():
            self.add_module(_layer_name(part), named(_layer_name(part), part.build, spec))

    def chosen(self, kind: str | None = None) -> list[Part]:
        """Returns the chosen parts of one kind or of all, without the built-in ones, which do nothing."""
        return list(chain(*self._parts.values())) if kind is None else self._parts[kind]

    def layer(self, part: Part) -> nn.Module:
        """Returns a chosen part's layer."""
        return self.get_submodule(_layer_name(part))

    def apply_part(self, part: Part, *inputs: Tensor) -> Tensor:
        """Calls a part's layer, and checks that it gives one value for each row of its inputs."""
        if part not in self.called:
            self.called.append(part)
        layer = self.layer(part)
        state = [each for each in chain(layer.parameters(), layer.buffers()) if each.is_floating_point()]
        if state and part.kind != "loss_term":
            inputs = tuple(each.to(state[0]) for each in inputs)
        value = layer(*inputs)
        if not isinstance(value, Tensor) or value.shape != inputs[0].shape[:1]:
            found = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise LossPartError(
                f"{definitions([part])} must return a tensor with one value for each row of its input, "
                f"[{len(inputs[0])}], and returned {found}."
            )
        return value if part.kind == "loss_term" else _in_range(part, value.double())

    def times(self, u: Tensor) -> Tensor:
        """Maps a stratified uniform u [B] to the training times t [B], in float64. t = 1 is the most noise.

        u may be on the host, and t then is too, unless the part has weights.
        """
        for part in self._parts["times"]:
            return self.apply_part(part, u.double().clamp(_LEAST_UNIFORM, 1 - _LEAST_UNIFORM))
        return u

    def weight(self, t: Tensor, gamma: Tensor) -> Tensor:
        """Returns the factor [B] on each row's weight, in the dtype of gamma. It sends no gradient into t or gamma."""
        for part in self._parts["loss_weight"]:
            inputs = (each.detach().to(torch.float64, copy=True) for each in (t, gamma))
            return self.apply_part(part, *inputs).to(gamma.dtype)
        return torch.ones_like(gamma)

    def score_function(self, chance: Tensor, drawn: Tensor) -> Tensor:
        """Returns ones [B] with the gradient of ln Pr(drawn), where each of `drawn` [B, L] was true with `chance` [B].

        A draw of tokens has no gradient. With this factor on each row's weight, times that learn get an unbiased one.
        """
        count = drawn.sum(1)
        log_p = count * chance.log() + (drawn.shape[1] - count) * torch.log1p(-chance)
        return (log_p - log_p.detach()).exp()

    def terms(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Returns each term's value [n, K] for a block of logits [n, V], inside `vocabulary.map_logits`."""
        values = [self.apply_part(part, logits, tokens).to(logits.dtype) for part in self._parts["loss_term"]]
        return torch.stack(values, 1) if values else logits.new_empty(len(logits), 0)

    def sum_of_terms(self, values: Tensor, weight: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns Σ weight·term over the values [B, L, K] of `terms`, for a weight [B], and each one's share to log."""
        sums = (weight[:, None, None] * values).sum((0, 1))
        return sums.sum(), dict(zip(self.metric_names, sums.detach(), strict=True))

    @property
    def metric_names(self) -> list[str]:
        """The names under which the terms are logged. The step adds each up over micro-batches and workers."""
        return [f"train/term/{part.name}" for part in self._parts["loss_term"]]

    def cross_entropy(
        self,
        vocabulary: Vocabulary,
        features: Features,
        tokens: Tensor,
        weight: Tensor,
        regression: Regression | None = None,
    ) -> tuple[TokenLosses, dict[str, Tensor]]:
        """Returns `vocabulary.loss` with the terms added to each cross-entropy in `total`, and their metrics.

        The result's `cross_entropy` stays without weight and terms.
        """
        if not self._parts["loss_term"]:
            return vocabulary.loss(features, tokens, weight, regression), {}

        def of_block(logits: Tensor, tokens: Tensor) -> Tensor:
            cross_entropy = functional.cross_entropy(logits, tokens, reduction="none")
            return torch.cat([cross_entropy[:, None], self.terms(logits, tokens)], 1)

        if regression is None:
            values = vocabulary.map_logits(of_block, features, tokens)
            error = torch.zeros_like(values[..., 0])
            total = values.new_zeros(())
        else:
            values, error = _with_squared_error(of_block, vocabulary, features, tokens, regression)
            total = (regression.weight[:, None] * error).sum()
        of_terms, metrics = self.sum_of_terms(values[..., 1:], weight)
        total = total + (weight[:, None] * values[..., 0]).sum() + of_terms
        return TokenLosses(total, values[..., 0].detach(), error.detach()), metrics

    def counted_flops(self, spec: RunSpec, device: torch.device, share_with_terms: float) -> float:
        """Counts the parts' own training FLOPs a token, if that share of the tokens has terms."""
        u = torch.full((_COUNTED_ROWS,), 0.5, dtype=torch.float64, device=device)
        logits = torch.zeros(_COUNTED_ROWS, spec.model.vocab_rows, device=device, requires_grad=True).clone()
        tokens = torch.zeros(_COUNTED_ROWS, dtype=torch.int64, device=device)
        of_rows = count_flops(lambda: _differentiate(self.times(u) + self.weight(u, u)))
        of_positions = count_flops(lambda: _differentiate(self.terms(logits, tokens)))
        return (of_rows / spec.data.length + share_with_terms * of_positions) / _COUNTED_ROWS


def _differentiate(value: Tensor) -> None:
    if value.requires_grad:
        torch.autograd.backward(value.sum())


def _with_squared_error(
    function: Callable[[Tensor, Tensor], Tensor],
    vocabulary: Vocabulary,
    features: Features,
    tokens: Tensor,
    regression: Regression,
) -> tuple[Tensor, Tensor]:
    """Returns a function of logits and tokens [B, L, k], and ‖x̂ − target‖² [B, L], from one pass of the head."""
    codebook = vocabulary.codebook

    def of_block(logits: Tensor, tokens: Tensor, target: Tensor, frozen: Tensor, frozen_query: Tensor) -> Tensor:
        logits = torch.addmm(logits, frozen_query, codebook.detach().T)
        p = logits.softmax(1)
        mean = torch.where(frozen, p @ codebook.detach(), p @ codebook)
        return torch.cat([function(logits, tokens), (mean - target).square().sum(1, keepdim=True)], 1)

    # The frozen rows' shortcut is added inside, where the codebook is a constant.
    frozen = regression.frozen[:, None, None]
    others = Features(features.hidden, features.query * ~frozen)
    values = vocabulary.map_logits(of_block, others, tokens, regression.target, frozen, features.query * frozen)
    return values[..., :-1], values[..., -1]


def _layer_name(part: Part) -> str:
    return f"{part.kind.removeprefix('loss_')}_{part.name}"


def _in_range(part: Part, value: Tensor) -> Tensor:
    """Refuses a value that is out of range. On a GPU the host must not wait, so there the loss becomes NaN."""
    highest, wanted = _RANGES[part.kind]
    is_valid = value.isfinite() & (value >= 0) & (value <= highest)
    if not value.is_cpu:
        return value + torch.where(is_valid, 0, math.nan)
    if not is_valid.all():
        raise LossPartError(
            f"{definitions([part])} must return {wanted}, and returned {value[~is_valid][0].item():.4g}."
        )
    return value
