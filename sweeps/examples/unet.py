"""A network: U-Net skips. Each late block also gets its early mirror's input, by a learned weight that starts at 0."""

import torch

from langdit import plugins


@plugins.network("unet")
class UNet(torch.nn.Module):
    def __init__(self, spec: plugins.RunSpec) -> None:
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(spec.model.depth // 2))

    def forward(self, h: torch.Tensor, conditioning: torch.Tensor | None, blocks: plugins.Blocks) -> torch.Tensor:
        inputs = []
        for index, block in enumerate(blocks):
            inputs.append(h)
            mirror = len(blocks) - 1 - index
            h = block(h + self.weights[mirror] * inputs[mirror] if mirror < index else h, conditioning)
        return h
