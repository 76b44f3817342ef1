"""The figures of how the samples depend on the way that they are drawn."""

from itertools import cycle, product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from langdit.registry.metrics import ENTROPY, REFERENCES
from langdit.report import formatting
from langdit.report.figures.canvas import MARKERS, Canvas, panels_of
from langdit.stats.measures import by_calls
from langdit.stats.results import Reading

_SAMPLER_LOOKS: list[dict[str, Any]] = [
    {"linestyle": line, "marker": marker} for line, marker in zip(("-", "--", ":", "-."), MARKERS, strict=False)
]


def _frontier_points(canvas: Canvas, reading: Reading) -> pd.DataFrame:
    """Means over seeds for each number of steps and temperature, all else as in the headline."""
    fixed = ["variant", "step", "protocol", "scorer", "samples", "eval_seed", "self_cond"]
    fixed += ["prompt_tokens", "nelbo_estimator", "sampler", "sampler_options", "sampler_plugin"]
    rows: pd.DataFrame = canvas.study.evaluations.assign(sampler_plugin=lambda rows: rows["sampler_plugin"].fillna(""))
    rows = rows[(rows[fixed] == rows.loc[reading.rows.index[0], fixed]).all(axis=1)].drop_duplicates(
        ["seed", "nfe", "temperature"]
    )
    rows = rows[rows["seed"].isin(reading.rows["seed"])]
    # A point that lacks one of the headline's seeds is left out, so that a line compares like with like.
    rows = rows[rows.groupby(["nfe", "temperature"])["seed"].transform("size") == len(reading.rows)]
    points: pd.DataFrame = (
        rows.assign(y=rows[canvas.metric.name].map(np.log)).groupby(["nfe", "temperature"])[[ENTROPY.name, "y"]].mean()
    )
    return points.assign(y=np.exp(points["y"])).reset_index()


def against_entropy(canvas: Canvas) -> Figure | None:
    if not canvas.readings:
        return None
    figure, (models, overview) = panels_of(2)
    for name, reading in canvas.readings.items():
        points = _frontier_points(canvas, reading)
        # A line follows temperature where there are several, and the number of steps otherwise.
        lines = points.groupby("nfe" if points["temperature"].nunique() > 1 else "temperature")
        for axes, (_, line) in product((models, overview), lines):
            axes.plot(line[ENTROPY.name], line["y"], **canvas.styles[name])
        models.scatter(
            reading.rows[ENTROPY.name],
            reading.rows[canvas.metric.name],
            s=8,
            alpha=0.4,
            color=canvas.styles[name]["color"],
        )
        for point in (
            points.to_dict("records")
            if len(points) > 1 and (len(canvas.readings) <= 4 or name == next(iter(canvas.readings)))
            else ()
        ):
            models.annotate(
                f" {point['nfe']}, T={point['temperature']:g}", (point[ENTROPY.name], point["y"]), fontsize=7
            )
    first = next(iter(canvas.readings.values()))
    for kind in REFERENCES:
        place = first.mean(f"{kind}_{ENTROPY.name}"), first.mean(f"{kind}_{canvas.metric.name}")
        overview.plot(*place, "k*", markersize=9)
        overview.annotate(f"{kind} text", place, xytext=(6, 0), textcoords="offset points", fontsize=8, va="center")
    for axes, title in ((models, "The models"), (overview, "With the reference rows")):
        axes.set(xlabel="Entropy (nats)", ylabel=canvas.metric.label, title=title)
        axes.margins(x=0.15)
    canvas.legend(figure, list(canvas.readings), with_steps=True)
    return figure


def samplers(canvas: Canvas) -> Figure | None:
    """At the headline's temperature, for the variants that have several samplers."""
    lines: dict[tuple[str, str], list[Reading]] = {}
    for name, headline in canvas.readings.items():
        alike = [
            each
            for each in by_calls(canvas.study, name)
            if each.setting("temperature") == headline.setting("temperature")
            and set(each.rows["seed"]) == set(headline.rows["seed"])
        ]
        for reading in alike if len({each.setting("sampler") for each in alike}) > 1 else ():
            lines.setdefault((name, reading.setting("sampler")), []).append(reading)
    if not lines:
        return None
    looks = dict(zip(dict.fromkeys(sampler for _, sampler in lines), cycle(_SAMPLER_LOOKS)))
    figure, panels = panels_of(2)
    for axes, metric in zip(panels, (canvas.metric, ENTROPY), strict=True):
        ticks = set()
        for (name, sampler), readings in lines.items():
            calls = [each.mean("denoiser_calls") for each in readings]
            means = [formatting.natural(metric, each.estimate(metric).mean) for each in readings]
            axes.plot(calls, means, **canvas.styles[name] | looks[sampler])
            ticks.update(calls)
        axes.set(xlabel="Denoiser calls", ylabel=metric.label, xscale="log")
        axes.set_xticks(sorted(ticks), list(map(formatting.calls, sorted(ticks))))
        axes.minorticks_off()
    handles = [Line2D([], [], color="0.35", markersize=4, **look) for look in looks.values()]
    panels[0].legend(handles, list(looks), frameon=False, fontsize=8)
    canvas.legend(figure, list(dict.fromkeys(name for name, _ in lines)), with_steps=True)
    return figure
