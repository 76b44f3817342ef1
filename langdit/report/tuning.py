"""What is said of `tune` and of a grid's best values, in sentences and warnings."""

from collections.abc import Iterator, Mapping

from langdit.config.adaptive import Number
from langdit.registry.metrics import LIKELIHOOD
from langdit.report import formatting
from langdit.stats.findings import Findings
from langdit.stats.tuning import SearchCurve
from langdit.text import listed

_MOST_NAMED = 8


def shown_searches(findings: Findings) -> dict[str, SearchCurve]:
    """The searches of the variants that are shown."""
    return {name: curve for name, curve in findings.searches.items() if name in findings.shown}


def by_value(findings: Findings, values: Mapping[str, Number]) -> str:
    """Variants' values, as '0.005 for R1 and R2; 0.01 for R7'."""
    groups: dict[Number, list[str]] = {}
    for name, value in values.items():
        groups.setdefault(value, []).append(findings.label(name))
    return "; ".join(
        f"{formatting.setting(value)} for {listed(groups[value], _MOST_NAMED)}" for value in sorted(groups)
    )


def method_of(curve: SearchCurve) -> str:
    """How a search compares its values."""
    seeds = list(map(str, next(iter(curve.nelbos.values()))))
    return f"by held-out {LIKELIHOOD.label} at seed{'s' if len(seeds) > 1 else ''} {listed(seeds)}"


def on_tuned_values(findings: Findings) -> Iterator[str]:
    """Says at which values the variants ran, if they were tuned."""
    curves = shown_searches(findings)
    if values := {name: value for name in curves if (value := findings.tuned_value(name))}:
        curve = curves[next(iter(values))]
        yield (
            f"Each variant runs at its own best {curve.setting}, chosen {method_of(curve)}, which no result uses: "
            f"{by_value(findings, values)}."
        )


def search_sentences(findings: Findings) -> Iterator[str]:
    """The values that the searches chose, and the variants that still wait for theirs."""
    yield from on_tuned_values(findings)
    curves = shown_searches(findings)
    waiting = [name for name in curves if not findings.tuned_value(name) and not curves[name].has_only_diverged]
    if waiting:
        yield (
            f"The seeds of {listed(list(map(findings.label, waiting)), _MOST_NAMED)} have not run yet, since the "
            f"search for the best {curves[waiting[0]].setting} comes first. `sweep run` goes on."
        )


def search_warnings(findings: Findings) -> Iterator[str]:
    """Names the variants whose best value is at an end of their search, those that have none, and failed runs."""
    if failed := [run for curve in findings.searches.values() for run in curve.failed]:
        runs = listed([f"{run['variant']} seed {run['seed']}" for run in failed], _MOST_NAMED)
        yield f"The search waits for {runs}, which failed: {failed[0]['cause']}"
    at_ends: dict[tuple[str, str], dict[str, Number]] = {}
    for name, curve in findings.searches.items():
        if (value := findings.tuned_value(name)) and (end := curve.end_at(value)):
            at_ends.setdefault((curve.setting, end), {})[name] = value
    for (setting, which), values in at_ends.items():
        yield (
            f"The best {setting} is still at an end of the search, the {which} value tried: "
            f"{by_value(findings, values)}. A better one may lie beyond. Raise max_values under 'tune:', or lower its "
            "factor if the next value is one that the setting cannot take."
        )
    if names := [name for name, curve in findings.searches.items() if curve.has_only_diverged]:
        yield (
            f"{listed(list(map(findings.label, names)), _MOST_NAMED)} diverged at every value of "
            f"{findings.searches[names[0]].setting} that was tried, so none is best."
        )


def grid_warnings(findings: Findings) -> Iterator[str]:
    """Names the variants whose best value is at an end of the grid."""
    at_ends: dict[tuple[str, str], list[str]] = {}
    for choice in findings.grid_choices:
        for setting_and_end in choice.ends.items():
            at_ends.setdefault(setting_and_end, []).append(findings.label(choice.best or ""))
    for (setting, end), names in at_ends.items():
        yield (
            f"The best {setting} is at an end of the grid, its {end} value, for {listed(names, _MOST_NAMED)}. A better "
            "one may lie beyond, so widen the grid. For a learning rate, 'tune:' does that by itself."
        )
