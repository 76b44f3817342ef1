"""An eighth rung: a SwiGLU feed-forward layer. swiglu.yaml adds it to the ladder."""

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from langdit import plugins


class Options(plugins.Settings):
    ratio: float = Field(default=2 / 3, gt=0)
    """The inner width as a share of model.ff_width. Two thirds keeps about the same parameters."""


@plugins.feed_forward("swiglu", Options)
class SwiGLU(nn.Module):
    def __init__(self, spec: plugins.RunSpec, options: Options) -> None:
        super().__init__()
        inner = max(round(options.ratio * spec.model.ff_width), 1)
        self.up = nn.Linear(spec.model.width, 2 * inner)
        self.down = nn.Linear(inner, spec.model.width)

    def forward(self, h: Tensor) -> Tensor:
        gate, value = self.up(h).chunk(2, dim=-1)
        out: Tensor = self.down(functional.silu(gate) * value)
        return out
