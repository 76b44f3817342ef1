"""How `sweep plan` shows a forecast of seeds."""

import math
from collections.abc import Sequence
from typing import Any

from langdit.api.planning import CostedForecast, total_seconds
from langdit.console import print_line, print_table


def _finite(figure: float) -> float | None:
    return figure if math.isfinite(figure) else None


def forecast_entry(of_sweeps: Sequence[CostedForecast | None]) -> dict[str, Any] | None:
    """The forecast as `--json` prints it: the most seeds of any sweep, and the hours of all. None without results."""
    sweeps = list(filter(None, of_sweeps))
    if not sweeps:
        return None
    forecasts = [each.forecast for each in sweeps]
    figures = {
        "seeds": max(forecast.seeds.likely for forecast in forecasts),
        "hours": total_seconds([each.likely for each in sweeps]) / 3600,
        "pessimistic_seeds": max(forecast.seeds.pessimistic for forecast in forecasts),
        "pessimistic_hours": total_seconds([each.pessimistic for each in sweeps]) / 3600,
    }
    contrasts = [
        {
            "sweep": each.plan.name,
            "variant": contrast.comparison.variant,
            "baseline": contrast.comparison.baseline,
            "n": contrast.estimate.n,
            "seeds": _finite(needed.likely),
            "pessimistic_seeds": _finite(needed.pessimistic),
        }
        for each in sweeps
        for contrast, needed in each.forecast.by_contrast.items()
    ]
    is_known = all(each and (each.forecast.by_contrast or not each.forecast.unknown) for each in of_sweeps)
    answers = {each.forecast.is_reachable if each else None for each in of_sweeps}
    return {
        **{name: _finite(figure) if is_known else None for name, figure in figures.items()},
        "reachable": next(answer for answer in (False, None, True) if answer in answers),
        "contrasts": contrasts,
    }


def print_forecast(costed: CostedForecast) -> None:
    """Prints the seeds that each contrast needs, their cost, and whether the caps allow for them."""
    from langdit.report import forecast

    table = forecast.forecast_table(costed.plan, costed.findings, costed.forecast)
    if table.rows:
        print_line()
        print_table(table.title, table.columns, table.cells, ["Comparison"])
    seconds = total_seconds([costed.likely]), total_seconds([costed.pessimistic])
    print_line(" ".join(forecast.forecast_sentences(costed.findings, costed.forecast, *seconds)))
