"""The Transformer that every formulation shares."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from langdit.config.settings import RunSpec
from langdit.model import calibration, gates, layers
from langdit.model.arrangement import Stack, block_order, build_layers, changed_order
from langdit.model.assembly import build_part
from langdit.model.cache import KeyValueCache, takes_cache
from langdit.model.counting import count_flops
from langdit.model.layers import NoiseEmbedding, ZeroLinear, modulate, rotary_tables
from langdit.model.randomness import named

BUILT_IN_MODULES = (calibration, gates, layers)
"""Where the network's built-in parts are. Importing a module runs its `@implements`, which binds their code."""
_MAX_COMPILED_SHAPES = 64
"""A run has about a dozen, with its evaluations. By default torch stops compiling at eight."""


def _call(block: nn.Module, *arguments: Tensor | None) -> Tensor:
    h: Tensor = block(*arguments)
    return h


@cache
def _compiled_call() -> Callable[..., Tensor]:
    """It holds no block. `Module.compile` makes a reference cycle, in which a dropped model's weights would linger."""
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _MAX_COMPILED_SHAPES)
    return torch.compile(_call, dynamic=False)


class Network(nn.Module):
    """The blocks and the head. It has layers for a noise level, and for a shortcut, only if the formulation has those.

    `blocks` has a module for each layer, in the order in which `model.network` runs them. Layers that run the same
    block share its parameters.

    Args:
        spec: The run's settings.

    Example:
        self.network = plugins.Network(spec)
        hidden, _ = self.network(self.embedding(tokens))
    """

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        model = spec.model
        self._traits = spec.traits
        self._head_width = model.width // model.heads
        self._is_compiled = False
        if self._traits.conditioned:
            self.noise_embedding = named("noise_embedding", NoiseEmbedding, model.conditioning)
        self._settings = model
        self._arrangement_name = spec.parts["network"].name
        self._order = block_order(spec)
        self.blocks = build_layers(spec, self._order)
        self.arrangement = build_part("network", spec, "arrangement")
        self.head_norm = build_part("norm", spec, "head_norm")
        if self._traits.conditioned:
            self.head_modulation = ZeroLinear(model.conditioning, 2 * model.width)
        self.head = ZeroLinear(model.width, model.vocab_rows)
        if self._traits.gaussian:
            self.calibration = build_part("calibration", spec, "calibration")
            self.gate = build_part("gate", spec, "gate")

    def forward(
        self, h: Tensor, gamma: Tensor | None = None, bfloat16: bool = False, cache: KeyValueCache | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the head's input [B, L, d] and the shortcut's multiplier [B], from h [B, L, d] and the level [B].

        The head itself is applied by a `Vocabulary`. With a cache, h is the one token that comes next.
        """
        conditioning = self.noise_embedding(gamma) if self._traits.conditioned else None
        h = self._run_layers(h, conditioning, bfloat16, cache)
        if cache is not None:
            cache.position += 1
        if conditioning is None:
            return self.head_norm(h), h.new_ones(len(h))
        shift, scale = self.head_modulation(conditioning)[:, None].chunk(2, dim=-1)
        hidden = modulate(self.head_norm(h), shift, scale)
        gain = self.calibration(conditioning) if self._traits.gaussian else h.new_ones(len(h))
        return hidden, gain

    def _run_layers(
        self, h: Tensor, conditioning: Tensor | None, bfloat16: bool, cache: KeyValueCache | None
    ) -> Tensor:
        """Runs the arrangement, and gives each of its calls of a block to the next layer."""
        count = self._settings.depth
        order = self._order
        if isinstance(self.arrangement, Stack):  # A formulation or a probe may have added or removed blocks.
            count = len(self.blocks)
            order = list(range(count))
        waiting = zip(order, self.blocks, strict=True)
        call = _compiled_call() if self._is_compiled else _call
        dtype = h.dtype

        def run(index: int, h: Tensor, conditioning: Tensor | None) -> Tensor:
            expected, layer = next(waiting, (None, None))
            if layer is None or index != expected:
                raise changed_order(self._arrangement_name, order)
            length = h.shape[1] if cache is None else cache.length
            cos, sin = rotary_tables(length, self._head_width, h.device, dtype)
            # Only around the block, so that the arrangement's own layers keep the residual stream in float32.
            with torch.autocast("cuda" if h.is_cuda else "cpu", torch.bfloat16, enabled=bfloat16):
                if cache is None:
                    return call(layer, h, conditioning, cos, sin)
                # Not compiled, since the compiler would start again at every position.
                here = slice(cache.position, cache.position + 1)
                cached: Tensor = layer(h, conditioning, cos[here], sin[here], cache=cache)
                return cached

        arranged: Tensor = self.arrangement(h, conditioning, [partial(run, index) for index in range(count)])
        if next(waiting, None) is not None:
            raise changed_order(self._arrangement_name, order)
        return arranged

    def skipped_backward_flops(self, length: int) -> float:
        """Counts the FLOPs a token by which the layers' backward pass is less than twice their forward pass.

        An arrangement saves them where it runs a block without a gradient.
        """
        weight = self.head.weight
        h = weight.new_ones(1, length, self._settings.width, requires_grad=True)
        conditioning = weight.new_ones(1, self._settings.conditioning, requires_grad=True)
        run = partial(self._run_layers, h, conditioning if self._traits.conditioned else None, False, None)
        return (3 * count_flops(run) - count_flops(lambda: run().sum().backward())) / length

    @property
    def takes_cache(self) -> bool:
        """Whether every block, and the attention in it, accepts a key-value cache."""
        attentions = [module for name, module in self.blocks.named_modules() if name.endswith(".attention")]
        return all(map(takes_cache, [*self.blocks, *attentions]))

    def matrices(self) -> list[Tensor]:
        """Returns the weights of the blocks' and the arrangement's linear layers, but not of modulations and norms."""
        return [
            module.weight
            for name, module in (*self.blocks.named_modules(), *self.arrangement.named_modules())
            if isinstance(module, nn.Linear) and "modulation" not in name and "norm" not in name
        ]

    def compile_blocks(self) -> None:
        """Compiles each block. They share one graph, so the cost of compiling does not grow with depth.

        Each shape gets kernels of its own, which then do not depend on what the process has run before.
        """
        self._is_compiled = True
