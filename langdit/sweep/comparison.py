"""Comparisons, which say what is compared with what. Their numbers are contrasts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

Family = Literal["ladder", "total", "removal", "factorial", "control", "tuned", "final"]


@dataclass(frozen=True)
class Comparison:
    """One comparison among variants: a weighted sum of their results, taken seed by seed."""

    family: Family
    variant: str
    """For a factorial term, its factors joined by ' × '."""
    baseline: str
    """Empty for a factorial term."""
    weights: Mapping[str, float]
    grid: str = ""
    """The size and grid values that its variants share, such as `lr=0.001`."""
    final_steps: bool = False
    """Whether each side is read at its own `train.steps`, as a FLOP-matched pair is."""
    factors: tuple[str, ...] = ()


def pair(family: Family, variant: str, baseline: str, *, final_steps: bool = False) -> Comparison:
    """The comparison of one variant with a baseline."""
    variant = str(variant)  # Without the file and line that a name from YAML carries.
    baseline = str(baseline)
    return Comparison(family, variant, baseline, {variant: 1.0, baseline: -1.0}, final_steps=final_steps)


def ladder_comparisons(rungs: Sequence[str]) -> list[Comparison]:
    """Compares each rung with the one before, and the last with the first."""
    adjacent = [pair("ladder", upper, lower) for lower, upper in pairwise(rungs)]
    return [*adjacent, pair("total", rungs[-1], rungs[0])] if len(rungs) > 2 else adjacent
