"""A block: attention and feed-forward side by side, on one norm."""

from torch import Tensor, nn

from langdit import plugins


@plugins.block("parallel")
class Parallel(nn.Module):
    def __init__(self, spec: plugins.RunSpec) -> None:
        super().__init__()
        # Under the built-in block's names, these start from the same weights as they do there.
        self.norm = plugins.build_part("norm", spec, "attention_norm")
        self.attention = plugins.build_part("attention", spec, "attention")
        self.ff = plugins.build_part("feed_forward", spec, "ff")
        self.dropout = nn.Dropout(spec.model.dropout)
        if spec.traits.conditioned:
            self.modulation = nn.Linear(spec.model.conditioning, 3 * spec.model.width)
            for parameter in self.modulation.parameters():
                nn.init.zeros_(parameter)

    def forward(self, h: Tensor, conditioning: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
        normed, gate = self.norm(h), 1
        if conditioning is not None:
            shift, scale, gate = self.modulation(conditioning)[:, None].float().chunk(3, dim=-1)
            normed = normed * (1 + scale) + shift
        out: Tensor = h + gate * self.dropout(self.attention(normed, cos, sin) + self.ff(normed))
        return out
