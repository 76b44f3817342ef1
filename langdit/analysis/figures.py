"""The report's figures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, cycle, product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from langdit.analysis import formatting
from langdit.analysis.measures import by_calls, gen_ppl_of, shown_further
from langdit.analysis.study import Reading, Study
from langdit.spec.metrics import ENTROPY, LIKELIHOOD, REFERENCES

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
_MARKERS = "osD^vP"
_SAMPLER_LOOKS: list[dict[str, Any]] = [
    {"linestyle": line, "marker": marker} for line, marker in zip(("-", "--", ":", "-."), _MARKERS, strict=False)
]
_LABEL_CHARACTERS = 60
_PANELS_IN_A_ROW = 3


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    figure: Figure


def _short(name: str) -> str:
    return name if len(name) <= _LABEL_CHARACTERS else f"{name[: _LABEL_CHARACTERS - 1]}…"


def _contrast_label(row: Mapping[Any, Any]) -> str:
    label = " vs ".join(_short(name) for name in (row["variant"], row["baseline"]) if name)
    return (
        label if row["step"] == row["baseline_step"] else f"{label} (steps {row['step']:,}, {row['baseline_step']:,})"
    )


def _panels(count: int, width: float = 9, height: float = 3.8) -> tuple[Figure, list[Axes]]:
    columns = min(count, _PANELS_IN_A_ROW)
    rows = -(-count // columns)
    figure = Figure(figsize=(width, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


class _Painter:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.metric = gen_ppl_of(study)
        self.shown = [self.metric, LIKELIHOOD, *shown_further(study)]
        self.readings = {name: reading for name in study.variants if len((reading := study.reading(name)).rows)}
        colours = colormaps["tab10"]
        self.styles: dict[str, dict[str, Any]] = {
            name: {"color": colours(index % 10), "marker": _MARKERS[index // 10 % len(_MARKERS)], "markersize": 4}
            for index, name in enumerate(study.variants)
        }

    def legend(self, figure: Figure, names: Sequence[str], with_steps: bool = False) -> None:
        # Handles are given, because Matplotlib's own search skips a label that starts with '_'.
        handles = [Line2D([], [], **self.styles[name]) for name in names]
        steps_differ = with_steps and len({reading.step for reading in self.readings.values()}) > 1
        labels = [
            f"{_short(name)}, step {self.readings[name].step:,}" if steps_differ else _short(name) for name in names
        ]
        columns = -(-len(names) // 18)
        figure.legend(handles, labels, loc="outside right upper", frameon=False, fontsize=8, ncols=columns)
        figure.set_figwidth(figure.get_figwidth() + columns * 0.06 * max(map(len, labels)))

    def over(self, column: str, label: str) -> Figure | None:
        figure, panels = _panels(len(self.shown))
        drawn = []
        for name in self.study.variants:
            history = self.study.history(name)
            if len(history):
                drawn.append(name)
                for axes, metric in zip(panels, self.shown, strict=True):
                    by_step = history.reindex(columns=list(dict.fromkeys([*history, metric.name]))).groupby("step")
                    middle = [
                        formatting.natural(metric, Reading(name, 0, rows).estimate(metric).mean) for _, rows in by_step
                    ]
                    x = by_step[column].mean()
                    axes.plot(x, middle, **self.styles[name])
                    colour = self.styles[name]["color"]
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
        self.legend(figure, drawn)
        return figure

    def forest(self, contrasts: pd.DataFrame) -> Figure | None:
        headline = contrasts[contrasts["headline"].astype(bool)]
        named = ["family", "variant", "baseline"]
        keys = list(headline[named].drop_duplicates().itertuples(index=False, name=None))
        if not keys:
            return None
        figure, panels = _panels(len(self.shown), height=1.2 + 0.27 * len(keys))
        for axes, metric in zip(panels, self.shown, strict=True):
            for row in headline[headline["metric"] == metric.name].to_dict("records"):
                place = keys.index((row["family"], row["variant"], row["baseline"]))
                middle, low, high = (
                    formatting.difference(metric, row[key]) for key in ("estimate", "ci_low", "ci_high")
                )
                colour = {"lower": "tab:blue", "higher": "tab:red"}.get(row["verdict"], "0.35")
                axes.plot([low, high], [place, place], color=colour)
                axes.plot(
                    middle,
                    place,
                    "o",
                    color=colour,
                    markerfacecolor="white" if row["verdict"] == "not resolved" else colour,
                )
            axes.axvline(0, color="black", linewidth=0.8)
            unit = "%" if metric.logarithmic else metric.unit
            axes.set(
                xlabel=f"Difference in {metric.label}" + (f" ({unit})" if unit else ""), ylim=(len(keys) - 0.4, -0.6)
            )
            axes.set_yticks(range(len(keys)), [""] * len(keys))
        for axes in panels[::_PANELS_IN_A_ROW]:
            axes.set_yticklabels(list(map(_contrast_label, headline.drop_duplicates(named).to_dict("records"))))
        return figure

    def interactions(self) -> Figure | None:
        mains = [comparison for comparison in self.study.comparisons if len(comparison.factors) == 1]
        pairs = [(one, other) for one, other in combinations(mains, 2) if one.grid == other.grid]
        if not pairs:
            return None
        figure, panels = _panels(len(pairs), height=2.7)
        for axes, (one, other) in zip(panels, pairs, strict=True):
            cells = pd.DataFrame({name: self.study.reading(name).values(self.metric) for name in one.weights}).dropna()
            if cells.empty:
                return None
            means = {
                (first, second): np.exp(
                    cells[[n for n in one.weights if (one.weights[n] > 0, other.weights[n] > 0) == (first, second)]]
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
            axes.set(xlabel=one.variant, ylabel=self.metric.label, xlim=(-0.2, 1.2))
        return figure

    def _frontier_points(self, reading: Reading) -> pd.DataFrame:
        """Means over seeds for each number of steps and temperature, all else as in the headline."""
        fixed = ["variant", "step", "protocol", "scorer", "samples", "eval_seed", "self_cond"]
        fixed += ["prompt_tokens", "nelbo_estimator", "sampler", "sampler_options", "sampler_plugin"]
        rows: pd.DataFrame = self.study.evaluations.assign(
            sampler_plugin=lambda rows: rows["sampler_plugin"].fillna("")
        )
        rows = rows[(rows[fixed] == rows.loc[reading.rows.index[0], fixed]).all(axis=1)].drop_duplicates(
            ["seed", "nfe", "temperature"]
        )
        rows = rows[rows["seed"].isin(reading.rows["seed"])]
        # A point that lacks one of the headline's seeds is left out, so that a line compares like with like.
        rows = rows[rows.groupby(["nfe", "temperature"])["seed"].transform("size") == len(reading.rows)]
        points: pd.DataFrame = (
            rows.assign(y=rows[self.metric.name].map(np.log))
            .groupby(["nfe", "temperature"])[[ENTROPY.name, "y"]]
            .mean()
        )
        return points.assign(y=np.exp(points["y"])).reset_index()

    def against_entropy(self) -> Figure | None:
        if not self.readings:
            return None
        figure, (models, overview) = _panels(2)
        for name, reading in self.readings.items():
            points = self._frontier_points(reading)
            # A line follows temperature where there are several, and the number of steps otherwise.
            lines = points.groupby("nfe" if points["temperature"].nunique() > 1 else "temperature")
            for axes, (_, line) in product((models, overview), lines):
                axes.plot(line[ENTROPY.name], line["y"], **self.styles[name])
            models.scatter(
                reading.rows[ENTROPY.name],
                reading.rows[self.metric.name],
                s=8,
                alpha=0.4,
                color=self.styles[name]["color"],
            )
            for point in (
                points.to_dict("records")
                if len(points) > 1 and (len(self.readings) <= 4 or name == next(iter(self.readings)))
                else ()
            ):
                models.annotate(
                    f" {point['nfe']}, T={point['temperature']:g}", (point[ENTROPY.name], point["y"]), fontsize=7
                )
        first = next(iter(self.readings.values()))
        for kind in REFERENCES:
            place = first.mean(f"{kind}_{ENTROPY.name}"), first.mean(f"{kind}_{self.metric.name}")
            overview.plot(*place, "k*", markersize=9)
            overview.annotate(f"{kind} text", place, xytext=(6, 0), textcoords="offset points", fontsize=8, va="center")
        for axes, title in ((models, "The models"), (overview, "With the reference rows")):
            axes.set(xlabel="Entropy (nats)", ylabel=self.metric.label, title=title)
            axes.margins(x=0.15)
        self.legend(figure, list(self.readings), with_steps=True)
        return figure

    def samplers(self) -> Figure | None:
        """At the headline's temperature, for the variants that have several samplers."""
        lines: dict[tuple[str, str], list[Reading]] = {}
        for name, headline in self.readings.items():
            alike = [
                each
                for each in by_calls(self.study, name)
                if each.setting("temperature") == headline.setting("temperature")
                and set(each.rows["seed"]) == set(headline.rows["seed"])
            ]
            for reading in alike if len({each.setting("sampler") for each in alike}) > 1 else ():
                lines.setdefault((name, reading.setting("sampler")), []).append(reading)
        if not lines:
            return None
        looks = dict(zip(dict.fromkeys(sampler for _, sampler in lines), cycle(_SAMPLER_LOOKS)))
        figure, panels = _panels(2)
        for axes, metric in zip(panels, (self.metric, ENTROPY), strict=True):
            ticks = set()
            for (name, sampler), readings in lines.items():
                calls = [each.mean("denoiser_calls") for each in readings]
                means = [formatting.natural(metric, each.estimate(metric).mean) for each in readings]
                axes.plot(calls, means, **self.styles[name] | looks[sampler])
                ticks.update(calls)
            axes.set(xlabel="Denoiser calls", ylabel=metric.label, xscale="log")
            axes.set_xticks(sorted(ticks), list(map(formatting.calls, sorted(ticks))))
            axes.minorticks_off()
        handles = [Line2D([], [], color="0.35", markersize=4, **look) for look in looks.values()]
        panels[0].legend(handles, list(looks), frameon=False, fontsize=8)
        self.legend(figure, list(dict.fromkeys(name for name, _ in lines)), with_steps=True)
        return figure

    def gates(self) -> Figure | None:
        learned = {name: each for name, each in self.readings.items() if "curve_gamma" in each.rows.dropna(axis=1)}
        if not learned:
            return None
        figure, panels = _panels(3, width=10, height=3.4)
        curves = (
            ("t", "Schedule: quantile of γ"),
            ("shortcut", "Shortcut multiplier a"),
            ("feedback", "Mean feedback weight w"),
        )
        for axes, (curve, title) in zip(panels, curves, strict=True):
            for name, reading in learned.items():
                for gamma, values in zip(reading.rows["curve_gamma"], reading.rows[f"curve_{curve}"], strict=True):
                    axes.plot(gamma, values, color=self.styles[name]["color"], linewidth=1, alpha=0.75)
            axes.set(xlabel="γ (log noise-to-signal ratio)", title=title)
        self.legend(figure, list(learned), with_steps=True)
        return figure


def pictures(study: Study, contrasts: pd.DataFrame) -> Iterator[Picture]:
    """Those that the results so far allow. Draw and save them under STYLE."""
    painter, spread = (
        _Painter(study),
        "Lines are means over the seeds evaluated so far; bands span the lowest and highest seed.",
    )
    for name, caption, figure in (
        (
            "contrasts",
            "Paired differences with 95% intervals. Filled points are resolved after Holm's correction.",
            painter.forest(contrasts),
        ),
        (
            "interactions",
            "Means over the other factors and the seeds. Parallel lines mean no interaction.",
            painter.interactions(),
        ),
        ("steps", f"Against training steps. {spread}", painter.over("step", "Training step")),
        ("flops", f"Against training FLOPs. {spread}", painter.over("flops", "Training FLOPs")),
        (
            "frontier",
            "GenPPL against entropy. Small dots are seeds; lines join a variant's denoising steps or temperatures.",
            painter.against_entropy(),
        ),
        ("samplers", "The samplers against their denoiser calls. Points are means over seeds.", painter.samplers()),
        ("gates", "What was learned, against the noise level: one line a seed.", painter.gates()),
    ):
        if figure is not None:
            yield Picture(name, caption, figure)
