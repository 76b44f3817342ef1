"""What the figures share: their style, panels, and each variant's colour."""

from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from langdit.stats.alignment import likelihood_for
from langdit.stats.measures import gen_ppl_of, shown_further
from langdit.stats.results import Study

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


def short(name: str, most: int = 80) -> str:
    return name if len(name) <= most else f"{name[: most - 1]}…"


def panels_of(count: int, width: float = 9, height: float = 3.8) -> tuple[Figure, list[Axes]]:
    columns = min(count, PANELS_IN_A_ROW)
    rows = -(-count // columns)
    figure = Figure(figsize=(width, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def style_of(index: int) -> dict[str, Any]:
    return {"color": colormaps["tab10"](index % 10), "marker": MARKERS[index // 10 % len(MARKERS)], "markersize": 4}


def add_legend(figure: Figure, labels: Sequence[str], styles: Sequence[dict[str, Any]]) -> None:
    # Handles are given, because Matplotlib's own search skips a label that starts with '_'.
    handles, columns = [Line2D([], [], **style) for style in styles], -(-len(labels) // 18)
    figure.legend(
        handles, list(map(short, labels)), loc="outside right upper", frameon=False, fontsize=8, ncols=columns
    )
    figure.set_figwidth(figure.get_figwidth() + columns * 0.06 * max(len(short(label)) for label in labels))


class Canvas:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.metric = gen_ppl_of(study)
        self.shown = [self.metric, likelihood_for(study, study.variants), *shown_further(study)]
        self.readings = {name: reading for name in study.variants if len((reading := study.reading(name)).rows)}
        self.styles = {name: style_of(index) for index, name in enumerate(study.variants)}

    def legend(self, figure: Figure, names: Sequence[str], with_steps: bool = False) -> None:
        steps_differ = with_steps and len({reading.step for reading in self.readings.values()}) > 1
        labels = [
            self.study.label(name) + (f", step {self.readings[name].step:,}" if steps_differ else "") for name in names
        ]
        add_legend(figure, labels, [self.styles[name] for name in names])
