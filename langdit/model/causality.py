"""Checks that a causal model with a plugin in it cannot see later tokens, which would make its likelihood false."""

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
    """Raises InputError if output i depends on an input after i − `lag`.

    `one` and `other` are two different inputs [B, L, …], which are spliced at several positions.
    """

    def keyed(inputs: Tensor) -> Tensor:
        with seeded(inputs.device, "causality"):
            return outputs(inputs)

    whole = keyed(one)
    length = spec.data.length
    for cut in (1 - lag, length // 2, length - 1):
        changed = keyed(torch.cat([one[:, :cut], other[:, cut:]], dim=1))
        if _differ(changed[:, : cut + lag], whole[:, : cut + lag], _TOLERANCE / 100):
            raise InputError(
                f"{definitions(spec.parts.values())} lets a token see later ones, so the likelihood of "
                f"{spec.formulation.name} would be false. Mask them out where spec.traits.causal is true."
            )


def cache_agrees(outputs: Callable[[Tensor, KeyValueCache | None], Tensor], tokens: Tensor) -> bool:
    """Whether feeding `tokens` [B, L] one at a time through the cache gives the outputs of the whole rows."""
    cache = KeyValueCache(tokens.shape[1])
    whole = outputs(tokens, None)
    try:
        stepwise = torch.cat([outputs(token, cache) for token in tokens.split(1, dim=1)], dim=1)
    except Exception:  # An arrangement is given no cache, so its author need not expect a row of one token.
        return False
    return stepwise.shape == whole.shape and not _differ(stepwise, whole, _TOLERANCE)
