"""Operations whose gradients are written out, for a CPU. There torch's own take more or slower steps.

Each has a plain form. That is the reference, and it serves other devices and precisions, the compiler, counters and
higher derivatives.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from langdit.model.products import gains_from_onednn, onednn_product
from langdit.model.recording import recording_for

RMS_EPSILON = 1e-6
_LEAST_LINEAR_MULTIPLICATIONS = 2**23
"""Below it, the calls from Python cost what oneDNN saves."""
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR

Tensors = tuple[Tensor, ...]
enabled = ContextVar("fused", default=True)
"""The benchmark's plain path turns it off."""


class Fused(ABC):
    """A function of x and of a layer's parameters."""

    @abstractmethod
    def plain(self, x: Tensor, *others: Tensor) -> Tensor: ...

    @abstractmethod
    def forward(self, x: Tensor, *others: Tensor) -> Tensors:
        """The result, then what `backward` needs besides the inputs."""

    @abstractmethod
    def backward(self, incoming: Tensor, *inputs_and_kept: Tensor) -> tuple[Tensor | None, ...]: ...

    @abstractmethod
    def suits(self, x: Tensor, *others: Tensor) -> bool:
        """Never if a plugin has patched the function that this stands for."""

    def __call__(self, x: Tensor, *others: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not (self.suits(x, *others) and is_ordinary(x)):
            return self.plain(x, *others)
        apply: Callable[..., Tensor] = _Function.apply
        return apply(self, x, *others) if torch.is_grad_enabled() else self.forward(x, *others)[0]


def is_ordinary(x: Tensor) -> bool:
    """Whether nothing but a backward pass in float32 on a CPU can be asked of it."""
    return (
        enabled.get()
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and (recording_for.get() is not None or not torch._C._len_torch_dispatch_stack())
        and forward_ad._current_level < 0
    )


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Fused, *inputs: Tensor) -> Tensor:
        result, *kept = operation.forward(*inputs)
        ctx.operation, ctx.inputs = operation, len(inputs)
        ctx.save_for_backward(*inputs, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, *ctx.operation.backward(incoming[0], *ctx.saved_tensors)
        pull_back = torch.func.vjp(ctx.operation.plain, *ctx.saved_tensors[: ctx.inputs])[1]
        return None, *pull_back(incoming[0])


class _Gelu(Fused):
    """x·s with s = sigmoid(u) and u = ax + bx³, which is the tanh form. Its slope is s + s(1 − s)·x·u′."""

    def suits(self, x: Tensor, *others: Tensor) -> bool:
        return isinstance(functional.gelu, BuiltinFunctionType)

    def plain(self, x: Tensor, *others: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def forward(self, x: Tensor, *others: Tensor) -> Tensors:
        share = torch.addcmul(x.new_full((), _GELU_LINEAR), x, x, value=_GELU_CUBIC).mul_(x).sigmoid_()
        return x * share, share

    def backward(self, incoming: Tensor, *inputs_and_kept: Tensor) -> Tensors:
        x, share = inputs_and_kept
        stretch = torch.addcmul(x.new_full((), _GELU_LINEAR), x, x, value=3 * _GELU_CUBIC).mul_(x)
        return (torch.ops.aten.sigmoid_backward.default(stretch, share).add_(share).mul_(incoming),)


class _RmsNorm(Fused):
    """n·w with n = x·r and r = 1/√(mean x² + ε). The gradient of x is r·(g·w − n·mean(g·w·n))."""

    def suits(self, x: Tensor, *others: Tensor) -> bool:
        return others[0].dtype == x.dtype and getattr(functional.rms_norm, "__globals__", None) is vars(functional)

    def plain(self, x: Tensor, *others: Tensor) -> Tensor:
        return functional.rms_norm(x, others[0].shape, others[0], RMS_EPSILON)

    def forward(self, x: Tensor, *others: Tensor) -> Tensors:
        x = x.contiguous()  # Queries and keys have gaps, over which broadcasting is slow.
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse = torch.addcmul(x.new_full((), RMS_EPSILON), length, length, value=1 / x.shape[-1]).rsqrt_()
        normed = x * inverse
        return normed * others[0], normed, inverse

    def backward(self, incoming: Tensor, *inputs_and_kept: Tensor) -> Tensors:
        _, weight, normed, inverse = inputs_and_kept
        width = normed.shape[-1]
        aligned = (incoming * normed).reshape(-1, width)
        along = aligned.mv(weight).view_as(inverse)
        return (incoming * weight).addcmul_(normed, along, value=-1 / width).mul_(inverse), aligned.sum(0)


class _Linear(Fused):
    """x·Wᵀ, plus a bias if one is given, with all three products by oneDNN."""

    def suits(self, x: Tensor, *others: Tensor) -> bool:
        if recording_for.get() == "compiler":  # It takes oneDNN's product only with a constant weight.
            return False
        rows = len(others[0])
        large = x.numel() * rows >= _LEAST_LINEAR_MULTIPLICATIONS
        return large and gains_from_onednn(x, others[0], rows) and isinstance(functional.linear, BuiltinFunctionType)

    def plain(self, x: Tensor, *others: Tensor) -> Tensor:
        return functional.linear(x, *others)

    def forward(self, x: Tensor, *others: Tensor) -> Tensors:
        # Detached, it is no view, so a plugin may still change it in place.
        return (onednn_product(x, others[0].T, *others[1:]).detach(),)

    def backward(self, incoming: Tensor, *inputs_and_kept: Tensor) -> Tensors:
        x, weight, *bias = inputs_and_kept
        outputs, inputs = incoming.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        # The left operand is copied to be transposed, so it is the narrower one.
        narrows = len(weight) <= x.shape[-1]
        of_weight = onednn_product(outputs.T, inputs) if narrows else onednn_product(inputs.T, outputs).T
        return onednn_product(incoming, weight), of_weight, *(outputs.sum(0) for _ in bias)


gelu, rms_normed, linear = _Gelu(), _RmsNorm(), _Linear()
