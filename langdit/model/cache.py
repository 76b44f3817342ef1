"""The key-value cache of causal attention. Shapes: B rows, H heads, L tokens, k head width."""

from inspect import signature

import torch
from torch import Tensor, nn
from torch.nn import functional


class KeyValueCache:
    """The keys and values that each attention layer has seen so far. With one, the network takes one token a call.

    Args:
        length: The most tokens that it holds.

    Example:
        if cache is not None:
            key, value = cache.extend(self, key, value)
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self.position = 0
        """The position of the token that is passing through the network."""
        self._kept: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Adds this token's key and value, [B, H, 1, k], and returns all of the layer's, [B, H, position + 1, k]."""
        keys, values = self._store(layer, key, value)
        return keys[:, :, : self.position + 1], values[:, :, : self.position + 1]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Adds this token's key and value, and returns its query's attention to all so far, [B, H, 1, k].

        It masks the rest of the cache, and so has one shape. cuDNN would make a new plan for every length.
        """
        is_seen = torch.arange(self.length, device=query.device)[None] <= self.position
        return functional.scaled_dot_product_attention(query, *self._store(layer, key, value), attn_mask=is_seen)

    def _store(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._kept:
            keys, values = (new.new_zeros(*new.shape[:2], self.length, new.shape[3]) for new in (key, value))
            self._kept[layer] = keys, values
        keys, values = self._kept[layer]
        here = slice(self.position, self.position + 1)
        keys[:, :, here] = key
        values[:, :, here] = value
        return keys, values


def takes_cache(module: nn.Module) -> bool:
    """Whether the module's `forward` has an argument called `cache`."""
    return "cache" in signature(module.forward).parameters
