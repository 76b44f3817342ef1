"""Turns the part that `model.network` chooses into layers. A layer is one run of a block in a pass.

The part calls blocks as it likes. A block that it calls again gets a further module with the same parameters, so
whatever is kept for each module is kept for each layer: a probe's hooks, and the keys and values in a cache.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from langdit.config.settings import RunSpec
from langdit.errors import InputError
from langdit.model.assembly import build_part
from langdit.model.randomness import named
from langdit.registry.table import implements

Blocks = Sequence[Callable[[Tensor, Tensor | None], Tensor]]
"""The blocks as an arrangement gets them: functions of h [B, L, d], and of the conditioning [B, c] or None."""
_TRACED_ROWS = 2


@implements("network", "stack")
class Stack(nn.Module):
    """Runs each block once, in order."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()

    def forward(self, h: Tensor, conditioning: Tensor | None, blocks: Blocks) -> Tensor:
        for block in blocks:
            h = block(h, conditioning)
        return h


def block_order(spec: RunSpec) -> list[int]:
    """Returns the index of each layer's block. It runs a spare copy of the arrangement on blocks that do nothing."""
    arrangement = build_part("network", spec, "arrangement")
    name = spec.parts["network"].name
    h = torch.ones(_TRACED_ROWS, spec.data.length, spec.model.width)
    conditioning = torch.ones(_TRACED_ROWS, spec.model.conditioning) if spec.traits.conditioned else None

    def traced(training: bool) -> list[int]:
        order: list[int] = []

        def block(index: int, h: Tensor, conditioning: Tensor | None) -> Tensor:
            order.append(index)
            return h.clone()

        block.__qualname__ = "block"  # Python's error for a call with the wrong arguments names it.
        with torch.no_grad():
            arrangement.train(training)(h, conditioning, [partial(block, index) for index in range(spec.model.depth)])
        return order

    # Named, so that an arrangement which draws noise changes no later layer's starting weights.
    order = named("block order", traced, True)
    if not order:
        raise InputError(f"the network '{name}' runs no block, so their settings would have no effect.")
    if named("block order", traced, False) != order:
        raise changed_order(name, order)
    return order


def changed_order(name: str, order: Sequence[int]) -> InputError:
    """The error for an arrangement whose passes differ, which would have no one number of layers or FLOPs."""
    return InputError(
        f"the network '{name}' must run the same blocks in every pass, in training and in evaluation. "
        f"It first ran {list(order)}, and then others. To drop a block at random, run it and mask its change to h."
    )


def build_layers(spec: RunSpec, order: Sequence[int]) -> nn.Sequential:
    """Builds a module for each layer. Block 3 is named `3` where it first runs, and then `3_1`, `3_2` and so on."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for position, index in enumerate(order):
        earlier_runs = order[:position].count(index)
        if earlier_runs:
            block = layers[str(index)]
            shared = {id(parameter): parameter for parameter in block.parameters()}
            layers[f"{index}_{earlier_runs}"] = copy.deepcopy(block, shared)
        else:
            layers[str(index)] = build_part("block", spec, f"blocks.{index}")
    container = nn.Sequential(layers)
    container.register_state_dict_post_hook(_store_once)
    container.register_load_state_dict_pre_hook(_load_into_every_layer)
    return container


def _repeated_weights(layers: nn.Module, prefix: str) -> dict[str, str]:
    """For each weight of a block's later layers, the name that it has in the block's first."""
    return {
        f"{prefix}{name}.{weight}": f"{prefix}{name.partition('_')[0]}.{weight}"
        for name, layer in layers.named_children()
        if "_" in name
        for weight, _ in layer.named_parameters(remove_duplicate=False)
    }


def _store_once(layers: nn.Module, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    for repeated in _repeated_weights(layers, prefix):
        del weights[repeated]


def _load_into_every_layer(layers: nn.Module, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    for repeated, first in _repeated_weights(layers, prefix).items():
        if first in weights:
            weights[repeated] = weights[first]
