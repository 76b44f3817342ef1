"""Batch order as a function of a row's position, so that it needs no table of rows and no saved state."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from langdit.values import key

_ROUNDS = 6
_BLOCK = 2**14
"""The rows over which a mixture's draws are stratified. Changing it would change runs under their ids."""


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


def drawn_sources(
    seed: int, shares: Sequence[float], positions: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Gives the source of each of these positions of a mixture's stream, and how many rows it gave before.

    Each position has a uniform number, which falls into one source's share of [0, 1). The numbers of a block are a
    shuffled, randomly shifted grid. So a source's count in an earlier block follows from the shift alone, and no
    earlier row has to be drawn. The numbers do not depend on the shares, so near shares agree on most positions.
    """
    first = int(positions.min()) // _BLOCK
    blocks = int(positions.max()) // _BLOCK + 1
    bits = _mix(np.arange(blocks, dtype=np.uint64) + np.uint64(key(seed, "mix shift"))) >> np.uint64(11)
    shifts = bits / 2**53
    ends = np.ceil(_BLOCK * np.cumsum(shares).clip(max=1) - shifts[:, None]).astype(np.int64)
    ends[:, -1] = _BLOCK
    earlier = np.diff(ends[:first], axis=1, prepend=0).sum(axis=0)

    stream = np.arange(first * _BLOCK, positions.max() + 1)
    points = shuffled_rows(seed, "mix", _BLOCK, stream)
    sources = (points[:, None] >= ends[stream // _BLOCK]).sum(axis=1)
    places = np.empty_like(stream)
    for source, count in enumerate(earlier):
        is_own = sources == source
        places[is_own] = count + np.arange(is_own.sum())
    return sources[positions - stream[0]], places[positions - stream[0]]
