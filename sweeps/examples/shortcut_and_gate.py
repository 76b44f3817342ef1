"""A calibration and a gate: a linear multiplier for the shortcut, and feedback only where the model is sure."""

from torch import Tensor, nn

from langdit import plugins


@plugins.calibration("linear")
class LinearCalibration(nn.Module):
    def __init__(self, spec: plugins.RunSpec) -> None:
        super().__init__()
        self.slope = nn.Linear(spec.model.conditioning, 1, bias=False)
        nn.init.zeros_(self.slope.weight)

    def forward(self, conditioning: Tensor) -> Tensor:
        multiplier: Tensor = 1 + self.slope(conditioning)[:, 0]
        return multiplier


@plugins.gate("threshold")
class Threshold(nn.Module):
    def __init__(self, spec: plugins.RunSpec) -> None:
        super().__init__()

    def forward(self, confidence: Tensor, draws: plugins.Draws) -> Tensor:
        return (confidence > 0.5).to(confidence.dtype)
