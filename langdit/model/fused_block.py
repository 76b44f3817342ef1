"""A small modulated block as one operation with its gradients written out, for a CPU.

At such a size, the calls between operations cost more than the arithmetic. `Block.forward` is the reference.
Each piece computes its `out` when it is made. Its `backward` takes the gradient of that, which it may overwrite.
Shapes: B rows, L tokens, d width, H heads, k head width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from langdit.model.fused import gelu, linear, unit_rms

LAYER_NORM_EPSILON = 1e-5
_attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_attend_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Weights(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    out: Tensor
    ff_norm: Tensor
    up: Tensor
    up_bias: Tensor
    down: Tensor
    down_bias: Tensor
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None


class _RmsNorm:
    """Without a gain."""

    def __init__(self, x: Tensor) -> None:
        self.out, self._inverse = unit_rms(x)

    def backward(self, gradient: Tensor) -> Tensor:
        along = (gradient * self.out).sum(-1, keepdim=True)
        return gradient.addcmul_(self.out, along, value=-1 / self.out.shape[-1]).mul_(self._inverse)


class _LayerNorm:
    """Without a gain."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self.out, *self._moments = torch.native_layer_norm(x, x.shape[-1:], None, None, LAYER_NORM_EPSILON)

    def backward(self, gradient: Tensor) -> Tensor:
        arguments = gradient, self._x, self._x.shape[-1:], *self._moments, None, None, (True, False, False)
        of_x: Tensor = torch.ops.aten.native_layer_norm_backward.default(*arguments)[0]
        return of_x


