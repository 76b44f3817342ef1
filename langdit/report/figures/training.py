"""The figures of how training went."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from langdit.report.figures.canvas import Canvas, draw_spread, panels_of, short, spread_against
from langdit.stats.curves import spread

_VALIDATION_LOSS = "Validation loss (nats a token)"
_LABEL_CHARACTERS = 36
_CURVES = {"t": "Schedule: quantile of γ", "shortcut": "Shortcut multiplier a", "feedback": "Mean feedback weight w"}


def over(canvas: Canvas, column: str, label: str) -> Figure | None:
    """Each metric in the course of training, against a column of the evaluations."""
    names = [name for name in canvas.findings.shown if canvas.findings.history[name]]
    if not names:
        return None
    figure, panels = panels_of(len(canvas.metrics))
    for axes, metric in zip(panels, canvas.metrics, strict=True):
        for name in names:
            draw_spread(axes, spread_against(canvas.findings.history[name], metric, column), canvas.styles[name])
        canvas.draw_outside(axes, metric)
        axes.set(xlabel=label, ylabel=metric.label)
    for axes in panels[1:]:
        axes.sharex(panels[0])  # Some metrics have no value at early steps.
    panels[0].autoscale_view()
    canvas.legend(figure, names, with_outside=True)
    return figure


def _draw_validation(axes: Axes, canvas: Canvas, losses: Mapping[str, pd.DataFrame]) -> None:
    for name, own in losses.items():
        draw_spread(axes, spread(own), canvas.styles[name])
    axes.set(xlabel="Training step", ylabel=_VALIDATION_LOSS)


def _draw_one_step(axes: Axes, canvas: Canvas, losses: Mapping[str, pd.DataFrame]) -> None:
    """One step makes no curve, so each variant gets a row."""
    for place, (name, own) in enumerate(losses.items()):
        means = spread(own)["mean"]
        axes.plot(means, [place] * len(means), "o", color=canvas.styles[name]["color"], markersize=7)
        axes.scatter(own, [place] * len(own), s=9, color="0.2", alpha=0.6, linewidths=0, zorder=3)
    (step,) = next(iter(losses.values()))
    axes.set_yticks(range(len(losses)), [short(canvas.findings.label(name), _LABEL_CHARACTERS) for name in losses])
    axes.set(xlabel=f"{_VALIDATION_LOSS} at step {step:,}", ylim=(len(losses) - 0.5, -0.5))


def validation(canvas: Canvas) -> Figure | None:
    """Each variant's validation curve. Those at other levels or on other rows get a panel of their own."""
    groups = canvas.findings.validation
    if not groups:
        return None
    has_one_step = [len({step for own in group.losses.values() for step in own}) == 1 for group in groups]
    most = max(len(group.losses) for group in groups)
    figure, panels = panels_of(len(groups), height=1.2 + 0.22 * most if all(has_one_step) else 3.8, columns=2)
    for axes, group, is_single in zip(panels, groups, has_one_step, strict=True):
        draw = _draw_one_step if is_single else _draw_validation
        draw(axes, canvas, group.losses)
        if len(groups) > 1:
            axes.set_title(canvas.names(list(group.losses)), fontsize=9)
    if not all(has_one_step):
        canvas.legend(figure, list(dict.fromkeys(name for group in groups for name in group.losses)))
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
