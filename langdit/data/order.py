"""Batch order as a function of a row's position, so that it needs no table of rows and no saved state."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from langdit.config.sources import Reading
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


def _from_start_of_block(
    seed: int, shares: Sequence[float], start: int, stop: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Gives each source's count before the block that holds `start`, and the sources from there to before `stop`.

    Each position has a uniform number, which falls into one source's share of [0, 1). The numbers of a block are a
    shuffled, randomly shifted grid. So a source's count in an earlier block follows from the shift alone, and no
    earlier row has to be drawn. The numbers do not depend on the shares, so near shares agree on most positions.
    """
    first = start // _BLOCK
    bits = _mix(np.arange(stop // _BLOCK + 1, dtype=np.uint64) + np.uint64(key(seed, "mix shift"))) >> np.uint64(11)
    shifts = bits / 2**53
    ends = np.ceil(_BLOCK * np.cumsum(shares).clip(max=1) - shifts[:, None]).astype(np.int64)
    ends[:, -1] = _BLOCK
    stream = np.arange(first * _BLOCK, stop)
    points = shuffled_rows(seed, "mix", _BLOCK, stream)
    earlier = np.diff(ends[:first], axis=1, prepend=0).sum(axis=0)
    return earlier, (points[:, None] >= ends[stream // _BLOCK]).sum(axis=1)


def drawn_sources(
    seed: int, shares: Sequence[float], positions: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Gives the source of each of these positions of a mixture's stream, and how many rows it gave before."""
    start = int(positions.min())
    earlier, sources = _from_start_of_block(seed, shares, start, int(positions.max()) + 1)
    places = np.empty_like(sources)
    for source, count in enumerate(earlier):
        is_own = sources == source
        places[is_own] = count + np.arange(is_own.sum())
    within = positions - start // _BLOCK * _BLOCK
    return sources[within], places[within]


def _rows_before(seed: int, shares: Mapping[str, float], position: int) -> dict[str, int]:
    earlier, sources = _from_start_of_block(seed, list(shares.values()), position, position)
    return dict(zip(shares, (earlier + np.bincount(sources, minlength=len(shares))).tolist(), strict=True))


def source_offsets(seed: int, readings: Sequence[Reading]) -> list[int]:
    """Gives what the last reading must add to each source's places, to go on where the earlier ones left that."""
    offsets: Counter[str] = Counter()
    for reading in readings:
        offsets.subtract(_rows_before(seed, reading.shares, reading.start))
    for reading in readings[:-1]:
        offsets.update(_rows_before(seed, reading.shares, reading.stop))
    return [offsets[name] for name in readings[-1].shares]
