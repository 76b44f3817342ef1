"""Choosing a micro-batch that fits, and recognising one that did not."""

import torch

from langdit.model.blocked import BLOCK_ELEMENTS

_CPU_ACTIVATION_BYTES = 2 * 2**30
_USABLE_SHARE = 0.85
_BYTES_PER_PARAMETER = 36
"""Weights, average, two moments, gradient and its exchange buffer, and the vocabulary's working copies."""
_BYTES_PER_BLOCK_ELEMENT = 10


def needed_bytes(device: torch.device, share: float, activation_bytes: int, parameters: int) -> int:
    block = BLOCK_ELEMENTS["cuda" if device.type == "cuda" else "cpu"]
    return activation_bytes + _BYTES_PER_PARAMETER * parameters + _BYTES_PER_BLOCK_ELEMENT * block


def fitting_micro_batch(
    device: torch.device, share: float, row_bytes: int, parameters: int, cpu_room: float = _CPU_ACTIVATION_BYTES
) -> int:
    """A power of two. It comes from a formula and not from trying, so that it is the same every time."""
    room = cpu_room
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory * share * _USABLE_SHARE
        room = memory - _BYTES_PER_PARAMETER * parameters - _BYTES_PER_BLOCK_ELEMENT * BLOCK_ELEMENTS["cuda"]
    return 1 << (max(int(room // row_bytes), 1).bit_length() - 1)


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)
