"""The figures of how training went."""

import math
from collections.abc import Iterable, Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from langdit.report import formatting
from langdit.report.figures.canvas import Canvas, panels_of
from langdit.stats.results import Reading

_SMOOTHED_SHARE, _START_SHARE = 0.05, 0.1


def over(canvas: Canvas, column: str, label: str) -> Figure | None:
    figure, panels = panels_of(len(canvas.shown))
    drawn = []
    for name in canvas.study.variants:
        history = canvas.study.history(name)
        if len(history):
            drawn.append(name)
            for axes, metric in zip(panels, canvas.shown, strict=True):
                by_step = history.reindex(columns=list(dict.fromkeys([*history, metric.name]))).groupby("step")
                middle = [
                    formatting.natural(metric, Reading(name, 0, rows).estimate(metric).mean) for _, rows in by_step
                ]
                x = by_step[column].mean()
                axes.plot(x, middle, **canvas.styles[name])
                colour = canvas.styles[name]["color"]
                axes.fill_between(
                    x, by_step[metric.name].min(), by_step[metric.name].max(), color=colour, alpha=0.12, linewidth=0
                )
                axes.vlines(
                    x,
                    by_step[metric.name].min(),
                    by_step[metric.name].max(),
                    color=colour,
                    alpha=0.4,
                    linewidth=0.8,
                )
                axes.set(xlabel=label, ylabel=metric.label)
    if not drawn:
        return None
    canvas.legend(figure, drawn)
    return figure


def _leave_out_the_start(axes: Axes, curves: Iterable[pd.DataFrame]) -> None:
    """The first losses are so high that they would flatten the rest."""
    later = pd.concat([by_step.iloc[int(_START_SHARE * len(by_step)) :].mean(axis=1) for by_step in curves])
    low, high = later.min(), later.max()
    if 0 < high - low < math.inf:
        axes.set_ylim(low - (high - low) / 10, high + (high - low) / 2)


def losses(canvas: Canvas, logged: Mapping[str, "pd.Series[float]"]) -> Figure | None:
    """`logged` has each run's loss by step. Objectives and tokenizers get a panel each, since their losses differ."""
    study, groups = canvas.study, dict[tuple[str, str], dict[str, pd.DataFrame]]()
    for name, variant in study.variants.items():
        runs = study.runs.loc[study.runs["variant"] == name, "run_id"]
        if by_seed := {run: logged[run] for run in runs if len(logged.get(run, ()))}:
            kind = variant["formulation.name"], variant["data.tokenizer"]
            groups.setdefault(kind, {})[name] = pd.DataFrame(by_seed).sort_index()
    if not groups:
        return None
    figure, panels = panels_of(len(groups))
    for axes, ((formulation, tokenizer), members) in zip(panels, groups.items(), strict=True):
        for name, by_step in members.items():
            smooth = by_step.rolling(max(int(_SMOOTHED_SHARE * len(by_step)), 1), center=True, min_periods=1).mean()
            smooth, colour = smooth.where(by_step.notna()), canvas.styles[name]["color"]
            axes.plot(smooth.index, smooth.mean(axis=1), **canvas.styles[name], linewidth=1.2, markevery=[-1])
            axes.fill_between(smooth.index, smooth.min(axis=1), smooth.max(axis=1), color=colour, alpha=0.12, lw=0)
        _leave_out_the_start(axes, members.values())
        several = len({each for _, each in groups}) > 1
        axes.set(xlabel="Training step", ylabel="Training loss", title=formulation + f", {tokenizer[-30:]}" * several)
    canvas.legend(figure, [name for members in groups.values() for name in members])
    return figure


def gates(canvas: Canvas) -> Figure | None:
    learned = {name: each for name, each in canvas.readings.items() if "curve_gamma" in each.rows.dropna(axis=1)}
    if not learned:
        return None
    figure, panels = panels_of(3, width=10, height=3.4)
    curves = (
        ("t", "Schedule: quantile of γ"),
        ("shortcut", "Shortcut multiplier a"),
        ("feedback", "Mean feedback weight w"),
    )
    for axes, (curve, title) in zip(panels, curves, strict=True):
        for name, reading in learned.items():
            for gamma, values in zip(reading.rows["curve_gamma"], reading.rows[f"curve_{curve}"], strict=True):
                axes.plot(gamma, values, color=canvas.styles[name]["color"], linewidth=1, alpha=0.75)
        axes.set(xlabel="γ (log noise-to-signal ratio)", title=title)
    canvas.legend(figure, list(learned), with_steps=True)
    return figure
