"""The report's figures."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from langdit.report.figures import effects, sampling, training
from langdit.report.figures.canvas import Canvas
from langdit.stats.findings import Findings

_SPREAD = "Lines are means over the seeds so far; bands span the lowest and highest seed."
_FOREST = (
    "Hollow points are open. The dots under an interval are its seeds, and a cross is a seed with an unusual run. "
    "The green band is the margin, within which an effect is negligible."
)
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


def draw_figures(findings: Findings, loss_curves: Mapping[str, pd.DataFrame]) -> dict[str, tuple[Figure, str]]:
    """The figures that the results so far allow, with their captions, by name. Draw and save them under STYLE."""
    canvas = Canvas(findings)
    figures = {
        "findings": effects.headline_forest(findings),
        "sizes": effects.against_size(canvas),
        "contrasts": effects.forest(canvas),
        "interactions": effects.interactions(findings),
        "loss": training.losses(canvas, loss_curves),
        "steps": training.over(canvas, "step", "Training step"),
        "flops": training.over(canvas, "flops", "Training FLOPs"),
        "frontier": sampling.against_entropy(canvas),
        "samplers": sampling.samplers(canvas),
        "gates": training.gates(canvas),
    }
    return {name: (figure, _CAPTIONS[name]) for name, figure in figures.items() if figure is not None}
