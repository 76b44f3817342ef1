"""The Transformer that every formulation shares."""

import torch
from torch import Tensor, nn

from langdit.model.layers import Block, NoiseEmbedding, ZeroLinear, modulate, rotary_tables
from langdit.model.randomness import named
from langdit.spec.settings import RunSpec


class Network(nn.Module):
    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        model, parts = spec.model, spec.parts
        self._head_width = model.width // model.heads
        self.noise_embedding = named("noise_embedding", NoiseEmbedding, model.conditioning)
        self.blocks = nn.ModuleList(Block(spec, f"blocks.{index}") for index in range(model.depth))
        self.head_norm = named("head_norm", parts["norm"].build, spec)
        self.head_modulation = ZeroLinear(model.conditioning, 2 * model.width)
        self.head = ZeroLinear(model.width, model.vocab_rows)
        self.calibration = named("calibration", parts["calibration"].build, spec)
        self.gate = named("gate", parts["gate"].build, spec)

    def forward(self, h: Tensor, gamma: Tensor, bfloat16: bool = False) -> tuple[Tensor, Tensor]:
        """From h [B, L, d] and γ [B], the head's input [B, L, d] and the shortcut's multiplier [B].

        The head itself is applied by a `Vocabulary`, together with the shortcut.
        """
        conditioning = self.noise_embedding(gamma)
        cos, sin = rotary_tables(h.shape[1], self._head_width, h.device, h.dtype)
        with torch.autocast("cuda" if h.is_cuda else "cpu", torch.bfloat16, enabled=bfloat16):
            for block in self.blocks:
                h = block(h, conditioning, cos, sin)
        shift, scale = self.head_modulation(conditioning)[:, None].chunk(2, dim=-1)
        return modulate(self.head_norm(h), shift, scale), self.calibration(conditioning)

    def compile_blocks(self) -> None:
        """Block by block: they share one graph, so the cost of compiling does not grow with depth."""
        for block in self.blocks:
            block.compile()
