"""Gives two sets of texts like lengths, since a distance between them would otherwise measure their lengths."""

from collections.abc import Sequence

import numpy as np

_NEGLIGIBLE = 0.05
"""The share of the mean length by which two sets may differ and still be alike."""
_CHANCE = 0.01


def _capped(own: Sequence[int], other: Sequence[int]) -> list[int]:
    """Caps each length at the other set's length of the same rank. Ties are ranked at random, and not by place."""
    ranks = np.lexsort((np.random.default_rng(1).random(len(own)), np.array(own))).argsort()
    caps = np.quantile(other, (ranks + 0.5) / len(own), method="inverted_cdf")
    return [int(length) for length in np.minimum(own, caps)]


def like_lengths(one: Sequence[int], other: Sequence[int]) -> tuple[list[int], list[int]]:
    """The lengths to cut two sets of texts to, so that both have the same distribution of lengths.

    Sets that differ only a little, or by chance, stay whole: cutting would take the endings from one side's texts.
    """
    from scipy.stats import ks_2samp, wasserstein_distance

    is_large = one and other and wasserstein_distance(one, other) > _NEGLIGIBLE * np.mean(one)
    if is_large and ks_2samp(one, other, method="asymp").pvalue < _CHANCE:
        return _capped(one, other), _capped(other, one)
    return list(one), list(other)
