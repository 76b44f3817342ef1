"""Unusual runs, which lie far from their variant's other seeds. They are named, and never dropped."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

import numpy as np

TYPICAL_GAPS = 6
_FEWEST_SEEDS = 3


def typical_gap(variants: Iterable[tuple[str, Mapping[int, float]]]) -> float:
    """The median of |y_s − y_s′| over every variant's pairs of seeds, or 0 if there is no pair.

    Each variant comes as a name for its runs, and its values by seed. Aliases share the name, and so count once.
    """
    gaps = {
        (runs, first, second, abs(values[first] - values[second]))
        for runs, values in variants
        for first, second in combinations(sorted(values), 2)
    }
    return float(np.median([gap for *_, gap in gaps])) if gaps else 0.0


def unusual_seeds(values: Mapping[int, float], gap: float, margin: float) -> Sequence[int]:
    """The seeds that lie more than six typical gaps from their variant's median.

    The gap is zero where most runs tie, as with no repeated 4-gram. Then the margin says what is far.
    """
    if len(values) < _FEWEST_SEEDS:
        return []
    middle = np.median(list(values.values()))
    return [seed for seed, value in values.items() if abs(value - middle) > (TYPICAL_GAPS * gap or margin)]
