"""What is compared with what."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

Family = Literal["ladder", "total", "removal", "factorial", "control", "tuned", "final"]


@dataclass(frozen=True)
class Comparison:
    """A weighted sum of variants, taken per seed."""

    family: Family
    variant: str
    """For a factorial term, its factors joined by ' × '."""
    baseline: str
    """Empty for a factorial term."""
    weights: Mapping[str, float]
    grid: str = ""
    final_steps: bool = False
    """Each side is read at the end of its own plan, as a FLOP-matched pair is."""
    factors: tuple[str, ...] = ()


def pair(family: Family, variant: str, baseline: str, *, final_steps: bool = False) -> Comparison:
    variant, baseline = str(variant), str(baseline)
    return Comparison(family, variant, baseline, {variant: 1.0, baseline: -1.0}, final_steps=final_steps)


def ladder_comparisons(rungs: Sequence[str]) -> list[Comparison]:
    """Each rung against the one before, and the last against the first."""
    adjacent = [pair("ladder", upper, lower) for lower, upper in pairwise(rungs)]
    return [*adjacent, pair("total", rungs[-1], rungs[0])] if len(rungs) > 2 else adjacent
