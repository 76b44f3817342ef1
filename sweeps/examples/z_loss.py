"""A loss term: the z-loss, which keeps the logarithm of the softmax's normaliser near zero."""

from torch import Tensor, nn

from langdit import plugins


class Options(plugins.Settings):
    scale: float = 1e-4


@plugins.loss_term("z-loss", Options)
class ZLoss(nn.Module):
    def __init__(self, spec: plugins.RunSpec, options: Options) -> None:
        super().__init__()
        self.scale = options.scale

    def forward(self, logits: Tensor, tokens: Tensor) -> Tensor:
        return self.scale * logits.logsumexp(-1).square()
