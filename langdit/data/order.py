"""A shuffle that is a function of the index, so that batch order needs no table of rows and no saved state."""

import numpy as np
from numpy.typing import NDArray

from langdit.values import key

_ROUNDS = 6


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def shuffled_rows(seed: int, purpose: str, count: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Gives the rows at these positions of an endless stream, in which each epoch permutes `count` rows anew.

    A Feistel network permutes the next power of four. Values past `count` go through it again until they fit.
    """
    epochs, values = (part.astype(np.uint64) for part in np.divmod(positions.ravel(), count))
    half = np.uint64(max(((count - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.stack([_mix(epochs + np.uint64(key(seed, purpose, index))) for index in range(_ROUNDS)])
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for round_keys in keys[:, pending]:
            left, right = right, left ^ (_mix(right + round_keys) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64).reshape(positions.shape)
