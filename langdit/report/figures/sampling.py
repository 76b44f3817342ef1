"""The figures of how the samples depend on the way that they are drawn."""

from itertools import cycle, product
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from langdit.registry.metrics import ENTROPY, REFERENCES
from langdit.report import formatting
from langdit.report.figures.canvas import MARKERS, Canvas, panels_of
from langdit.stats.results import Measurement

_MOST_ANNOTATED = 4
_SAMPLER_LOOKS: list[dict[str, Any]] = [
    {"linestyle": line, "marker": marker} for line, marker in zip(("-", "--", ":", "-."), MARKERS, strict=False)
]


def against_entropy(canvas: Canvas) -> Figure | None:
    """GenPPL against entropy, with and without the reference texts."""
    if not canvas.evaluated:
        return None
    metric = canvas.findings.gen_ppl
    first = next(iter(canvas.evaluated.values()))
    figure, (models, overview) = panels_of(2)
    for name, measurement in canvas.evaluated.items():
        points = canvas.findings.frontiers[name]
        style = canvas.styles[name]
        # A line follows temperature where there are several, and the number of steps otherwise.
        lines = points.groupby("nfe" if points["temperature"].nunique() > 1 else "temperature")
        for axes, (_, line) in product((models, overview), lines):
            axes.plot(line[ENTROPY.name], line["gen_ppl"], **style)
        seeds = measurement.rows
        models.scatter(seeds[ENTROPY.name], seeds[metric.name], s=8, alpha=0.4, color=style["color"])
        if len(points) > 1 and (len(canvas.evaluated) <= _MOST_ANNOTATED or measurement is first):
            for point in points.to_dict("records"):
                text = f" {point['nfe']}, T={point['temperature']:g}"
                models.annotate(text, (point[ENTROPY.name], point["gen_ppl"]), fontsize=7)
    for (_, values, style), axes in product(canvas.outside, (models, overview)):
        error = values[metric.name] * values[f"{metric.name}_se"]
        axes.errorbar(values[ENTROPY.name], values[metric.name], error, **style)
    for kind in REFERENCES:
        place = first.mean[f"{kind}_{ENTROPY.name}"], first.mean[f"{kind}_{metric.name}"]
        overview.plot(*place, "k*", markersize=9)
        overview.annotate(f"{kind} text", place, xytext=(6, 0), textcoords="offset points", fontsize=8, va="center")
    for axes, title in ((models, "The models"), (overview, "With the reference rows")):
        axes.set(xlabel="Entropy (nats)", ylabel=metric.label, title=title)
        axes.margins(x=0.15)
    canvas.legend(figure, list(canvas.evaluated), with_steps=True, with_outside=True)
    return figure


def samplers(canvas: Canvas) -> Figure | None:
    """Quality and entropy against calls, at the headline's temperature, for the variants that have several samplers."""
    lines: dict[tuple[str, str], list[Measurement]] = {}
    for name, headline in canvas.evaluated.items():
        alike = [
            each
            for each in canvas.findings.by_evaluation[name]
            if each.settings["temperature"] == headline.settings["temperature"] and each.seeds == headline.seeds
        ]
        if len({each.settings["sampler"] for each in alike}) > 1:
            for each in sorted(alike, key=lambda each: each.calls_and_temperature):
                lines.setdefault((name, each.settings["sampler"]), []).append(each)
    if not lines:
        return None
    looks = dict(zip(dict.fromkeys(sampler for _, sampler in lines), cycle(_SAMPLER_LOOKS)))
    ticks = sorted({each.mean["denoiser_calls"] for line in lines.values() for each in line})
    figure, panels = panels_of(2)
    for axes, metric in zip(panels, (canvas.findings.sampler_metric, ENTROPY), strict=True):
        for (name, sampler), line in lines.items():
            means = [formatting.natural(metric, each.estimates[metric.name].mean) for each in line]
            axes.plot([each.mean["denoiser_calls"] for each in line], means, **canvas.styles[name] | looks[sampler])
        axes.set(xlabel="Denoiser calls", ylabel=metric.label, xscale="log")
        axes.set_xticks(ticks, list(map(formatting.calls, ticks)))
        axes.minorticks_off()
    handles = [Line2D([], [], color="0.35", markersize=4, **look) for look in looks.values()]
    panels[0].legend(handles, list(looks), frameon=False, fontsize=8)
    canvas.legend(figure, list(dict.fromkeys(name for name, _ in lines)), with_steps=True)
    return figure
