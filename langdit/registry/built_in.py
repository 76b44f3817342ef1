"""The built-in parts. The modules themselves are imported when they are built."""

from dataclasses import replace

from langdit.config import cost_formulas as formulas
from langdit.registry import traits as families
from langdit.registry.metrics import DISTANCES, METRICS
from langdit.registry.table import Part, register
from langdit.registry.traits import Traits
from langdit.values import BelowOne, Positive, Settings


class MuonSettings(Settings):
    lr: Positive = 0.02
    """Muon's peak rate, for the attention and feed-forward matrices. The rest stay on AdamW, at train.lr."""
    momentum: BelowOne = 0.95
    """Muon's Nesterov momentum."""


def _formulation(name: str, traits: Traits, own_sampler: str | None = None) -> Part:
    return Part(
        "formulation",
        name,
        options=traits.options,
        formula=getattr(formulas, name),
        traits=traits,
        own_sampler=own_sampler,
    )


_FIRST_RELEASE = (
    _formulation("langflow", families.LANGFLOW, "euler"),
    _formulation("plaid", families.PLAID, "ddpm"),
    Part("norm", "layer", formula=formulas.gain),
    Part("norm", "rms", formula=formulas.gain),
    Part("feed_forward", "gelu", formula=formulas.gelu),
    Part("calibration", "none"),
    Part("calibration", "noise", formula=formulas.noise_calibration),
    Part("calibration", "fixed", uses_value=True),
    Part("calibration", "learned", formula=formulas.scalar),
    Part("gate", "none"),
    Part("gate", "confidence"),
    Part("gate", "shuffled"),
    Part("gate", "fixed", uses_value=True),
    Part("gate", "learned", formula=formulas.scalar),
)
# A plugin that took one of these names would change every run or table that does not choose it.
_DEFAULTS = (
    Part("block", "modulated", formula=formulas.modulated_block),
    Part("attention", "rotary", formula=formulas.rotary_attention),
    Part("optimizer", "adamw"),
    *(Part("metric", name, metric=metric) for name, metric in METRICS.items()),
)
_OTHERS = (
    _formulation("masked", families.MASKED),
    _formulation("autoregressive", families.AUTOREGRESSIVE),
    Part("optimizer", "muon", options=MuonSettings, takes_options=True),
    *(Part("sampler", name) for name in ("euler", "heun", "ddpm")),
    *(Part("metric", each.name, metric=each) for each in DISTANCES),
)


def register_built_in_parts() -> None:
    for part in (*_FIRST_RELEASE, *_DEFAULTS):
        register(replace(part, reserved=True))
    for part in _OTHERS:
        register(part)
