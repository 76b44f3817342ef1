"""What is known of a formulation without building it: its settings, and which other settings apply to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from langdit.values import Count, Maybe, Positive, SettingError, Settings, Word


class FormulationSettings(Settings):
    """The base of every formulation's own settings, which it finds in `spec.formulation`.

    Example:
        class Options(plugins.FormulationSettings):
            order: int = 2  # Set as formulation.order.
    """

    name: Word[str] = "langflow"
    """The model's state, objective and sampler: `langflow`, `plaid`, `flm`, `uniform`, `masked`, `autoregressive` or a
    plugin's."""


class LangFlowSettings(FormulationSettings):
    """The settings of LangFlow. The options of a subclass of LangFlow extend this class."""

    codebook_scale: Positive = 0.1
    """LangFlow's codebook scale s. Each row of the codebook has the norm s·√width."""
    mu: Maybe[float] = None
    """The starting location of LangFlow's noise schedule. By default 4.723 + ln(s²·width/768)."""
    beta: Positive = 0.852
    """The starting scale of LangFlow's noise schedule."""
    entropy: Maybe[Positive] = None
    """The starting entropy H of LangFlow's noise schedule. By default 7.02·ln V/ln 50257."""


class PlaidSettings(FormulationSettings):
    """The settings of Plaid. The options of a subclass of Plaid extend this class."""

    state_width: Count = 16
    """The width of Plaid's state, which is the number of columns of its codebook."""
    gamma_0: float = -3.0
    """Plaid's lowest noise level at the start of training."""
    gamma_1: float = 6.0
    """Plaid's highest noise level at the start of training."""


_SHORTCUT_CHANGES = ("shortcut.detach", "shortcut.calibration")


@dataclass(frozen=True)
class Traits:
    """What planning and the network need to know about a class of models. A subclass inherits its parent's.

    Example:
        class Mine(plugins.LanguageModel):
            traits = plugins.Traits(causal=True, uses_nfe=False)
    """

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
    """The class of `spec.formulation`."""
    own_shortcut: bool = False
    """Whether its shortcut follows Plaid's rules, which R5 and R6 would break."""
    one_hot: bool = False
    """Whether its state is a noisy one-hot vector, and so takes as much memory as all the logits."""
    check: Callable[[Any], None] = lambda spec: None
    """Raises ValueError for a spec that the model cannot serve."""

    @property
    def gaussian(self) -> bool:
        """Whether the model diffuses a continuous state."""
        return self.family == "gaussian"

    @property
    def has_shortcut(self) -> bool:
        """Whether the model has a codebook, and with it the shortcut and self-conditioning."""
        return self.gaussian and not self.one_hot

    @property
    def refused(self) -> dict[str, str]:
        """The settings that must stay at their defaults, and why."""
        reasons = {} if self.conditioned else {"model.cond_factor": "has no noise conditioning"}
        if not self.has_shortcut:
            reasons |= dict.fromkeys(_SHORTCUT_CHANGES, "has no shortcut")
            reasons["self_cond.gate"] = "has no self-conditioning"
        if self.family == "autoregressive":
            reasons |= dict.fromkeys(("loss.times", "loss.weight"), "has no noise level")
        if self.own_shortcut:
            reasons |= dict.fromkeys(_SHORTCUT_CHANGES, "keeps Plaid's shortcut and gradient rules")
        return reasons


def _check_plaid(spec: Any) -> None:
    if spec.train.batch < 2:
        raise SettingError("Plaid splits each batch in two, so train.batch must be 2 or more.", "train.batch")
    if isinstance(spec.formulation, PlaidSettings) and spec.formulation.gamma_0 >= spec.formulation.gamma_1:
        message = "formulation.gamma_0 must be below formulation.gamma_1."
        raise SettingError(message, "formulation.gamma_0", "formulation.gamma_1")


GAUSSIAN = Traits("gaussian", conditioned=True, further_bounds=True)
LANGFLOW = replace(GAUSSIAN, options=LangFlowSettings)
PLAID = replace(GAUSSIAN, further_bounds=False, options=PlaidSettings, own_shortcut=True, check=_check_plaid)
ONE_HOT = replace(GAUSSIAN, further_bounds=False, one_hot=True)
MASKED = Traits("masked")
UNIFORM = Traits("uniform", conditioned=True)
AUTOREGRESSIVE = Traits("autoregressive", causal=True, uses_nfe=False)
