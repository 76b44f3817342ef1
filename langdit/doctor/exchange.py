"""Checks the gradient exchange as a run makes it: among all of this machine's GPUs, or two CPU processes."""

import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta

import torch
import torch.distributed as dist

from langdit.errors import InputError
from langdit.processes import Parent, Subprocess, SubprocessDiedError
from langdit.training.distributed import DistributedContext, backend_for

_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}
_TIMEOUT = timedelta(seconds=60)
_POLL_SECONDS = 0.1


def _worker(parent: Parent, rank: int, size: int, device_type: str, folder: str) -> float:
    """Gives the bytes a second that it exchanged."""
    device = torch.device(device_type)
    if device_type == "cuda":
        device = torch.device(device_type, rank)
        torch.cuda.set_device(device)
    distributed = DistributedContext(rank, size, device)
    dist.init_process_group(backend_for(device_type), f"file://{folder}/group", _TIMEOUT, world_size=size, rank=rank)
    pattern = (torch.arange(_ELEMENTS[device_type], device=device) % 251).float()
    for _ in range(2):  # The first exchange also connects the workers.
        values = pattern * (rank + 1)
        started = time.perf_counter()
        (values,) = distributed.all_reduce([values])
        if not torch.equal(values, pattern * sum(range(size + 1))):
            raise ArithmeticError("the sum that came back is wrong")
        seconds = time.perf_counter() - started
    if distributed.gather(rank) != list(range(size)) or not distributed.any(rank == size - 1):
        raise ArithmeticError("the workers' messages came back wrong")
    dist.destroy_process_group()
    return values.nbytes / seconds


def _results(workers: Sequence[Subprocess[float]]) -> list[float]:
    """Raises the first error of any worker, since the others may be waiting for that one."""
    results = []
    waiting = deque(workers)
    while waiting:
        if waiting[0].has_answered(_POLL_SECONDS):
            results.append(waiting.popleft().result())
        else:
            waiting.rotate()
    return results


def _cause(error: Exception) -> str:
    if isinstance(error, SubprocessDiedError):
        return f"a worker died with code {error.exit_code}"
    return f"{type(error).__name__}: {error}".strip().splitlines()[-1]


def exchange(device: torch.device) -> str:
    """Checks that workers on this machine sum their gradients exactly, and says how fast."""
    size = torch.cuda.device_count() if device.type == "cuda" else 2
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        workers = [running.enter_context(Subprocess(_worker, rank, size, device.type, folder)) for rank in range(size)]
        try:
            rate = min(_results(workers))
        except Exception as error:
            advice = " NCCL_DEBUG=INFO shows why, and NCCL_P2P_DISABLE=1 often helps." if device.type == "cuda" else ""
            raise InputError(
                f"{size} workers could not add up their gradients: {_cause(error)}.{advice} "
                "Until it passes, keep resources.workers at 1."
            ) from None
    if size == 1:
        return "NCCL starts. There is one GPU, so nothing was exchanged."
    return f"{size} workers add up their gradients exactly, at {rate / 1e9:.1f} GB/s. Other machines were not tried."
