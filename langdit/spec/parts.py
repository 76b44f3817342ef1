"""The built-in parts: their settings, sizes and costs. The modules themselves are imported when built."""

from __future__ import annotations

from typing import TYPE_CHECKING

from langdit.spec.registry import Cost, Part, register
from langdit.spec.values import Count, Maybe, Positive, SettingError, Settings, Word

if TYPE_CHECKING:
    from langdit.spec.settings import RunSpec

CALIBRATION_WIDTH = 32
PLAID_NOISE_FEATURES = 64
PLAID_SCHEDULE_WIDTH = 1024


class FormulationSettings(Settings):
    """The base of every formulation's own settings."""

    name: Word[str] = "langflow"
    """The state, objective and sampler: langflow, plaid or a plugin's."""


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


def _langflow_cost(spec: RunSpec) -> Cost:
    width = spec.model.width
    projection = 2 * width * width
    return Cost(spec.model.vocab_rows * width + projection + 3, 2 * projection, state_width=width)


def _plaid_cost(spec: RunSpec) -> Cost:
    assert isinstance(spec.formulation, PlaidSettings)
    width, state = spec.model.width, spec.formulation.state_width
    per_token, per_row = 2 * state * width, PLAID_NOISE_FEATURES * width
    parameters = spec.model.vocab_rows * state + per_token + per_row + 3 * PLAID_SCHEDULE_WIDTH + 2
    flops = 2 * (per_token + per_row / spec.data.length)
    return Cost(parameters, flops, state, trains_posterior_mean=True, constant_input_flops=2 * state * width)


def _check_plaid(spec: RunSpec) -> None:
    assert isinstance(spec.formulation, PlaidSettings)
    reason = "does not apply to Plaid, which keeps its own shortcut and gradient rules. Remove it."
    if spec.shortcut.detach:
        raise SettingError(f"shortcut.detach {reason}", "shortcut.detach", "formulation.name")
    if spec.shortcut.calibration != "none":
        raise SettingError(f"shortcut.calibration {reason}", "shortcut.calibration", "formulation.name")
    if spec.train.batch < 2:
        raise SettingError("Plaid splits each batch in two, so train.batch must be 2 or more.", "train.batch")
    if spec.formulation.gamma_0 >= spec.formulation.gamma_1:
        keys = "formulation.gamma_0", "formulation.gamma_1"
        raise SettingError("formulation.gamma_0 must be below formulation.gamma_1.", *keys)
    if spec.eval.ode_rows:
        raise SettingError("the ODE bound is LangFlow's. Set eval.ode_rows to 0 for Plaid.", "eval.ode_rows")


def _gelu_cost(spec: RunSpec) -> Cost:
    width, inner = spec.model.width, spec.model.ff_width
    return Cost(2 * width * inner + inner + width, 4 * width * inner)


def _noise_calibration_cost(spec: RunSpec) -> Cost:
    weights = (spec.model.conditioning + 1) * CALIBRATION_WIDTH
    return Cost(weights + CALIBRATION_WIDTH + 1, 2 * weights / spec.data.length)


def _gain(spec: RunSpec) -> Cost:
    return Cost(spec.model.width)


def _scalar(spec: RunSpec) -> Cost:
    return Cost(1)


for _part in (
    Part("norm", "layer", "langdit.model.layers:layer_norm", _gain),
    Part("norm", "rms", "langdit.model.layers:rms_norm", _gain),
    Part("feed_forward", "gelu", "langdit.model.layers:GeluFeedForward", _gelu_cost),
    Part("calibration", "none", "langdit.model.calibration:Uncalibrated"),
    Part("calibration", "noise", "langdit.model.calibration:NoiseCalibration", _noise_calibration_cost),
    Part("calibration", "fixed", "langdit.model.calibration:FixedCalibration", uses_value=True),
    Part("calibration", "learned", "langdit.model.calibration:LearnedCalibration", _scalar),
    Part("gate", "none", "langdit.model.gates:OpenGate"),
    Part("gate", "confidence", "langdit.model.gates:ConfidenceGate"),
    Part("gate", "shuffled", "langdit.model.gates:ShuffledGate"),
    Part("gate", "fixed", "langdit.model.gates:FixedGate", uses_value=True),
    Part("gate", "learned", "langdit.model.gates:LearnedGate", _scalar),
    Part("formulation", "langflow", "langdit.formulations.langflow:LangFlow", _langflow_cost, LangFlowSettings),
    Part("formulation", "plaid", "langdit.formulations.plaid:Plaid", _plaid_cost, PlaidSettings, _check_plaid),
):
    register(_part)
