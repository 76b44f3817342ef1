"""How each contrast changes with size: its slope on ln(parameters of its baseline), fitted per seed."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from langdit.registry.metrics import Metric
from langdit.report import cells, formatting
from langdit.report.table import Table
from langdit.stats.alignment import headline_sides, likelihood_for
from langdit.stats.contrasts import Row, by_seed
from langdit.stats.intervals import Estimate, estimate, holm, verdict
from langdit.stats.results import Study
from langdit.sweep.comparison import Comparison
from langdit.sweep.variants.variant import SIZE

COLUMNS = [
    *("sweep", "family", "comparison", "metric", "sizes", "fewest_parameters", "most_parameters", "steps"),
    *("n", "slope", "ci_low", "ci_high", "p", "p_holm", "finding"),
]
_SEPARATOR = "; "
_DIRECTIONS = {"lower": "falls", "higher": "rises"}
_MOST_TOLD = 4


@dataclass(frozen=True)
class Series:
    """One comparison at every size, from the smallest up."""

    title: str
    comparisons: list[Comparison]
    parameters: list[int]

    def is_shown_in(self, study: Study) -> bool:
        return all(map(study.shows, self.comparisons))


def _baseline_parameters(study: Study, comparison: Comparison) -> int:
    """A factorial term's baseline is its first cell, with every factor off."""
    return int(study.variants[comparison.baseline or next(iter(comparison.weights))]["parameters"])


def series_of(study: Study) -> Iterator[Series]:
    whole, groups = study.whole, dict[tuple[str, str], list[Comparison]]()
    for comparison in whole.comparisons:
        if size := whole.variants[next(iter(comparison.weights))]["size"]:
            title = whole.title(comparison, leaving_out=f"{SIZE}={size}")
            groups.setdefault((comparison.family, title), []).append(comparison)
    for (_, title), members in groups.items():
        members.sort(key=lambda each: _baseline_parameters(whole, each))
        parameters = [_baseline_parameters(whole, each) for each in members]
        if parameters[0] < parameters[-1]:
            yield Series(title, members, parameters)


def _slopes(study: Study, series: Series, metric: Metric) -> "pd.Series[float]":
    """For the seeds that have every size."""
    columns = []
    for comparison in series.comparisons:
        sides = headline_sides(study, study.steps_for(comparison), metric)
        columns.append(by_seed(comparison.weights, sides, metric) if sides else pd.Series(dtype=float))
    x = np.log(series.parameters) - np.log(series.parameters).mean()
    slopes: pd.Series[float] = pd.concat(columns, axis=1).dropna() @ (x / (x @ x))
    return slopes


def _step_of(study: Study, comparison: Comparison) -> str:
    return cells.step_text(study, study.steps_for(comparison))


def trend_frame(study: Study) -> pd.DataFrame:
    """A row for each comparison and metric, with the paired interval. Holm's correction is within family and metric."""
    whole, rows = study.whole, []
    for series in series_of(study):
        described = {
            "sweep": whole.name,
            "family": series.comparisons[0].family,
            "comparison": series.title,
            "sizes": len(series.parameters),
            "fewest_parameters": series.parameters[0],
            "most_parameters": series.parameters[-1],
            "steps": _SEPARATOR.join(dict.fromkeys(_step_of(whole, each) for each in series.comparisons)),
            "shown": series.is_shown_in(study),
        }
        for metric in whole.metrics.values():
            if metric.contrasted and (result := estimate(_slopes(whole, series, metric))).n:
                fitted = {"n": result.n, "slope": result.mean, "ci_low": result.low, "ci_high": result.high}
                rows.append(described | fitted | {"metric": metric.name, "p": result.p})
    frame = pd.DataFrame(rows, columns=[*COLUMNS, "shown"])
    frame["p_holm"] = frame.groupby(["family", "metric"])["p"].transform(lambda p: holm(p.tolist()))
    words = map(verdict, frame["slope"], frame["p_holm"])
    frame["finding"] = [_DIRECTIONS.get(word, "open") for word in words]
    return frame.loc[frame["shown"].astype(bool), COLUMNS]


def doubling(row: Row) -> Estimate:
    """The slope for each doubling of the parameters."""
    return Estimate(row["n"], *(row[column] * math.log(2) for column in ("slope", "ci_low", "ci_high")))


def _sentence(metric: Metric, row: Row) -> str:
    if row["finding"] == "open":
        how = "has no trend with size that these seeds resolve"
    else:
        way = "lower" if row["slope"] < 0 else "higher"
        how = f"gets {'better' if way == metric.better else 'worse'} with size"
    text = (
        f"{row['comparison']} {how}: its difference in {metric.label} moves by "
        f"{formatting.change(metric, doubling(row))} for each doubling from {row['fewest_parameters']:,} to "
        f"{row['most_parameters']:,} parameters."
    )
    if _SEPARATOR in row["steps"]:
        text += f" The sizes are read at different steps ({row['steps']}), so this is no effect of size alone."
    return text


def trend_findings(study: Study, trends: pd.DataFrame) -> Iterator[str]:
    wanted = sum(series.is_shown_in(study) for series in series_of(study))
    rows = trends[(trends["metric"] == study.metric.name) & (trends["n"] > 1)].to_dict("records")
    told = [row for row in rows if row["finding"] != "open" or wanted == 1][:_MOST_TOLD]
    yield from (_sentence(study.metric, row) for row in told)
    if counts := Counter(row["finding"] for row in rows if row not in told):
        others = ", ".join(f"{word}: {count}" for word, count in counts.items())
        yield f"The {'other ' if told else ''}trends with size, by finding: {others}."
    if lacking := wanted - len(rows):
        yield f"No interval for {lacking} of the {wanted} trend(s) with size: that needs two seeds with every size."


def trend_table(study: Study, trends: pd.DataFrame) -> Table:
    rows = [
        {
            "Comparison": row["comparison"],
            "Measure": metric.label,
            "Step": row["steps"],
            "Seeds": str(row["n"]),
            "For each doubling": formatting.change(metric, doubling(row)),
            "Finding": row["finding"],
        }
        for metric in dict.fromkeys([study.metric, likelihood_for(study, study.variants)])
        for row in trends[trends["metric"] == metric.name].to_dict("records")
    ]
    note = (
        "The change in a difference for each doubling of its baseline's parameters, fitted per seed, with the paired "
        "95% interval. Falls means that it moves down, as from −2% to −5%. Findings use Holm's correction within "
        "the family. They say nothing outside these sizes."
    )
    return Table("trends", "The trend with size", rows, [note])
