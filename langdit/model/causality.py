"""Checks on a causal network that a plugin has a hand in. One that saw the future would report a false likelihood."""

import torch
from torch import Tensor

from langdit.errors import InputError
from langdit.model.cache import KeyValueCache
from langdit.model.network import Network
from langdit.model.randomness import seeded
from langdit.spec.plugin_source import definitions
from langdit.spec.settings import RunSpec

_TOLERANCE = 1e-3


def _inputs(network: Network, spec: RunSpec) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    one, other = torch.randn(2, 1, spec.data.length, spec.model.width, generator=generator).to(network.head.weight)
    return one, other


def _hidden(network: Network, h: Tensor, cache: KeyValueCache | None = None) -> Tensor:
    with seeded(h.device, "causality"):
        hidden: Tensor = network(h, h.new_zeros(1), cache=cache)[0] if cache else network(h, h.new_zeros(1))[0]
    return hidden


def _differ(one: Tensor, other: Tensor, tolerance: float) -> bool:
    return bool((one - other).abs().max() > tolerance * other.abs().max())


def refuse_leaks(network: Network, spec: RunSpec) -> None:
    one, other = _inputs(network, spec)
    whole = _hidden(network, one)
    for cut in (1, spec.data.length // 2, spec.data.length - 1):
        changed = _hidden(network, torch.cat([one[:, :cut], other[:, cut:]], dim=1))
        if _differ(changed[:, :cut], whole[:, :cut], _TOLERANCE / 100):
            raise InputError(
                f"{definitions(spec.parts.values())} lets a token see later ones, so the likelihood of "
                f"{spec.formulation.name} would be false. Mask them out where spec.traits.causal is true."
            )


def refuse_wrong_cache(network: Network, spec: RunSpec) -> None:
    h, cache = _inputs(network, spec)[0], KeyValueCache(spec.data.length)
    stepwise = torch.cat([_hidden(network, token, cache) for token in h.split(1, dim=1)], dim=1)
    if _differ(stepwise, _hidden(network, h), _TOLERANCE):
        raise InputError(
            f"{definitions(spec.parts.values())} gives other values with the key-value cache than without. "
            "Mend it, or set formulation.cache to false, which retrains nothing."
        )
