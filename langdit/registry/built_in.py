"""The declarations of the built-in parts. Their code lives with the model, and binds itself with `implements`."""

from langdit.registry.metrics import CHAIN_METRICS, DISTANCES, METRICS
from langdit.registry.probes import DEFAULT_PROBE
from langdit.registry.table import Part
from langdit.registry.traits import AUTOREGRESSIVE, LANGFLOW, MASKED, ONE_HOT, PLAID, UNIFORM
from langdit.values import BelowOne, Positive, Settings


class MuonSettings(Settings):
    """The options of the Muon optimiser."""

    lr: Positive = 0.02
    """Muon's peak learning rate, for the attention and feed-forward matrices. The rest stay on AdamW, at `train.lr`."""
    momentum: BelowOne = 0.95
    """Muon's Nesterov momentum."""


_FAMILIES = (LANGFLOW.family, UNIFORM.family, MASKED.family, AUTOREGRESSIVE.family)
BUILT_IN_PARTS = (
    Part("formulation", "langflow", options=LANGFLOW.options, traits=LANGFLOW, own_sampler="euler"),
    Part("formulation", "plaid", options=PLAID.options, traits=PLAID, own_sampler="ddpm"),
    Part("formulation", "flm", options=ONE_HOT.options, traits=ONE_HOT, own_sampler="euler"),
    Part("formulation", "uniform", options=UNIFORM.options, traits=UNIFORM),
    Part("formulation", "masked", options=MASKED.options, traits=MASKED),
    Part("formulation", "autoregressive", options=AUTOREGRESSIVE.options, traits=AUTOREGRESSIVE),
    Part("network", "stack"),
    Part("block", "modulated"),
    Part("attention", "rotary"),
    Part("norm", "layer"),
    Part("norm", "rms"),
    Part("feed_forward", "gelu"),
    Part("calibration", "none"),
    Part("calibration", "noise"),
    Part("calibration", "fixed", uses_value=True),
    Part("calibration", "learned"),
    Part("gate", "none"),
    Part("gate", "confidence"),
    Part("gate", "shuffled"),
    Part("gate", "fixed", uses_value=True),
    Part("gate", "learned"),
    Part("times", "uniform"),
    Part("loss_weight", "none"),
    Part("optimizer", "adamw"),
    Part("optimizer", "muon", options=MuonSettings, takes_options=True),
    Part("decay", "none"),
    Part("decay", "linear"),
    Part("decay", "cosine"),
    Part("sampler", "euler"),
    Part("sampler", "heun"),
    Part("sampler", "ddpm"),
    Part("probe", DEFAULT_PROBE, families=_FAMILIES),
    Part("probe", "attention", axis="layer", families=_FAMILIES),
    Part("probe", "codebook_gradient", families=(LANGFLOW.family,), needs_shortcut=True),
    Part("probe", "confidence", families=(LANGFLOW.family,), needs_shortcut=True),
    *(Part("metric", metric.name, metric=metric) for metric in (*METRICS.values(), *DISTANCES, *CHAIN_METRICS)),
)
