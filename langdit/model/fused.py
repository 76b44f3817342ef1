"""GELU and RMSNorm with their gradients written out, since torch's own take more or slower steps on a CPU.

Each falls back to torch's own on other devices, in other precisions, under the compiler, and for higher derivatives.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

RMS_EPSILON = 1e-6
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR

Tensors = tuple[Tensor, ...]


class Fused(ABC):
    """A function of x and of a layer's parameters, with its own forward and backward pass for float32 on a CPU."""

    @abstractmethod
    def plain(self, x: Tensor, *parameters: Tensor) -> Tensor:
        """Applies torch's own function."""

    @abstractmethod
    def is_patched(self) -> bool:
        """Whether a plugin has replaced torch's own function, which must then be the one that runs."""

    @abstractmethod
    def forward(self, x: Tensor, *parameters: Tensor) -> Tensors:
        """Returns the result, and then what `backward` needs besides the inputs."""

    @abstractmethod
    def backward(self, incoming: Tensor, *saved: Tensor) -> Tensors:
        """Returns each input's gradient. `saved` holds the inputs, and then the rest of what `forward` returned."""

    def __call__(self, x: Tensor, *parameters: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not _is_cpu_float32(x, *parameters) or self.is_patched():
            return self.plain(x, *parameters)
        if not torch.is_grad_enabled():
            return self.forward(x, *parameters)[0]
        apply: Callable[..., Tensor] = _Function.apply
        # torch refuses it under torch.func and for forward derivatives, and has no public way to ask beforehand.
        with suppress(RuntimeError):
            return apply(self, x, *parameters)
        return self.plain(x, *parameters)


def _is_cpu_float32(*tensors: Tensor) -> bool:
    return all(each.is_cpu and each.dtype == torch.float32 for each in tensors) and not torch.is_autocast_enabled("cpu")


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Fused, *inputs: Tensor) -> Tensor:
        result, *kept = operation.forward(*inputs)
        ctx.operation = operation
        ctx.input_count = len(inputs)
        ctx.save_for_backward(*inputs, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, *ctx.operation.backward(incoming[0], *ctx.saved_tensors)
        pull_back = torch.func.vjp(ctx.operation.plain, *ctx.saved_tensors[: ctx.input_count])[1]
        return None, *pull_back(incoming[0])


class _Gelu(Fused):
    """x·s with s = sigmoid(u) and u = ax + bx³, which is the tanh form. Its slope is s + (1 − s)·s·x·u′."""

    def plain(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def is_patched(self) -> bool:
        return not isinstance(functional.gelu, BuiltinFunctionType)

    def forward(self, x: Tensor, *parameters: Tensor) -> Tensors:
        share = torch.addcmul(x.new_full((), _GELU_LINEAR), x, x, value=_GELU_CUBIC).mul_(x).sigmoid_()
        return x * share, share

    def backward(self, incoming: Tensor, *saved: Tensor) -> Tensors:
        x, share = saved
        slope = torch.addcmul(x.new_full((), _GELU_LINEAR), x, x, value=3 * _GELU_CUBIC).mul_(x).mul_(share)
        slope.addcmul_(slope, share, value=-1).add_(share)
        return (slope.mul_(incoming),)


class _RmsNorm(Fused):
    """n·w with n = x·r and r = 1/√(mean x² + ε). The gradient of x is r·(g·w − n·mean(g·w·n))."""

    def plain(self, x: Tensor, *parameters: Tensor) -> Tensor:
        (weight,) = parameters
        return functional.rms_norm(x, weight.shape, weight, RMS_EPSILON)

    def is_patched(self) -> bool:
        return getattr(functional.rms_norm, "__globals__", None) is not vars(functional)

    def forward(self, x: Tensor, *parameters: Tensor) -> Tensors:
        (weight,) = parameters
        x = x.contiguous()  # Queries and keys have gaps, over which broadcasting is slow.
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse = torch.addcmul(x.new_full((), RMS_EPSILON), length, length, value=1 / x.shape[-1]).rsqrt_()
        normed = x * inverse
        return normed * weight, normed, inverse

    def backward(self, incoming: Tensor, *saved: Tensor) -> Tensors:
        _, weight, normed, inverse = saved
        width = normed.shape[-1]
        aligned = (incoming * normed).reshape(-1, width)
        along = aligned.mv(weight).view_as(inverse)
        return (incoming * weight).addcmul_(normed, along, value=-1 / width).mul_(inverse), aligned.sum(0)


gelu = _Gelu()
"""`gelu(x)` applies GELU's tanh approximation."""
rms_normed = _RmsNorm()
"""`rms_normed(x, weight)` applies RMSNorm over the last dimension."""
