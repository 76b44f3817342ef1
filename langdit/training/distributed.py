"""The workers of one run, and what they do together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from langdit.errors import InputError

T = TypeVar("T")


def usable_device(name: str) -> torch.device:
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise InputError(f"the device '{name}' is not known. Use cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"the device is {name}, but this machine has {torch.cuda.device_count()} GPU(s). Use cpu.")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


def backend_for(kind: str) -> str:
    """Flags and gathered objects go over the CPU, so that they never wait for a GPU."""
    return "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo"


@dataclass(frozen=True)
class DistributedContext:
    """One worker's view. With more than one, torch's default process group must be set up."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    @property
    def is_rank_zero(self) -> bool:
        """The leader alone writes to the run's folder."""
        return self.rank == 0

    def share(self, count: int) -> range:
        """This worker's part of `count` items."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def start_summing(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts one exchange of a copy of them, in the background. What it gives waits for the sums."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        exchange = distributed.all_reduce(flat, async_op=True)
        pieces = flat.split([tensor.numel() for tensor in tensors])
        sums = [(piece.view_as(tensor), tensor.dtype) for piece, tensor in zip(pieces, tensors, strict=True)]

        def wait() -> list[Tensor]:
            exchange.wait()
            return [piece.to(dtype) for piece, dtype in sums]

        return wait

    def all_reduce(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each tensor summed over the workers, in one exchange."""
        return self.start_summing(tensors)() if self.size > 1 and tensors else tensors

    def any(self, flag: bool) -> bool:
        """Whether any worker says so. It goes over the CPU, so a GPU is never waited for."""
        return bool(self.all_reduce([torch.tensor([int(flag)])])[0]) if self.size > 1 else flag

    def gather(self, value: T) -> list[T]:
        """Every worker's value, in order of rank. All wait for each other here."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        return self.gather(value)[0]
