"""Choosing a micro-batch that fits, and recognising one that did not."""

import torch

from langdit.model.blocked import block_bytes

_CPU_ACTIVATION_BYTES = 2 * 2**30
_USABLE_SHARE = 0.85
_BYTES_PER_PARAMETER = 36
"""Weights, average, two moments, gradient and its exchange buffer, and the vocabulary's working copies."""


def needed_bytes(device: torch.device, share: float, activation_bytes: int, parameters: int) -> int:
    return activation_bytes + _BYTES_PER_PARAMETER * parameters + block_bytes(device, share)


def usable_gpu_bytes(device: torch.device, share: float) -> float:
    return float(torch.cuda.get_device_properties(device).total_memory * share * _USABLE_SHARE)


def fitting_micro_batch(
    device: torch.device, share: float, row_bytes: int, parameters: int, cpu_room: float = _CPU_ACTIVATION_BYTES
) -> int:
    """A power of two. It comes from a formula and not from trying, so that it is the same every time."""
    room = cpu_room
    if device.type == "cuda":
        room = usable_gpu_bytes(device, share) - needed_bytes(device, share, 0, parameters)
    return 1 << (max(int(room // row_bytes), 1).bit_length() - 1)


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)
