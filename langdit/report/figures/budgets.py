"""The figures of what a budget buys: the NELBO against a tuned value, and each metric against compute."""

import math

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from langdit.registry.metrics import LIKELIHOOD
from langdit.report.figures.canvas import Canvas, add_legend, draw_spread, panels_of, short, spread_against, style_of
from langdit.stats.results import Measurement

_WIDEST_LINEAR = 3
"""One value that is this many times the best would flatten all the curves on a linear axis."""
_MOST_TICKS = 8
_DIVERGED_ROW = 0.04
"""The height of a row of crosses, as a share of the panel's."""


def _draw_searches(axes: Axes, canvas: Canvas, names: list[str]) -> None:
    findings = canvas.findings
    diverged_rows = 0
    for name in names:
        curve = findings.searches[name]
        style = canvas.styles[name]
        finite = {value: mean for value, mean in curve.means.items() if math.isfinite(mean)}
        runs = pd.DataFrame({value: curve.nelbos[value] for value in finite}, dtype=float)
        draw_spread(axes, pd.DataFrame({"mean": runs.mean(), "lowest": runs.min(), "highest": runs.max()}), style)
        if (chosen := findings.tuned_value(name)) in finite:
            axes.plot(chosen, finite[chosen], "*", color=style["color"], markersize=12, zorder=3)
        if diverged := sorted(curve.means.keys() - finite.keys()):
            diverged_rows += 1  # Above the axes, in a row for each variant, so that none hides another.
            look = {"color": style["color"], "mew": 2, "transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(diverged, [1 + _DIVERGED_ROW * diverged_rows] * len(diverged), "x", **look)
    if diverged_rows:
        axes.text(-0.01, 1 + _DIVERGED_ROW, "diverged", transform=axes.transAxes, ha="right", va="center")
    axes.set_title(short(findings.variants[names[0]].grid, 40), y=1 + _DIVERGED_ROW * diverged_rows)
    curves = [findings.searches[name] for name in names]
    means = [mean for curve in curves for mean in curve.means.values() if math.isfinite(mean)]
    values = sorted({value for curve in curves for value in curve.nelbos})
    axes.set(xscale="log", xlabel=curves[0].setting, ylabel=f"Held-out {LIKELIHOOD.label} ({LIKELIHOOD.unit})")
    if means and 0 < _WIDEST_LINEAR * min(means) < max(means):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    ticks = values[:: math.ceil(len(values) / _MOST_TICKS)]
    axes.set_xticks(ticks, [f"{value:.3g}" for value in ticks])
    room = (values[-1] / values[0]) ** 0.05
    axes.set_xlim(values[0] / room, values[-1] * room)
    axes.minorticks_off()


def searches(canvas: Canvas) -> Figure | None:
    """Each variant's NELBO against the tuned setting, with a panel for each size and grid value."""
    findings = canvas.findings
    names = [name for name in findings.shown if name in findings.searches and findings.searches[name].means]
    by_grid: dict[str, list[str]] = {}
    for name in names:
        by_grid.setdefault(findings.variants[name].grid, []).append(name)
    if not names:
        return None
    figure, panels = panels_of(len(by_grid), width=7 if len(by_grid) == 1 else 11)
    for axes, own in zip(panels, by_grid.values(), strict=True):
        _draw_searches(axes, canvas, own)
    canvas.legend(figure, names)
    return figure


def _paths(canvas: Canvas) -> dict[str, list[Measurement]]:
    """Each variant at all of its sizes, in the order of FLOPs, by its name without the size."""
    paths: dict[str, list[Measurement]] = {}
    for each in sorted(canvas.evaluated.values(), key=lambda each: each.mean["flops"]):
        if size := each.variant.settings["size"]:
            paths.setdefault(each.variant.label.replace(f",size={size}", "", 1), []).append(each)
    order = list(canvas.evaluated.values())
    return dict(sorted(paths.items(), key=lambda path: min(map(order.index, path[1]))))


def against_compute(canvas: Canvas) -> Figure | None:
    """Each metric against training FLOPs, with a line through the sizes of each variant."""
    paths = _paths(canvas)
    if all(len(path) < 2 for path in paths.values()):
        return None
    figure, panels = panels_of(len(canvas.metrics), height=3.4)
    styles = list(map(style_of, range(len(paths))))
    for axes, metric in zip(panels, canvas.metrics, strict=True):
        for path, style in zip(paths.values(), styles, strict=True):
            draw_spread(axes, spread_against(path, metric, "flops"), style)
        axes.set(xscale="log", xlabel="Training FLOPs", ylabel=metric.label)
        flops = [each.mean["flops"] for path in paths.values() for each in path]
        ticks = [min(flops), math.sqrt(min(flops) * max(flops)), max(flops)]
        axes.set_xticks(ticks, [f"{count:.1e}" for count in ticks])
        axes.minorticks_off()
    add_legend(figure, list(paths), styles)
    return figure
