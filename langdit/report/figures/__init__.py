"""The report's figures."""

from matplotlib.figure import Figure

from langdit.report.figures import budgets, effects, probes, sampling, training
from langdit.report.figures.canvas import Canvas
from langdit.stats.findings import Findings

PROBE_PREFIX = "probe-"
_SPREAD = "Lines are means over the seeds so far; bands span the lowest and highest seed."
_OUTSIDE = "Outside samples have no seeds, and are drawn with one sampling error on either side."
_FOREST = (
    "Hollow points are open. The dots under an interval are its seeds, and a cross is a seed with an unusual run. "
    "The green band is the margin, within which an effect is negligible."
)
_CAPTIONS = {
    "findings": f"Differences with 95% intervals over seeds. {_FOREST}",
    "sizes": "Each difference against the model's size, with 95% intervals over seeds.",
    "tuning": (
        "The held-out NELBO at each value that a variant tried, as a mean over the search's own seeds, with a band "
        "from the lowest to the highest. A star is the chosen value, and a cross above the panel one with a "
        "diverged run. A flatter curve means that the variant depends less on tuning."
    ),
    "compute": f"Each variant at its sizes, against the FLOPs of its training. {_SPREAD}",
    "contrasts": f"The differences under each measure. {_FOREST}",
    "interactions": "Means over the other factors and the seeds. Parallel lines mean no interaction.",
    "noise": (
        "Paired differences on held-out rows, with pointwise 95% bands over seeds. The bands are uncorrected, so they "
        "are never findings. Lower cross-entropy is better. The context gain is how far the network brings it below "
        "that of a position without context. Each panel has its own scale. A comparison has none if its sides are the "
        "same runs, or one lacks the probe, or has other levels or held-out rows."
    ),
    "validation": (
        "The held-out cross-entropy, as a mean over fixed noise levels, or over positions for an autoregressive model. "
        "A noisy position still shows something of its token, so this can be far below the NELBO. Bands or small dots "
        "show the seeds. Only variants in one panel have the same levels and rows."
    ),
    "steps": f"Against training steps. {_SPREAD}",
    "flops": f"Against training FLOPs. {_SPREAD}",
    "frontier": "GenPPL against entropy. Small dots are seeds; lines join a variant's denoising steps or temperatures.",
    "samplers": "The samplers against their denoiser calls. Points are means over seeds.",
    "gates": "What was learned, against the noise level: one line a seed.",
}


def draw_figures(findings: Findings) -> dict[str, tuple[Figure, str]]:
    """The figures that the results so far allow, with their captions, by name. Draw and save them under STYLE."""
    canvas = Canvas(findings)
    figures = {
        "findings": effects.headline_forest(findings),
        "sizes": effects.against_size(canvas),
        "tuning": budgets.searches(canvas),
        "compute": budgets.against_compute(canvas),
        "noise": probes.by_noise(findings),
        "contrasts": effects.forest(canvas),
        "interactions": effects.interactions(findings),
        "validation": training.validation(canvas),
        "steps": training.over(canvas, "step", "Training step"),
        "flops": training.over(canvas, "flops", "Training FLOPs"),
        "frontier": sampling.against_entropy(canvas),
        "samplers": sampling.samplers(canvas),
        "gates": training.gates(canvas),
    }
    drawn = {name: (figure, _CAPTIONS[name]) for name, figure in figures.items() if figure is not None}
    for name in drawn.keys() & {"steps", "flops", "frontier"} if canvas.outside else ():
        drawn[name] = drawn[name][0], f"{_CAPTIONS[name]} {_OUTSIDE}"
    for probe, figure, remark in probes.each_probe(canvas):
        drawn[f"{PROBE_PREFIX}{probe}"] = figure, f"The probe {probe}, where each variant is read. {_SPREAD}{remark}"
    return drawn
