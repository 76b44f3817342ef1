"""A loss weight: min-SNR. The factor min(SNR, cap)/SNR turns down the rows that have little noise."""

from torch import Tensor, nn

from langdit import plugins


class Options(plugins.Settings):
    cap: float = 5.0


@plugins.loss_weight("min-snr", Options)
class MinSnr(nn.Module):
    def __init__(self, spec: plugins.RunSpec, options: Options) -> None:
        super().__init__()
        self.cap = options.cap

    def forward(self, t: Tensor, gamma: Tensor) -> Tensor:
        return (self.cap * gamma.exp()).clamp(max=1)  # SNR = exp(−γ)
