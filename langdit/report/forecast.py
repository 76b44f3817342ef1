"""What is said of the seeds that a width would take."""

import math
from collections.abc import Iterator, Sequence

from langdit.report import formatting, wording
from langdit.report.tables.table import Table
from langdit.stats.adaptive import Forecast
from langdit.stats.contrasts import Contrast
from langdit.stats.findings import Findings
from langdit.stats.forecast import SeedsNeeded, most_needed
from langdit.sweep.plan import SweepPlan
from langdit.text import duration


def _count(seeds: float) -> str:
    return f"{seeds:,}" if math.isfinite(seeds) else "no number"


def _seeds_for(findings: Findings, width: str, needed: SeedsNeeded) -> str:
    subject = f"A width of ±{formatting.amount(findings.metric, width)}"
    if math.isinf(needed.likely):
        return f"{subject} is beyond any number of seeds."
    return f"{subject} would take about {_count(needed.likely)} seeds, or pessimistically {_count(needed.pessimistic)}."


def on_open_findings(findings: Findings, contrasts: Sequence[Contrast]) -> Iterator[str]:
    """Says how many seeds would bring all of these open contrasts to the wanted width, unless they have it."""
    if needs := [findings.seeds_for_open[each] for each in contrasts if each in findings.seeds_for_open]:
        yield _seeds_for(findings, findings.wanted_width, most_needed(needs))


def forecast_table(plan: SweepPlan, findings: Findings, forecast: Forecast) -> Table:
    """The seeds that each contrast needs, if it is too wide."""
    rows = [
        {
            "Comparison": wording.title(findings, contrast.comparison),
            "Seeds now": str(contrast.estimate.n),
            "Width now": formatting.half_width(findings.metric, contrast.estimate),
            "Seeds needed": _count(needed.likely),
            "Pessimistic": _count(needed.pessimistic),
        }
        for contrast, needed in forecast.by_contrast.items()
    ]
    width = formatting.amount(findings.metric, forecast.rule.within)
    return Table("forecast", f"{plan.name}: a forecast for ±{width}, at today's variances", rows)


def _on_the_cap(forecast: Forecast) -> str:
    """Says whether the cap on seeds allows for the forecast, which must have a contrast that is too wide."""
    cap = f"The cap of {forecast.cap} seeds"
    if not forecast.over_the_cap:
        is_safe = forecast.seeds.pessimistic <= forecast.cap
        return (
            f"{cap} can reach it{', even in the pessimistic case' if is_safe else ', but not in the pessimistic case'}."
        )
    out_of_reach = set(forecast.over_the_cap) - forecast.helped_by_samples
    if not out_of_reach:
        return (
            f"{cap} may reach it all the same: sampling error is most of the variance, and the rounds first raise the "
            f"samples, up to {forecast.rule.max_samples:,}."
        )
    return (
        f"{cap} cannot reach it for {len(out_of_reach)} of the {len(forecast.by_contrast)} interval(s) that are too "
        "wide: raise max_seeds under 'until:', or ask for a wider one."
    )


def beyond_the_cap(findings: Findings, forecast: Forecast) -> str:
    """Says, before a round, that the rounds will probably end at the cap."""
    return f"{_seeds_for(findings, forecast.rule.within, forecast.seeds)} The cap is {forecast.cap}."


def forecast_sentences(
    findings: Findings, forecast: Forecast, likely_seconds: float, pessimistic_seconds: float
) -> Iterator[str]:
    """The forecast with its cost, and what it leaves out."""
    if forecast.by_contrast:
        yield _seeds_for(findings, forecast.rule.within, forecast.seeds)
        if math.isfinite(pessimistic_seconds):
            yield (
                f"That is {duration(likely_seconds)} more of one worker, or {duration(pessimistic_seconds)}, with "
                "evaluation as far as it has been measured."
            )
        yield _on_the_cap(forecast)
    elif not forecast.unknown:
        yield f"No interval is wider than ±{formatting.amount(findings.metric, forecast.rule.within)}."
    if forecast.unknown:
        yield f"There is no forecast for {forecast.unknown} comparison(s) without an interval. `langdit show` says why."
