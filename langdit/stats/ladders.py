"""The numbers of Table 4: each rung against the one before it, and against the first."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise

from langdit.stats.contrasts import ComparisonResult, Contrast, differences_of, judged_alone
from langdit.stats.intervals import Estimate
from langdit.stats.results import Measurement, Results, VariantInfo
from langdit.sweep.comparison import pair

_Headlines = dict[tuple[str, str, str], Contrast | None]
"""The contrasts under the headline metric, by family, variant and baseline."""


@dataclass(frozen=True)
class Rung:
    """One rung of a ladder, read at the step of its contrast if it has one."""

    measurement: Measurement
    is_first: bool
    contrast: Contrast | None
    """Against the rung before."""
    total: Estimate | None
    """Against the ladder's reference. None up to that rung."""


@dataclass(frozen=True)
class Ladder:
    """A ladder at one grid value."""

    grid: str
    step: int
    reference: str
    """The first rung that has results."""
    rungs: list[Rung]
    overall: Contrast | None
    """The last rung against the first."""
    finals: list[Contrast]
    """Neighbours of different lengths, each at its end."""


def rungs_by_grid(variants: Iterable[VariantInfo]) -> dict[str, list[str]]:
    """The names of the rungs in order, for each grid value."""
    found: dict[str, list[str]] = {}
    for variant in sorted(variants, key=lambda variant: variant.rung or 0):
        if variant.rung:
            found.setdefault(variant.grid, []).append(variant.name)
    return found


def _total(results: Results, headlines: _Headlines, rung: str, reference: str) -> Estimate:
    """Where it is a contrast of the sweep, that one's interval. Otherwise that of a family of one."""
    contrast = headlines.get(("total", rung, reference)) or headlines.get(("ladder", rung, reference))
    if contrast:
        return contrast.estimate
    for difference in differences_of(results, pair("total", rung, reference), [results.metric]):
        if difference.is_headline and difference.steps[rung] == results.variant_step(rung):
            return judged_alone(results, difference).estimate
    return Estimate(0)


def _ladder(results: Results, headlines: _Headlines, grid: str, names: list[str], shown: Collection[str]) -> Ladder:
    reference = next((name for name in names if results.measurement(name).seeds), names[0])
    rungs = []
    for place, name in enumerate(names):
        if name in shown:
            contrast = headlines.get(("ladder", name, names[place - 1])) if place else None
            total = _total(results, headlines, name, reference) if place > names.index(reference) else None
            measurement = results.measurement(name, contrast.steps[name] if contrast else None)
            rungs.append(Rung(measurement, place == 0, contrast, total))
    overall = headlines.get(("total", names[-1], names[0]))
    finals = [headlines.get(("final", upper, lower)) for lower, upper in pairwise(names)]
    return Ladder(grid, results.grid_steps[grid], reference, rungs, overall, [each for each in finals if each])


def compute_ladders(results: Results, comparisons: Iterable[ComparisonResult], shown: Collection[str]) -> list[Ladder]:
    """The shown part of the ladder, for each grid value. Rungs that are only baselines of controls make no ladder."""
    only_rungs = all(variant.rung for variant in results.variants.values())
    if not only_rungs and not any(comparison.family == "ladder" for comparison in results.comparisons):
        return []
    headlines: _Headlines = {}
    for each in comparisons:
        key = each.comparison.family, each.comparison.variant, each.comparison.baseline
        headlines[key] = each.headlines.get(results.metric.name)
    grids = rungs_by_grid(results.variants.values())
    shown_grids = rungs_by_grid(results.variants[name] for name in shown)
    return [_ladder(results, headlines, grid, grids[grid], shown) for grid in shown_grids]
