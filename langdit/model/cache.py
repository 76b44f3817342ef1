"""The key-value cache of causal attention. Shapes: B rows, H heads, L tokens, k head width."""

from inspect import signature

from torch import Tensor, nn


class KeyValueCache:
    """What each attention layer has seen so far. With one, the network takes one token a call."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.position = 0
        """Of the token that is passing through the network."""
        self._kept: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Adds this token's key and value, [B, H, 1, k]. Gives the layer's up to here, [B, H, position + 1, k]."""
        if layer not in self._kept:
            keys, values = (new.new_empty(*new.shape[:2], self.length, new.shape[3]) for new in (key, value))
            self._kept[layer] = keys, values
        (keys, values), end = self._kept[layer], self.position + 1
        keys[:, :, self.position : end], values[:, :, self.position : end] = key, value
        return keys[:, :, :end], values[:, :, :end]


def takes_cache(module: nn.Module) -> bool:
    return "cache" in signature(module.forward).parameters
