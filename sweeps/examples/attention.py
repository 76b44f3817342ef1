"""An attention: ALiBi, a penalty that grows with distance, on top of the built-in projections."""

import torch
from torch import Tensor
from torch.nn import functional

from langdit import plugins


class Options(plugins.Settings):
    steepest: float = 0.5
    """The first head's slope. Each further head has half the one before."""


@plugins.attention("alibi", Options)
class Alibi(plugins.Attention):
    def __init__(self, spec: plugins.RunSpec, options: Options) -> None:
        super().__init__(spec)
        self.steepest = options.steepest

    def forward(self, h: Tensor, cos: Tensor, sin: Tensor, cache: plugins.KeyValueCache | None = None) -> Tensor:
        query, key, value = self.project(h, cos, sin)  # each [rows, heads, tokens, head width]
        if cache is not None:
            key, value = cache.extend(self, key, value)
        positions = torch.arange(key.shape[2], device=h.device)
        behind = positions[-query.shape[2] :, None] - positions
        slopes = self.steepest / 2 ** torch.arange(self.heads, device=h.device)
        bias = -slopes[:, None, None] * behind.abs()
        if self.causal:
            bias = bias.masked_fill(behind < 0, -torch.inf)
        mixed = functional.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        out: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return out
