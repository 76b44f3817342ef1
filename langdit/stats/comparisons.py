"""What a study compares: what its file asks for, and what follows from that."""

from collections.abc import Iterator
from dataclasses import replace

from langdit.stats.best import choices
from langdit.stats.results import Study
from langdit.sweep.comparison import Comparison, pair


def _tuned(study: Study) -> list[Comparison]:
    """Every pair again, with each side at its own best grid value, and at its own end where the lengths differ."""
    best = {name: each.best for each in choices(study) for name in each.candidates if each.best}
    found = {}
    for comparison in study.comparisons:
        if not comparison.factors and all(name in best for name in comparison.weights):
            sides = best[comparison.variant], best[comparison.baseline]
            unequal = len({study.end_of(name) for name in sides}) > 1
            found[sides] = pair("tuned", *sides, final_steps=comparison.final_steps or unequal)
    return list(found.values())


def _at_their_ends(study: Study, comparisons: list[Comparison]) -> Iterator[Comparison]:
    """Sides of different lengths meet at a step that is only part of the way for one, so their ends are shown too."""
    for comparison in comparisons:
        ends = {name: study.end_of(name) for name in comparison.weights}
        if len(set(ends.values())) > 1 and study.steps_for(comparison) != ends:
            yield replace(comparison, family="final", final_steps=True)


def all_comparisons(study: Study) -> list[Comparison]:
    whole = study.whole
    found = [*whole.comparisons, *_tuned(whole)]
    finals = {(each.variant, each.baseline): each for each in _at_their_ends(whole, found)}
    return [each for each in (*found, *finals.values()) if study.shows(each)]
