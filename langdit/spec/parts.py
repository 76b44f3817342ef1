"""The built-in parts. The modules themselves are imported when they are built."""

from dataclasses import replace

from langdit.spec import families, formulas
from langdit.spec.families import Traits
from langdit.spec.metrics import DISTANCES, METRICS
from langdit.spec.registry import Part, register
from langdit.spec.values import BelowOne, Positive, Settings


class MuonSettings(Settings):
    lr: Positive = 0.02
    """Muon's peak rate, for the attention and feed-forward matrices. The rest stay on AdamW, at train.lr."""
    momentum: BelowOne = 0.95
    """Muon's Nesterov momentum."""


def _formulation(name: str, builder: str, traits: Traits, own_sampler: str | None = None) -> Part:
    return Part(
        "formulation",
        name,
        f"langdit.formulations.{builder}",
        traits.options,
        formula=getattr(formulas, name),
        traits=traits,
        own_sampler=own_sampler,
    )


_LAYERS, _CALIBRATION, _GATES = "langdit.model.layers", "langdit.model.calibration", "langdit.model.gates"
_SAMPLERS, _OPTIMIZERS = "langdit.formulations.gaussian.samplers", "langdit.training.optimizers"

_FIRST_RELEASE = (
    _formulation("langflow", "gaussian.langflow:LangFlow", families.LANGFLOW, "euler"),
    _formulation("plaid", "gaussian.plaid:Plaid", families.PLAID, "ddpm"),
    Part("norm", "layer", f"{_LAYERS}:layer_norm", formula=formulas.gain),
    Part("norm", "rms", f"{_LAYERS}:rms_norm", formula=formulas.gain),
    Part("feed_forward", "gelu", f"{_LAYERS}:GeluFeedForward", formula=formulas.gelu),
    Part("calibration", "none", f"{_CALIBRATION}:Uncalibrated"),
    Part("calibration", "noise", f"{_CALIBRATION}:NoiseCalibration", formula=formulas.noise_calibration),
    Part("calibration", "fixed", f"{_CALIBRATION}:FixedCalibration", uses_value=True),
    Part("calibration", "learned", f"{_CALIBRATION}:LearnedCalibration", formula=formulas.scalar),
    Part("gate", "none", f"{_GATES}:OpenGate"),
    Part("gate", "confidence", f"{_GATES}:ConfidenceGate"),
    Part("gate", "shuffled", f"{_GATES}:ShuffledGate"),
    Part("gate", "fixed", f"{_GATES}:FixedGate", uses_value=True),
    Part("gate", "learned", f"{_GATES}:LearnedGate", formula=formulas.scalar),
)
# A plugin that took one of these names would change every run or table that does not choose it.
_DEFAULTS = (
    Part("block", "modulated", f"{_LAYERS}:Block", formula=formulas.modulated_block),
    Part("attention", "rotary", f"{_LAYERS}:Attention", formula=formulas.rotary_attention),
    Part("optimizer", "adamw", f"{_OPTIMIZERS}:adamw"),
    *(
        Part("metric", name, f"langdit.evaluation.metrics:{name}" if metric.of_text else None, metric=metric)
        for name, metric in METRICS.items()
    ),
)
_OTHERS = (
    _formulation("masked", "masked:Masked", families.MASKED),
    _formulation("autoregressive", "autoregressive:Autoregressive", families.AUTOREGRESSIVE),
    Part("optimizer", "muon", f"{_OPTIMIZERS}:muon", MuonSettings, takes_options=True),
    *(Part("sampler", name, f"{_SAMPLERS}:{name}") for name in ("euler", "heun", "ddpm")),
    *(Part("metric", each.name, f"langdit.evaluation.distances:{each.name}", metric=each) for each in DISTANCES),
)


def register_built_in_parts() -> None:
    for part in (*_FIRST_RELEASE, *_DEFAULTS):
        register(replace(part, reserved=True))
    for part in _OTHERS:
        register(part)
