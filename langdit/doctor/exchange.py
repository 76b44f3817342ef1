"""The exchange between workers, as a run makes it: among all of this machine's GPUs, or two CPU processes."""

import os
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, spawn

from langdit.errors import InputError
from langdit.training.distributed import DistributedContext, backend_for

_ELEMENTS = {"cpu": 2**22, "cuda": 2**26}
_PATIENCE = timedelta(seconds=60)


def _worker(rank: int, size: int, kind: str, folder: str) -> None:
    distributed = DistributedContext(rank, size, torch.device(kind, rank) if kind == "cuda" else torch.device(kind))
    if kind == "cuda":
        torch.cuda.set_device(distributed.device)
    dist.init_process_group(backend_for(kind), f"file://{folder}/group", _PATIENCE, world_size=size, rank=rank)
    pattern = (torch.arange(_ELEMENTS[kind], device=distributed.device) % 251).float()
    for _ in range(2):  # The first exchange also connects the workers.
        values, started = pattern * (rank + 1), time.perf_counter()
        (values,) = distributed.start_summing([values])()
        right, seconds = torch.equal(values, pattern * sum(range(size + 1))), time.perf_counter() - started
        if not right:
            raise ArithmeticError("the sum that came back is wrong")
    if distributed.gather(rank) != list(range(size)) or not distributed.any(rank == size - 1):
        raise ArithmeticError("the workers' messages came back wrong")
    if distributed.is_rank_zero:
        Path(folder, "bytes-a-second").write_text(str(values.nbytes / seconds))
    dist.destroy_process_group()


def exchange(device: torch.device) -> str:
    size = torch.cuda.device_count() if device.type == "cuda" else 2
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        try:
            spawn(_worker, (size, device.type, folder), size)
        except ProcessException as error:
            advice = " NCCL_DEBUG=INFO shows why, and NCCL_P2P_DISABLE=1 often helps." if device.type == "cuda" else ""
            raise InputError(
                f"{size} workers could not add up their gradients: {str(error).strip().splitlines()[-1]}.{advice} "
                "Until it passes, keep resources.workers at 1."
            ) from None
        rate = float(Path(folder, "bytes-a-second").read_text())
    if size == 1:
        return "NCCL starts. There is one GPU, so nothing was exchanged."
    return f"{size} workers add up their gradients exactly, at {rate / 1e9:.1f} GB/s. Other machines were not tried."
