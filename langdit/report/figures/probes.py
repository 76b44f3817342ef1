"""The figures of the probes' curves."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from langdit.registry.probes import VALIDATION_SERIES
from langdit.report import wording
from langdit.report.figures.canvas import Canvas, draw_spread, panels_of, short
from langdit.stats.curves import spread
from langdit.stats.findings import Findings
from langdit.stats.probes import CONTEXT_GAIN, Series, share_rows

_DRAWN: dict[str, dict[str, Any]] = {
    VALIDATION_SERIES: {"label": "Cross-entropy", "color": "tab:blue"},
    CONTEXT_GAIN: {"label": "Context gain", "color": "tab:orange", "linestyle": "--"},
}
"""The series whose differences are drawn, with their styles."""
_COLUMNS = 4
_TITLE_CHARACTERS = 32
_MOST_PANELS = 12


def _label_x(axes: Axes, axis: str, xs: "pd.Index[float]") -> None:
    axes.set_xlabel("γ (more noise to the right)" if axis == "gamma" else short(axis, _TITLE_CHARACTERS))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=bool((xs % 1 == 0).all()), min_n_ticks=1))


def by_noise(findings: Findings) -> Figure | None:
    """Each comparison's paired differences in `loss_by_noise`, in a panel of its own."""
    drawn = {}
    for result, contrasts in findings.curve_contrasts.items():
        own = {series: each for series, each in contrasts.items() if any(map(series.is_default, _DRAWN))}
        if own and not any(each.is_of_one_model for each in result.contrasts):
            drawn[result] = own
    if not drawn:
        return None
    figure, panels = panels_of(len(drawn), width=min(2 + 2.5 * len(drawn), 10), height=2.1, columns=_COLUMNS)
    for axes, (result, own) in zip(panels, drawn.items(), strict=True):
        for series, contrast in own.items():
            style = _DRAWN[series.series]
            xs = pd.Index(contrast.points)
            middle, low, high = np.array([(each.mean, each.low, each.high) for each in contrast.points.values()]).T
            axes.plot(xs, middle, **style, linewidth=1.3, marker="." if len(xs) == 1 else "")
            axes.fill_between(xs, low, high, color=style["color"], alpha=0.18, linewidth=0)
            _label_x(axes, series.axis, xs)
        axes.axhline(0, color="black", linewidth=0.8)
        title = wording.detailed_title(findings, result.comparison, result.steps)
        lines = textwrap.wrap(short(title, 3 * _TITLE_CHARACTERS), _TITLE_CHARACTERS, break_on_hyphens=False)
        if all(each.n == 1 for contrast in own.values() for each in contrast.points.values()):
            lines.append("one seed, so no band")
        axes.set_title("\n".join(lines), fontsize=8.5)
    handles = [Line2D([], [], **style) for style in _DRAWN.values()]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, frameon=False)
    figure.supylabel("Difference (nats a token)", fontsize=9)
    figure.set_figheight(figure.get_figheight() + 0.5)
    return figure


def _panels_by_probe(canvas: Canvas) -> dict[str, list[tuple[Series, dict[str, pd.DataFrame]]]]:
    """For each probe, its series, each with the curves of variants that can be compared."""
    findings = canvas.findings
    found: dict[str, list[tuple[Series, dict[str, pd.DataFrame]]]] = {}
    for name in findings.shown:
        for series, curve in findings.curves[name].get(findings.measurements[name].step, {}).items():
            panels = found.setdefault(series.probe, [])
            for other, members in panels:
                if other == series and share_rows(findings.variants[each] for each in (name, next(iter(members)))):
                    members[name] = curve
                    break
            else:
                panels.append((series, {name: curve}))
    return found


def each_probe(canvas: Canvas) -> Iterator[tuple[str, Figure, str]]:
    """For each probe: its name, a figure with a panel for each series, and a remark if that leaves some out."""
    for probe, every in _panels_by_probe(canvas).items():
        shown = every[:_MOST_PANELS]
        figure, panels = panels_of(len(shown), height=2.9, columns=2 if len(shown) == _COLUMNS else 3)
        for axes, (series, members) in zip(panels, shown, strict=True):
            for name, curve in members.items():
                draw_spread(axes, spread(curve), canvas.styles[name] | {"markersize": 2.5})
            title = short(series.series, _TITLE_CHARACTERS)
            if sum(other.series == series.series for other, _ in every) > 1:
                title += f"\n{canvas.names(list(members))}"
            axes.set_title(title, fontsize=9)
            _label_x(axes, series.axis, pd.Index([x for curve in members.values() for x in curve]))
        canvas.legend(figure, list(dict.fromkeys(name for _, members in shown for name in members)), with_steps=True)
        yield probe, figure, "" if len(shown) == len(every) else f" These are {len(shown)} of its {len(every)} panels."
