"""The report's figures."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from langdit.api.summary import Summary
from langdit.report.figures import effects, sampling, training
from langdit.report.figures.canvas import Canvas

_SPREAD = "Lines are means over the seeds so far; bands span the lowest and highest seed."
_FOREST = "Hollow points are open. The green band is the margin, within which an effect is negligible."
_CAPTIONS = {
    "findings": f"Differences with 95% intervals over seeds. {_FOREST}",
    "sizes": "Each difference against the model's size, with 95% intervals over seeds.",
    "contrasts": f"The differences under each measure. {_FOREST}",
    "interactions": "Means over the other factors and the seeds. Parallel lines mean no interaction.",
    "loss": (
        f"The training loss, as a running mean over a twentieth of the run. {_SPREAD} A learned noise schedule moves "
        "this loss too, so compare variants by their NELBO."
    ),
    "steps": f"Against training steps. {_SPREAD}",
    "flops": f"Against training FLOPs. {_SPREAD}",
    "frontier": "GenPPL against entropy. Small dots are seeds; lines join a variant's denoising steps or temperatures.",
    "samplers": "The samplers against their denoiser calls. Points are means over seeds.",
    "gates": "What was learned, against the noise level: one line a seed.",
}


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    figure: Figure


def pictures(summary: Summary, losses: Mapping[str, "pd.Series[float]"]) -> Iterator[Picture]:
    """Those that the results so far allow. Draw and save them under STYLE."""
    canvas = Canvas(summary.study)
    figures = {
        "findings": effects.headline_forest(summary.study, summary.headlines),
        "sizes": effects.against_size(canvas, summary.contrasts),
        "contrasts": effects.forest(canvas, summary.headlines, summary.contrasts),
        "interactions": effects.interactions(canvas),
        "loss": training.losses(canvas, losses),
        "steps": training.over(canvas, "step", "Training step"),
        "flops": training.over(canvas, "flops", "Training FLOPs"),
        "frontier": sampling.against_entropy(canvas),
        "samplers": sampling.samplers(canvas),
        "gates": training.gates(canvas),
    }
    return (Picture(name, _CAPTIONS[name], figure) for name, figure in figures.items() if figure is not None)
