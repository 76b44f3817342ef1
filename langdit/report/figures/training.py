"""The figures of how training went."""

import math
from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from langdit.report import formatting
from langdit.report.figures.canvas import Canvas, panels_of

_START_SHARE = 0.1
_CURVES = {"t": "Schedule: quantile of γ", "shortcut": "Shortcut multiplier a", "feedback": "Mean feedback weight w"}


def over(canvas: Canvas, column: str, label: str) -> Figure | None:
    """Each metric in the course of training, against a column of the evaluations."""
    names = [name for name in canvas.findings.shown if canvas.findings.history[name]]
    if not names:
        return None
    figure, panels = panels_of(len(canvas.metrics))
    for axes, metric in zip(panels, canvas.metrics, strict=True):
        for name in names:
            history = canvas.findings.history[name]
            style = canvas.styles[name]
            x = [each.mean[column] for each in history]
            lowest = [each.lowest[metric.name] for each in history]
            highest = [each.highest[metric.name] for each in history]
            axes.plot(x, [formatting.natural(metric, each.estimates[metric.name].mean) for each in history], **style)
            axes.fill_between(x, lowest, highest, color=style["color"], alpha=0.12, linewidth=0)
            axes.vlines(x, lowest, highest, color=style["color"], alpha=0.4, linewidth=0.8)
        axes.set(xlabel=label, ylabel=metric.label)
    canvas.legend(figure, names)
    return figure


def losses(canvas: Canvas, curves: Mapping[str, pd.DataFrame]) -> Figure | None:
    """Each variant's training loss. Objectives and tokenizers get a panel each, since their losses differ."""
    groups: dict[tuple[str, str], dict[str, pd.DataFrame]] = {}
    for name, curve in curves.items():
        settings = canvas.findings.variants[name].settings
        groups.setdefault((settings["formulation.name"], settings["data.tokenizer"]), {})[name] = curve
    if not groups:
        return None
    tokenizers_differ = len({tokenizer for _, tokenizer in groups}) > 1
    figure, panels = panels_of(len(groups))
    for axes, ((formulation, tokenizer), members) in zip(panels, groups.items(), strict=True):
        for name, curve in members.items():
            style = canvas.styles[name]
            axes.plot(curve.index, curve["mean"], **style, linewidth=1.2, markevery=[-1])
            axes.fill_between(curve.index, curve["lowest"], curve["highest"], color=style["color"], alpha=0.12, lw=0)
        # The first losses are so high that they would flatten the rest.
        later = pd.concat([curve["raw_mean"].iloc[int(_START_SHARE * len(curve)) :] for curve in members.values()])
        span = later.max() - later.min()
        if 0 < span < math.inf:
            axes.set_ylim(later.min() - span / 10, later.max() + span / 2)
        title = f"{formulation}, {tokenizer[-30:]}" if tokenizers_differ else formulation
        axes.set(xlabel="Training step", ylabel="Training loss", title=title)
    canvas.legend(figure, [name for members in groups.values() for name in members])
    return figure


def gates(canvas: Canvas) -> Figure | None:
    """The learned noise schedule, shortcut and feedback gate, against the noise level."""
    learned = {name: each.rows for name, each in canvas.evaluated.items() if "curve_gamma" in each.rows.dropna(axis=1)}
    if not learned:
        return None
    figure, panels = panels_of(3, width=10, height=3.4)
    for axes, (curve, title) in zip(panels, _CURVES.items(), strict=True):
        for name, rows in learned.items():
            for gamma, values in zip(rows["curve_gamma"], rows[f"curve_{curve}"], strict=True):
                axes.plot(gamma, values, color=canvas.styles[name]["color"], linewidth=1, alpha=0.75)
        axes.set(xlabel="γ (log noise-to-signal ratio)", title=title)
    canvas.legend(figure, list(learned), with_steps=True)
    return figure
