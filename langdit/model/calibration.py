"""The built-in calibrations. Each maps the noise embedding c_γ [B, c] to the shortcut's multiplier a [B]."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from langdit.config.cost_formulas import CALIBRATION_WIDTH
from langdit.config.settings import RunSpec
from langdit.model.layers import ZeroLinear
from langdit.registry.table import implements


def bounded(log_gain: Tensor) -> Tensor:
    """exp(clip(·, −ln 2, ln 2))"""
    return log_gain.clamp(-math.log(2), math.log(2)).exp()


@implements("calibration", "none")
class Uncalibrated(nn.Module):
    """a = 1."""

    value = 1.0

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()

    def forward(self, conditioning: Tensor) -> Tensor:
        return conditioning.new_full(conditioning.shape[:1], self.value)


@implements("calibration", "fixed")
class FixedCalibration(Uncalibrated):
    """a = `shortcut.value`."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__(spec)
        assert spec.shortcut.value is not None
        self.value = spec.shortcut.value


@implements("calibration", "learned")
class LearnedCalibration(nn.Module):
    """One learned a for all noise levels."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(()))

    def forward(self, conditioning: Tensor) -> Tensor:
        return bounded(self.log_gain).expand(len(conditioning))


@implements("calibration", "noise")
class NoiseCalibration(nn.Module):
    """An a that a small network learns from the noise level (R6)."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self.hidden = nn.Linear(spec.model.conditioning, CALIBRATION_WIDTH)
        self.out = ZeroLinear(CALIBRATION_WIDTH, 1)

    def forward(self, conditioning: Tensor) -> Tensor:
        return bounded(self.out(functional.silu(self.hidden(conditioning)))[:, 0])