class _Modulated:
    """Norm(h)·gain·(1 + scale) + shift, as [B·L, d]. Shift and scale are [B, 1, d]."""

    def __init__(self, h: Tensor, rms: bool, gain: Tensor, shift: Tensor, scale: Tensor) -> None:
        self._norm = _RmsNorm(h) if rms else _LayerNorm(h)
        self._gain, self._scale, self._factor = gain, scale, torch.addcmul(gain, gain, scale)
        self.out = torch.addcmul(shift, self._norm.out, self._factor).flatten(0, 1)

    def backward(self, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of h, gain, shift and scale."""
        gradient = gradient.view_as(self._norm.out)
        of_shift, of_factor = gradient.sum(1, keepdim=True), (gradient * self._norm.out).sum(1, keepdim=True)
        of_gain = torch.addcmul(of_factor, of_factor, self._scale).sum((0, 1))
        return self._norm.backward(gradient.mul_(self._factor)), of_gain, of_shift, of_factor * self._gain


class _Attention:
    """From [B·L, d] to the same. Queries and keys go together, as 2H heads."""

    def __init__(self, x: Tensor, weights: Weights, cos: Tensor, sin: Tensor) -> None:
        (length, _, head_width), width = cos.shape, x.shape[1]
        heads = width // head_width
        self._x, self._weights, self._by_head = x, weights, (-1, length, heads, head_width)
        both = linear(x, weights.qkv[: 2 * width]).view(-1, length, 2 * heads, head_width)
        values = linear(x, weights.qkv[2 * width :]).view(self._by_head).transpose(1, 2)
        self._norm = None
        if weights.query_norm is not None and weights.key_norm is not None:
            self._norm = _RmsNorm(both)
            self._gains = torch.stack([weights.query_norm] * heads + [weights.key_norm] * heads)
            both = self._norm.out * self._gains
        self._cos, self._sin = (table.expand(both.shape[1:]).contiguous() for table in (cos, sin))
        rotated = both.roll(head_width // 2, -1).mul_(self._sin).addcmul_(both, self._cos)
        self._inputs = *rotated.transpose(1, 2).chunk(2, 1), values
        self._attended = _attend(*self._inputs)
        self._mixed = self._attended[0].transpose(1, 2).reshape(-1, width)
        self.out = linear(self._mixed, weights.out)

    def backward(self, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, tuple[Tensor | None, ...]]:
        """Of x, `qkv`, `out` and the two norms' gains."""
        weights, (tokens, width), head_width = self._weights, self._x.shape, self._by_head[-1]
        of_mixed = (gradient @ weights.out).view(self._by_head).transpose(1, 2)
        found = _attend_backward(of_mixed, *self._inputs, *self._attended, 0.0, False)
        of_queries, of_keys, of_values = (each.transpose(1, 2) for each in found)
        of_rotated = torch.cat([of_queries, of_keys], 2)
        of_both = (of_rotated * self._sin).roll(head_width // 2, -1).addcmul_(of_rotated, self._cos)
        of_gains: tuple[Tensor | None, ...] = (None, None)
        if self._norm is not None:
            of_gains = (of_both * self._norm.out).view(tokens, -1).sum(0).view(2, -1, head_width).sum(1).unbind()
            of_both = self._norm.backward(of_both.mul_(self._gains))
        of_all = torch.cat([of_both.view(tokens, -1), of_values.reshape(tokens, width)], 1)
        return of_all @ weights.qkv, of_all.T @ self._x, gradient.T @ self._mixed, of_gains


class _FeedForward:
    def __init__(self, x: Tensor, weights: Weights) -> None:
        self._x, self._weights, self._raised = x, weights, linear(x, weights.up, weights.up_bias)
        self._active, self._share = gelu.forward(self._raised)
        self.out = linear(self._active, weights.down, weights.down_bias)

    def backward(self, gradient: Tensor) -> tuple[Tensor, ...]:
        """Of x, `up`, `up_bias`, `down` and `down_bias`."""
        (of_raised,) = gelu.backward(gradient @ self._weights.down, self._raised, self._share)
        of_up, of_down = of_raised.T @ self._x, gradient.T @ self._active
        return of_raised @ self._weights.up, of_up, of_raised.sum(0), of_down, gradient.sum(0)


class _Block:
    def __init__(self, rms: bool, h: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, weights: Weights) -> None:
        shift1, scale1, self._gate1, shift2, scale2, self._gate2 = modulation.view(len(h), 6, 1, -1).unbind(1)
        self._first = _Modulated(h, rms, weights.attention_norm, shift1, scale1)
        self._attention = _Attention(self._first.out, weights, cos, sin)
        h = torch.addcmul(h, self._gate1, self._attention.out.view_as(h))
        self._second = _Modulated(h, rms, weights.ff_norm, shift2, scale2)
        self._ff = _FeedForward(self._second.out, weights)
        self.out = torch.addcmul(h, self._gate2, self._ff.out.view_as(h))

    def backward(self, gradient: Tensor) -> tuple[Tensor, Tensor, Weights]:
        """Of h, the modulation and the weights. This one leaves its gradient as it is."""
        of_gate2 = (gradient * self._ff.out.view_as(gradient)).sum(1, keepdim=True)
        of_x, of_up, of_up_bias, of_down, of_down_bias = self._ff.backward((gradient * self._gate2).flatten(0, 1))
        of_h, of_ff_norm, of_shift2, of_scale2 = self._second.backward(of_x)
        gradient = of_h.add_(gradient)
        of_gate1 = (gradient * self._attention.out.view_as(gradient)).sum(1, keepdim=True)
        of_x, of_qkv, of_out, of_gains = self._attention.backward((gradient * self._gate1).flatten(0, 1))
        of_h, of_norm, of_shift1, of_scale1 = self._first.backward(of_x)
        of_modulation = torch.cat([of_shift1, of_scale1, of_gate1, of_shift2, of_scale2, of_gate2], 1).flatten(1)
        of_weights = Weights(of_norm, of_qkv, of_out, of_ff_norm, of_up, of_up_bias, of_down, of_down_bias, *of_gains)
        return of_h.add_(gradient), of_modulation, of_weights


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rms: bool, h: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, *weights: Any) -> Tensor:
        ctx.block = block = _Block(rms, h, modulation, cos, sin, Weights(*weights))
        return block.out.detach()  # Or the graph would hold its own output, and never be freed.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        of_h, of_modulation, of_weights = ctx.block.backward(incoming[0])
        del ctx.block
        return None, of_h, of_modulation, None, None, *of_weights


def whole_block(rms: bool, h: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor, weights: Weights) -> Tensor:
    """h: [B, L, d]. modulation: [B, 6d]. cos and sin: [L, 1, k]."""
    if not torch.is_grad_enabled():
        return _Block(rms, h, modulation, cos, sin, weights).out
    apply: Callable[..., Tensor] = _Function.apply
    return apply(rms, h, modulation, cos, sin, *weights)
