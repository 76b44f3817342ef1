"""The table of metrics. Columns, MLflow keys, contrasts, tables and figures follow from it."""

from typing import Any, Literal

from langdit.values import Settings, fingerprint

Stage = Literal["samples", "scores", "features", "likelihood", "bounds", "temperatures"]


class Metric(Settings):
    """A metric's declaration. It is stored with a sweep, so that its results can be read without its plugin."""

    name: str
    label: str
    unit: str
    better: Literal["lower", "higher"]
    scale: Literal["log", "linear", "share"]
    """On a log scale, means are geometric and differences are percentages. A share is linear, shown as a percentage."""
    stage: Stage
    """The stage of an evaluation that it reads."""
    across_tokenizers: bool
    """Whether models with different tokenizers can be compared by it."""
    contrasted: bool = True
    rewards_repetition: bool = False
    """If so, a gain in it is shown with any diversity that was given up."""
    diversity_loss: str = ""
    """For a measure of diversity, what to call a change for the worse."""
    options: str = "{}"
    """Those that the sweep gave it, as JSON."""
    plugin_id: str | None = None

    @property
    def id(self) -> str:
        """What its values depend on, apart from the samples."""
        return fingerprint({"name": self.name, "options": self.options, "plugin": self.plugin_id})

    @property
    def logarithmic(self) -> bool:
        return self.scale == "log"

    @property
    def of_text(self) -> bool:
        """Whether real and shuffled text have a value too."""
        return self.stage in ("samples", "scores", "features")


def _metric(*row: Any, **more: Any) -> Metric:
    return Metric(**dict(zip(Metric.model_fields, row, strict=False)), **more)


METRICS = {
    metric.name: metric
    for metric in (
        # name, label, unit, better, scale, stage, across tokenizers
        _metric("gen_ppl", "GenPPL/token", "", "lower", "log", "scores", True, rewards_repetition=True),
        _metric("gen_ppl_byte", "GenPPL/byte", "", "lower", "log", "scores", True, rewards_repetition=True),
        _metric(
            "entropy", "Entropy", "nats a token", "higher", "linear", "samples", False, diversity_loss="lower entropy"
        ),
        _metric(
            "repetition", "Repeated 4-grams", "", "lower", "share", "samples", False, diversity_loss="more repetition"
        ),
        _metric("duplicates", "Duplicates", "", "lower", "share", "samples", True, contrasted=False),
        _metric("nelbo", "NELBO", "nats a token", "lower", "linear", "likelihood", False),
        _metric("nelbo_byte", "NELBO/byte", "nats a byte", "lower", "linear", "likelihood", True),
        _metric("ode_bound", "ODE bound", "nats a token", "lower", "linear", "bounds", False),
    )
}
"""Those that every evaluation has, where its stage applies. `eval.metrics` adds others."""
GEN_PPL, ENTROPY, LIKELIHOOD = METRICS["gen_ppl"], METRICS["entropy"], METRICS["nelbo"]
"""The paper's two figures, and the one that chooses among grid values."""
MMD = _metric("mmd", "MMD", "", "lower", "linear", "features", False)
MAUVE = _metric("mauve", "MAUVE", "", "higher", "linear", "features", False)
DISTANCES = (MMD, MAUVE)
"""Between samples and real text, for `eval.metrics`."""
FEWEST_COMPARED, FEW_FOR_MAUVE = 8, 2000
"""Texts a side: the fewest for a distance, and the number under which MAUVE gets a caution."""
MATCHED = {
    _metric(f"{each.name}_matched", f"Matched {each.label}", "", "lower", "log", "temperatures", False): each
    for each in (GEN_PPL, METRICS["gen_ppl_byte"])
}
"""Each GenPPL at matched entropy, with the metric that it is interpolated from."""
REFERENCES = ("real", "shuffled")


def lack_for_distance(metric: Metric, samples: int, held_out: int) -> str:
    """Why an evaluation has no value for a distance. Empty if it has one."""
    if samples < FEWEST_COMPARED:
        return f"{metric.label} has no value, since it needs {FEWEST_COMPARED} samples or more. Raise eval.samples."
    if held_out < 2 * samples:
        return (
            f"{metric.label} has no value, since it needs two sets of {samples:,} held-out rows, and there are "
            f"{held_out:,} rows in all. Lower eval.samples, or hold out more."
        )
    return ""
