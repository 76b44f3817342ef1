"""The table of metrics. Columns, MLflow keys, contrasts, tables and figures follow from it."""

import math
from typing import Any, Literal

from langdit.values import Settings, fingerprint

Stage = Literal["samples", "scores", "features", "transitions", "likelihood", "bounds", "temperatures"]


class Metric(Settings):
    """A metric's declaration. It is stored with a study, so that its results can be read without its plugin."""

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
    """Whether variants are compared by it, or it is only shown."""
    rewards_repetition: bool = False
    """If so, a gain in it is shown with any diversity that was given up."""
    diversity_loss: str = ""
    """For a measure of diversity, what to call a change for the worse."""
    options: str = "{}"
    """The options that the sweep gave it, as JSON."""
    plugin_id: str | None = None

    @property
    def id(self) -> str:
        """The fingerprint of what its values depend on, apart from the samples."""
        return fingerprint({"name": self.name, "options": self.options, "plugin": self.plugin_id})

    @property
    def logarithmic(self) -> bool:
        """Whether differences in it are ratios."""
        return self.scale == "log"

    @property
    def of_text(self) -> bool:
        """Whether it measures text, so that real and shuffled text have a value too."""
        return self.stage in ("samples", "scores", "features", "transitions")

    @property
    def depends_on_count(self) -> bool:
        """Whether more samples move it, and do not only make it surer. Then fewer would bend its curve."""
        return self.stage in ("features", "transitions")


def _metric(*row: Any, **more: Any) -> Metric:
    columns = ("name", "label", "unit", "better", "scale", "stage", "across_tokenizers")
    return Metric(**dict(zip(columns, row, strict=True)), **more)


METRICS = {
    metric.name: metric
    for metric in (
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
"""The metrics that every evaluation has, where its stage applies. `eval.metrics` adds others."""
GEN_PPL = METRICS["gen_ppl"]
ENTROPY = METRICS["entropy"]
LIKELIHOOD = METRICS["nelbo"]
ERROR_UNITS = {f"{metric.name}_se_unit": "ln" for metric in METRICS.values() if metric.logarithmic}
"""Stands beside each standard error that is not in its metric's own unit. One of 0.02 in ln units is about 2%."""
MMD = _metric("mmd", "MMD", "", "lower", "linear", "features", False)
MAUVE = _metric("mauve", "MAUVE", "", "higher", "linear", "features", False)
DISTANCES = (MMD, MAUVE)
"""The distances between samples and real text, which `eval.metrics` can add."""
TRANSITION_KL = _metric("transition_kl", "Transition KL", "nats a token", "lower", "linear", "transitions", False)
EXCESS_NELBO = _metric("excess_nelbo", "Excess NELBO", "nats a token", "lower", "linear", "likelihood", False)
CHAIN_METRICS = (TRANSITION_KL, EXCESS_NELBO)
"""The further metrics of every run on `data.source: markov`."""
TRUE_NLL = "true_nll"
"""The column of the chain's own −ln p a token, on the NELBO's rows."""
PERFECT = "perfect"
"""The reference of a chain's perfect denoiser. It starts the names of columns, as `REFERENCES` do."""
CHAIN_COLUMNS = (TRANSITION_KL.name, EXCESS_NELBO.name, TRUE_NLL, f"{PERFECT}_")
"""How the columns start that only a chain's results have."""
FEWEST_COMPARED = 8
"""The fewest texts a side for which a distance is computed."""
FEW_FOR_MAUVE = 2000
"""With fewer texts a side than this, MAUVE gets a warning."""
AT_MATCHED_ENTROPY = {
    _metric(f"{each.name}_matched", f"Matched {each.label}", "", "lower", "log", "temperatures", False): each
    for each in (GEN_PPL, METRICS["gen_ppl_byte"])
}
"""Each GenPPL at matched entropy, with the metric that it is interpolated from."""
REFERENCES = ("real", "shuffled")
"""The texts that are measured beside the samples: held-out rows as they are, and with their tokens shuffled."""
_STANDARD_ERRORS = 4
_MOST_NOISE = 0.1
_ROUNDING = 1e-4


def is_possible_bound(value: float, error: float) -> bool:
    """Whether a value with this standard error can be an estimate of −ln p a token, which is never negative.

    On text that is nearly certain, an honest estimate may fall a little under zero.
    """
    noise = min(_STANDARD_ERRORS * error, _MOST_NOISE) if math.isfinite(error) else 0
    return math.isfinite(value) and value >= -noise - _ROUNDING


def why_no_distance(metric: Metric, samples: int, held_out: int) -> str:
    """Says why an evaluation has too few texts for a distance, or gives an empty string if it has enough."""
    if samples < FEWEST_COMPARED:
        return f"{metric.label} has no value, since it needs {FEWEST_COMPARED} samples or more. Raise eval.samples."
    if held_out < 2 * samples:
        return (
            f"{metric.label} has no value, since it needs two sets of {samples:,} held-out rows, and there are "
            f"{held_out:,} rows in all. Lower eval.samples, or hold out more."
        )
    return ""
