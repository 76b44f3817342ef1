"""Counts a module's parameters and FLOPs."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def count_parameters(module: nn.Module) -> int:
    """Returns the number of values in the module's parameters, trained or not."""
    return sum(parameter.numel() for parameter in module.parameters())


def count_flops(action: Callable[[], object]) -> int:
    """Runs `action` and returns the FLOPs of its matrix products.

    Fused attention and compiled kernels are turned off, since the counter cannot see inside them.
    """
    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.compiler.set_stance("force_eager"),
        FlopCounterMode(display=False) as counter,
    ):
        action()
    return int(counter.get_total_flops())
