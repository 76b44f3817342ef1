"""What is known of a formulation without building it: its settings, and which other settings apply to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from langdit.values import Count, Maybe, Positive, SettingError, Settings, Word


class FormulationSettings(Settings):
    """The base of every formulation's own settings."""

    name: Word[str] = "langflow"
    """The state, objective and sampler: langflow, plaid, masked, autoregressive or a plugin's."""


class LangFlowSettings(FormulationSettings):
    codebook_scale: Positive = 0.1
    """s: codebook rows have norm s·√width."""
    mu: Maybe[float] = None
    """The schedule's starting location. By default 4.723 + ln(s²·width/768)."""
    beta: Positive = 0.852
    """The schedule's starting scale."""
    entropy: Maybe[Positive] = None
    """The schedule's starting H. By default 7.02·ln V/ln 50257."""


class PlaidSettings(FormulationSettings):
    state_width: Count = 16
    """Columns of the codebook."""
    gamma_0: float = -3.0
    """The lowest noise level at the start."""
    gamma_1: float = 6.0
    """The highest noise level at the start."""


_SHORTCUT_CHANGES = ("shortcut.detach", "shortcut.calibration")


@dataclass(frozen=True)
class Traits:
    """A class of models, as planning and the network need to know it. Subclasses inherit their parent's."""

    family: str = "other"
    """Samplers are written for one family."""
    causal: bool = False
    """Whether a position attends only to itself and those before it."""
    conditioned: bool = False
    """Whether the network is modulated by a noise level."""
    uses_nfe: bool = True
    """Whether `eval.nfe` sets the sampling budget."""
    further_bounds: bool = False
    """Whether `eval.ode_rows` applies."""
    options: type[FormulationSettings] = FormulationSettings
    own_shortcut: bool = False
    """Whether its shortcut follows Plaid's rules, which R5 and R6 would break."""
    check: Callable[[Any], None] = lambda spec: None
    """Raises ValueError for a spec that the model cannot serve."""

    @property
    def gaussian(self) -> bool:
        return self.family == "gaussian"

    @property
    def refused(self) -> dict[str, str]:
        """The settings that must stay at their defaults, and why."""
        reasons = {} if self.conditioned else {"model.cond_factor": "has no noise conditioning"}
        if not self.gaussian:
            reasons |= dict.fromkeys(_SHORTCUT_CHANGES, "has no shortcut")
            reasons["self_cond.gate"] = "has no self-conditioning"
        if self.own_shortcut:
            reasons |= dict.fromkeys(_SHORTCUT_CHANGES, "keeps Plaid's shortcut and gradient rules")
        return reasons


def _check_plaid(spec: Any) -> None:
    if spec.train.batch < 2:
        raise SettingError("Plaid splits each batch in two, so train.batch must be 2 or more.", "train.batch")
    if isinstance(spec.formulation, PlaidSettings) and spec.formulation.gamma_0 >= spec.formulation.gamma_1:
        keys = "formulation.gamma_0", "formulation.gamma_1"
        raise SettingError("formulation.gamma_0 must be below formulation.gamma_1.", *keys)


GAUSSIAN = Traits("gaussian", conditioned=True, further_bounds=True)
LANGFLOW = replace(GAUSSIAN, options=LangFlowSettings)
PLAID = replace(GAUSSIAN, further_bounds=False, options=PlaidSettings, own_shortcut=True, check=_check_plaid)
MASKED = Traits("masked")
AUTOREGRESSIVE = Traits("autoregressive", causal=True, uses_nfe=False)
