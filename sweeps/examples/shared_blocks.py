"""A network: shared blocks. The first block runs at each of the `model.depth` layers, as in ALBERT."""

from torch import Tensor, nn

from langdit import plugins


@plugins.network("shared")
class Shared(nn.Module):
    def __init__(self, spec: plugins.RunSpec) -> None:
        super().__init__()

    def forward(self, h: Tensor, conditioning: Tensor | None, blocks: plugins.Blocks) -> Tensor:
        for _ in blocks:
            h = blocks[0](h, conditioning)  # The blocks that never run are not built.
        return h
