"""Training times whose logit is normal, so that most rows have a middling amount of noise."""

import torch

from langdit import plugins


class Options(plugins.Settings):
    mean: float = 0.0
    deviation: float = 1.0


@plugins.times("logit-normal", Options)
class LogitNormal(torch.nn.Module):
    def __init__(self, spec: plugins.RunSpec, options: Options) -> None:
        super().__init__()
        self.options = options

    def forward(self, u: torch.Tensor) -> torch.Tensor:
        return torch.sigmoid(self.options.mean + self.options.deviation * torch.special.ndtri(u))
