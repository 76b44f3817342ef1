"""A loss term: label smoothing. With it the loss is the smoothed cross-entropy, divided by 1 − share."""

from torch import Tensor, nn

from langdit import plugins


class Options(plugins.Settings):
    share: float = 0.1


@plugins.loss_term("label-smoothing", Options)
class LabelSmoothing(nn.Module):
    def __init__(self, spec: plugins.RunSpec, options: Options) -> None:
        super().__init__()
        self.odds = options.share / (1 - options.share)

    def forward(self, logits: Tensor, tokens: Tensor) -> Tensor:
        return self.odds * (logits.logsumexp(-1) - logits.mean(-1))  # The cross-entropy of a uniform target.
