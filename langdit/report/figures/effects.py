"""The figures of contrasts."""

from collections.abc import Sequence
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from langdit.registry.metrics import Metric
from langdit.report import cells, formatting
from langdit.report.figures.canvas import PANELS_IN_A_ROW, Canvas, add_legend, panels_of, short, style_of
from langdit.report.overview import Headline, change_of, title_of
from langdit.stats.contrasts import Row, headline_row, shown
from langdit.stats.results import Study
from langdit.stats.trends import series_of

_FOREST_CHARACTERS = 52


def _colour(metric: Metric, row: Row) -> str:
    if row["finding"] in ("lower", "higher"):
        return "tab:blue" if row["finding"] == metric.better else "tab:red"
    return "tab:green" if row["finding"] == "negligible" else "0.35"


def _points(metric: Metric, row: Row) -> list[float]:
    """The estimate, and its interval's ends."""
    result = shown(row)
    return [formatting.difference(metric, value) for value in (result.mean, result.low, result.high)]


def _axis_label(metric: Metric) -> str:
    unit = "%" if metric.logarithmic else metric.unit
    return f"Difference in {metric.label}" + (f" ({unit})" if unit else "")


def _draw_forest(axes: Axes, metric: Metric, rows: Sequence[Row | None]) -> None:
    for place, row in enumerate(rows):
        if row:
            (middle, *ends), colour = _points(metric, row), _colour(metric, row)
            axes.plot(ends, [place, place], color=colour)
            axes.plot(middle, place, "o", color=colour, markerfacecolor="white" if row["finding"] == "open" else colour)
    if margin := next((row["margin"] for row in rows if row), None):
        band = (formatting.difference(metric, end) for end in (-margin, margin))
        axes.axvspan(*band, color="tab:green", alpha=0.1, linewidth=0)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel=_axis_label(metric), ylim=(len(rows) - 0.5, -0.7), yticks=[])


def _label(study: Study, headline: Headline) -> str:
    comparison, steps = headline.comparison, study.steps_for(headline.comparison) or {}
    details = [change_of(study, comparison)]
    if len({study.end_of(name) for name in steps}) > 1:
        details.append(f"step {cells.step_text(study, steps)}")
    return title_of(study, comparison) + "".join(f" ({each})" for each in details if each)


def headline_forest(study: Study, headlines: Sequence[Headline]) -> Figure | None:
    """Narrow, with the names above the intervals, so that a phone or one column of a paper can show it."""
    found = [(each, each.row) for each in headlines if each.row]
    if not found:
        return None
    figure, (axes,) = panels_of(1, width=4.6, height=0.7 + 0.4 * len(found))
    _draw_forest(axes, study.metric, [row for _, row in found])
    axes.spines["left"].set_visible(False)
    axes.set_xlabel(f"{_axis_label(study.metric)}; {study.metric.better} is better")
    look: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "bottom", "fontsize": 8.5}
    behind = {"facecolor": "white", "edgecolor": "none", "pad": 0.5, "alpha": 0.85}
    for place, (headline, row) in enumerate(found):
        axes.text(0, place - 0.17, short(_label(study, headline), _FOREST_CHARACTERS), bbox=behind, **look)
        outcome = f"{formatting.signed(study.metric, row['estimate'])}, {cells.finding(row)}"
        axes.text(1, place - 0.17, outcome, ha="right", color=_colour(study.metric, row), bbox=behind, **look)
    return figure


def forest(canvas: Canvas, headlines: Sequence[Headline], contrasts: pd.DataFrame) -> Figure | None:
    study = canvas.study
    rows = [[headline_row(study, contrasts, each.comparison, metric) for metric in canvas.shown] for each in headlines]
    found = [(each, own) for each, own in zip(headlines, rows, strict=True) if any(own)]
    if not found:
        return None
    figure, panels = panels_of(len(canvas.shown), height=1.2 + 0.27 * len(found))
    for index, (axes, metric) in enumerate(zip(panels, canvas.shown, strict=True)):
        _draw_forest(axes, metric, [own[index] for _, own in found])
        labels = [short(_label(study, each)) * (index % PANELS_IN_A_ROW == 0) for each, _ in found]
        axes.set_yticks(range(len(found)), labels)
    return figure


def against_size(canvas: Canvas, contrasts: pd.DataFrame) -> Figure | None:
    study = canvas.study
    lines = [series for series in series_of(study) if all(map(study.shows, series.comparisons))]
    if not lines or contrasts.empty:
        return None
    metrics = list(dict.fromkeys([study.metric, *canvas.shown[1:]]))
    figure, panels = panels_of(len(metrics), width=8, height=3.4)
    ticks = sorted({count for series in lines for count in series.parameters})
    for axes, metric in zip(panels, metrics, strict=True):
        for index, series in enumerate(lines):
            rows = (headline_row(study, contrasts, each, metric) for each in series.comparisons)
            points = [(count, *_points(metric, row)) for count, row in zip(series.parameters, rows, strict=True) if row]
            x, middle, low, high = np.array(points).reshape(-1, 4).T
            axes.errorbar(x, middle, [middle - low, high - middle], capsize=3, **style_of(index))
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(xlabel="Parameters of the baseline", ylabel=_axis_label(metric), xscale="log")
        shown_ticks = ticks[:: -(-len(ticks) // 4)]
        axes.set_xticks(shown_ticks, [f"{count:,}" for count in shown_ticks])
        axes.minorticks_off()
    add_legend(figure, [series.title for series in lines], list(map(style_of, range(len(lines)))))
    return figure


def interactions(canvas: Canvas) -> Figure | None:
    mains = [comparison for comparison in canvas.study.comparisons if len(comparison.factors) == 1]
    pairs = [(one, other) for one, other in combinations(mains, 2) if one.grid == other.grid]
    if not pairs:
        return None
    figure, panels = panels_of(len(pairs), height=2.7)
    for axes, (one, other) in zip(panels, pairs, strict=True):
        values = pd.DataFrame({name: canvas.study.reading(name).values(canvas.metric) for name in one.weights}).dropna()
        if values.empty:
            return None
        means = {
            (first, second): np.exp(
                values[[n for n in one.weights if (one.weights[n] > 0, other.weights[n] > 0) == (first, second)]]
                .to_numpy()
                .mean()
            )
            for first, second in product((False, True), repeat=2)
        }
        lines = [
            axes.plot(["off", "on"], [means[False, on], means[True, on]], "o-" if on else "s--")[0]
            for on in (False, True)
        ]
        axes.legend(lines, [f"{other.factors[0]} off", f"{other.factors[0]} on"], frameon=False, fontsize=8)
        axes.set(xlabel=one.variant, ylabel=canvas.metric.label, xlim=(-0.2, 1.2))
    return figure
