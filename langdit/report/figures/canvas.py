"""What the figures share: their style, panels, and each variant's colour."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from langdit.registry.metrics import Metric
from langdit.report import formatting, outside
from langdit.stats.findings import Findings
from langdit.stats.results import Measurement
from langdit.text import listed

STYLE: Any = {
    "text.parse_math": False,  # A '$' in a name is a dollar sign.
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "pdf.fonttype": 42,
}
MARKERS = "osD^vP"
PANELS_IN_A_ROW = 3
_OUTSIDE_STYLE: dict[str, Any] = {
    "color": "0.2",
    "linestyle": "--",
    "linewidth": 1,
    "markersize": 7,
    "markerfacecolor": "white",
}


def short(name: str, most: int = 80) -> str:
    """A name, cut to fit a figure."""
    return name if len(name) <= most else f"{name[: most - 1]}…"


def panels_of(
    count: int, width: float = 9, height: float = 3.8, columns: int = PANELS_IN_A_ROW
) -> tuple[Figure, list[Axes]]:
    """A new figure with so many panels. The height is that of one row."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(width, height * rows), layout=ConstrainedLayoutEngine(hspace=0.08))
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def style_of(index: int) -> dict[str, Any]:
    """The colour and marker of the line with this index."""
    return {"color": colormaps["tab10"](index % 10), "marker": MARKERS[index // 10 % len(MARKERS)], "markersize": 4}


def spread_against(measurements: Sequence[Measurement], metric: Metric, column: str) -> pd.DataFrame:
    """A metric's curve for `draw_spread`, against a column of the evaluations."""
    curve = {
        "mean": [formatting.natural(metric, each.estimates[metric.name].mean) for each in measurements],
        "lowest": [each.lowest[metric.name] for each in measurements],
        "highest": [each.highest[metric.name] for each in measurements],
    }
    return pd.DataFrame(curve, [each.mean[column] for each in measurements])


def draw_spread(axes: Axes, curve: pd.DataFrame, style: dict[str, Any]) -> None:
    """Draws a curve's `mean`, with a band from its `lowest` to its `highest`."""
    axes.plot(curve.index, curve["mean"], **style, linewidth=1.2)
    axes.fill_between(curve.index, curve["lowest"], curve["highest"], color=style["color"], alpha=0.12, linewidth=0)
    axes.vlines(curve.index, curve["lowest"], curve["highest"], color=style["color"], alpha=0.4, linewidth=0.8)


def add_legend(figure: Figure, labels: Sequence[str], styles: Sequence[dict[str, Any]]) -> None:
    """Adds a legend to the right of the panels, and widens the figure for it."""
    # Handles are given, because Matplotlib's own search skips a label that starts with '_'.
    handles = [Line2D([], [], **style) for style in styles]
    columns = math.ceil(len(labels) / 18)
    figure.legend(
        handles, list(map(short, labels)), loc="outside right upper", frameon=False, fontsize=8, ncols=columns
    )
    figure.set_figwidth(figure.get_figwidth() + columns * 0.06 * max(len(short(label)) for label in labels))


class Canvas:
    """The findings as figures show them: a panel for each of `metrics`, and a style for each variant."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        metrics = [findings.metric, findings.gen_ppl, findings.likelihood, *findings.further_metrics]
        self.metrics = findings.without_repeats(metrics)
        self.evaluated = {
            name: findings.measurements[name] for name in findings.shown if findings.measurements[name].seeds
        }
        self.styles = {name: style_of(index) for index, name in enumerate(findings.shown)}
        self.outside: list[tuple[str, Mapping[str, float], dict[str, Any]]] = [
            (outside.label(findings, row), row.values, _OUTSIDE_STYLE | {"marker": marker})
            for row, marker in zip(outside.scored(findings), cycle("Xph<>d"))
        ]
        """The label, values and style of each outside row."""

    def names(self, names: Sequence[str]) -> str:
        """Names a few variants, for a panel's title."""
        return listed([short(self.findings.label(name), 20) for name in names], 2)

    def legend(
        self, figure: Figure, names: Sequence[str], with_steps: bool = False, with_outside: bool = False
    ) -> None:
        """Adds a legend of variants. With `with_steps`, it says where each is read if they differ."""
        labels = list(map(self.findings.label, names))
        if with_steps and len({each.step for each in self.evaluated.values()}) > 1:
            labels = [f"{self.findings.label(name)}, step {self.evaluated[name].step:,}" for name in names]
        styles = [self.styles[name] for name in names]
        for label, _, style in self.outside if with_outside else ():
            labels.append(label)
            styles.append(style)
        add_legend(figure, labels, styles)

    def draw_outside(self, axes: Axes, metric: Metric) -> None:
        """Draws each outside row that has the metric as a level line, with a band of one sampling error."""
        for _, values, style in self.outside:
            if metric.name in values:
                value = values[metric.name]
                axes.axhline(value, **style, markevery=[1], clip_on=False)
                if not math.isnan(error := values.get(f"{metric.name}_se", math.nan)):
                    error *= value if metric.logarithmic else 1
                    axes.axhspan(value - error, value + error, color=style["color"], alpha=0.08, linewidth=0)
