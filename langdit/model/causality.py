"""Checks on a causal model that a plugin has a hand in. One that saw the future would report a false likelihood."""

from collections.abc import Callable

import torch
from torch import Tensor

from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.model.cache import KeyValueCache
from langdit.model.randomness import seeded
from langdit.registry.plugin_code import definitions

_TOLERANCE = 1e-3


def _differ(one: Tensor, other: Tensor, tolerance: float) -> bool:
    return bool((one - other).abs().max() > tolerance * other.abs().max())


def refuse_leaks(outputs: Callable[[Tensor], Tensor], one: Tensor, other: Tensor, spec: RunSpec, lag: int = 0) -> None:
    """`one` and `other` are inputs [B, L, …]. Output i may depend on the inputs up to i − `lag`."""

    def keyed(inputs: Tensor) -> Tensor:
        with seeded(inputs.device, "causality"):
            return outputs(inputs)

    whole, length = keyed(one), spec.data.length
    for cut in (1 - lag, length // 2, length - 1):
        changed = keyed(torch.cat([one[:, :cut], other[:, cut:]], dim=1))
        if _differ(changed[:, : cut + lag], whole[:, : cut + lag], _TOLERANCE / 100):
            raise InputError(
                f"{definitions(spec.parts.values())} lets a token see later ones, so the likelihood of "
                f"{spec.formulation.name} would be false. Mask them out where spec.traits.causal is true."
            )


def cache_agrees(outputs: Callable[[Tensor, KeyValueCache | None], Tensor], tokens: Tensor) -> bool:
    """Whether one token at a time gives what the whole rows [B, L] do."""
    cache = KeyValueCache(tokens.shape[1])
    stepwise = torch.cat([outputs(token, cache) for token in tokens.split(1, dim=1)], dim=1)
    return not _differ(stepwise, outputs(tokens, None), _TOLERANCE)
