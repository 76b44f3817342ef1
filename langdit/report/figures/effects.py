"""The figures of contrasts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from langdit.registry.metrics import Metric
from langdit.report import formatting, wording
from langdit.report.figures.canvas import PANELS_IN_A_ROW, Canvas, add_legend, panels_of, short, style_of
from langdit.stats.contrasts import Contrast
from langdit.stats.findings import Findings

_FOREST_CHARACTERS = 52
_SEEDS_BELOW = 0.24
"""How far under its interval a contrast's seeds are drawn, in rows."""


def _colour(contrast: Contrast) -> str:
    colours = {"open": "0.35", "negligible": "tab:green", contrast.metric.better: "tab:blue"}
    return colours.get(contrast.finding, "tab:red")


def _points(contrast: Contrast) -> list[float]:
    """The estimate, and its interval's ends."""
    result = contrast.estimate
    return [formatting.difference(contrast.metric, value) for value in (result.mean, result.low, result.high)]


def _axis_label(metric: Metric, before_unit: str = " ") -> str:
    unit = "%" if metric.logarithmic else metric.unit
    return f"Difference in {metric.label}" + (f"{before_unit}({unit})" if unit else "")


def _draw_seeds(axes: Axes, findings: Findings, contrast: Contrast, height: float) -> None:
    """Each seed's difference as a dot, or as a cross if an unusual run is in it."""
    unusual = contrast.by_seed.index.isin([seed for _, seed in findings.unusual_in(contrast)])
    values = np.array([formatting.difference(contrast.metric, value) for value in contrast.by_seed])
    heights = np.full(len(values), height)
    axes.scatter(values[~unusual], heights[~unusual], s=9, color="0.2", alpha=0.6, linewidths=0, zorder=3)
    axes.scatter(values[unusual], heights[unusual], s=20, color="darkorange", marker="x", linewidths=1.3, zorder=3)


def _draw_forest(axes: Axes, findings: Findings, metric: Metric, contrasts: Sequence[Contrast | None]) -> None:
    for place, contrast in enumerate(contrasts):
        if contrast:
            _draw_seeds(axes, findings, contrast, place + _SEEDS_BELOW)
            middle, *ends = _points(contrast)
            colour = _colour(contrast)
            axes.plot(ends, [place, place], color=colour)
            axes.plot(middle, place, "o", color=colour, mfc="white" if contrast.finding == "open" else colour)
    if margin := next((contrast.margin for contrast in contrasts if contrast), None):
        band = (formatting.difference(metric, end) for end in (-margin, margin))
        axes.axvspan(*band, color="tab:green", alpha=0.1, linewidth=0)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel=_axis_label(metric, "\n"), ylim=(len(contrasts) - 0.5, -0.7), yticks=[])


def headline_forest(findings: Findings) -> Figure | None:
    """The headline contrasts, with the names above the intervals so that a phone or a paper's column can show it."""
    metric = findings.metric
    if not findings.headlines:
        return None
    figure, (axes,) = panels_of(1, width=4.6, height=0.7 + 0.46 * len(findings.headlines))
    _draw_forest(axes, findings, metric, findings.headlines)
    axes.spines["left"].set_visible(False)
    axes.set_xlabel(f"{_axis_label(metric)}; {metric.better} is better")
    look: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "bottom", "fontsize": 8.5}
    look["bbox"] = {"facecolor": "white", "edgecolor": "none", "pad": 0.5, "alpha": 0.85}
    for place, contrast in enumerate(findings.headlines):
        title = wording.detailed_title(findings, contrast.comparison, contrast.steps)
        outcome = f"{formatting.signed(metric, contrast.estimate.mean)}, {wording.finding(contrast)}"
        axes.text(0, place - 0.17, short(title, _FOREST_CHARACTERS), **look)
        axes.text(1, place - 0.17, outcome, ha="right", color=_colour(contrast), **look)
    return figure


def forest(canvas: Canvas) -> Figure | None:
    """The contrasts under each metric."""
    findings = canvas.findings
    shown = [each for each in findings.comparisons if any(metric.name in each.headlines for metric in canvas.metrics)]
    if not shown:
        return None
    figure, panels = panels_of(len(canvas.metrics), height=1.2 + 0.33 * len(shown))
    labels = [short(wording.detailed_title(findings, each.comparison, each.steps)) for each in shown]
    for index, (axes, metric) in enumerate(zip(panels, canvas.metrics, strict=True)):
        _draw_forest(axes, findings, metric, [each.headlines.get(metric.name) for each in shown])
        axes.set_yticks(range(len(shown)), [""] * len(shown) if index % PANELS_IN_A_ROW else labels)
    return figure


def against_size(canvas: Canvas) -> Figure | None:
    """Each contrast against the parameters of its baseline."""
    findings = canvas.findings
    if not findings.size_series or not findings.contrasts:
        return None
    figure, panels = panels_of(len(canvas.metrics), width=8, height=3.4)
    styles = list(map(style_of, range(len(findings.size_series))))
    counts = sorted({count for series in findings.size_series for count in series.parameters})
    ticks = counts[:: math.ceil(len(counts) / 4)]
    for axes, metric in zip(panels, canvas.metrics, strict=True):
        for series, style in zip(findings.size_series, styles, strict=True):
            contrasts = [member.headlines.get(metric.name) for member in series.members]
            points = [(count, *_points(each)) for count, each in zip(series.parameters, contrasts, strict=True) if each]
            x, middle, low, high = np.array(points).reshape(-1, 4).T
            axes.errorbar(x, middle, [middle - low, high - middle], capsize=3, **style)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(xlabel="Parameters of the baseline", ylabel=_axis_label(metric), xscale="log")
        axes.set_xticks(ticks, [f"{count:,}" for count in ticks])
        axes.minorticks_off()
    add_legend(figure, [wording.series_title(findings, series) for series in findings.size_series], styles)
    return figure


def interactions(findings: Findings) -> Figure | None:
    """For each two factors of a crossing, the effect of one with the other off and on."""
    if not findings.interactions:
        return None
    figure, panels = panels_of(len(findings.interactions), height=2.7)
    for axes, each in zip(panels, findings.interactions, strict=True):
        means = {cell: formatting.natural(findings.sampler_metric, mean) for cell, mean in each.means.items()}
        lines = axes.plot(["off", "on"], [means[False, False], means[True, False]], "s--")
        lines += axes.plot(["off", "on"], [means[False, True], means[True, True]], "o-")
        (factor,) = each.second.factors
        axes.legend(lines, [f"{factor} off", f"{factor} on"], frameon=False, fontsize=8)
        axes.set(xlabel=each.first.variant, ylabel=findings.sampler_metric.label, xlim=(-0.2, 1.2))
    return figure
