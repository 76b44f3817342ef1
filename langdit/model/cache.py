"""The key-value cache of causal attention. Shapes: B rows, H heads, L tokens, k head width."""

from inspect import signature

from torch import Tensor, nn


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
        if layer not in self._kept:
            keys, values = (new.new_empty(*new.shape[:2], self.length, new.shape[3]) for new in (key, value))
            self._kept[layer] = keys, values
        keys, values = self._kept[layer]
        end = self.position + 1
        keys[:, :, self.position : end] = key
        values[:, :, self.position : end] = value
        return keys[:, :, :end], values[:, :, :end]


def takes_cache(module: nn.Module) -> bool:
    """Whether the module's `forward` has an argument called `cache`."""
    return "cache" in signature(module.forward).parameters
