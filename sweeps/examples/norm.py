"""A norm: a learned tanh in place of any normalisation."""

import torch
from torch import Tensor, nn

from langdit import plugins


@plugins.norm("tanh")
class Tanh(nn.Module):
    def __init__(self, spec: plugins.RunSpec) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.ones(()))
        self.gain = nn.Parameter(torch.ones(spec.model.width))

    def forward(self, h: Tensor) -> Tensor:
        return self.gain * torch.tanh(self.slope * h)
