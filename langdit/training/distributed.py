"""The workers of one run, and their collective operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed

from langdit.errors import InputError

T = TypeVar("T")


def usable_device(name: str) -> torch.device:
    """Parses `cpu`, `cuda` or `cuda:N`, and raises InputError unless this machine has that device."""
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise InputError(f"the device '{name}' is not known. Use cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"the device is {name}, but this machine has {torch.cuda.device_count()} GPU(s). Use cpu.")
    return torch.device(kind, int(index or 0))


def backend_for(kind: str) -> str:
    """Returns the backend for `cpu` or `cuda`. Flags and objects go over the CPU, so they never wait for a GPU."""
    return "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo"


@dataclass(frozen=True)
class DistributedContext:
    """One worker's rank and device among a run's workers. Several need torch's default process group."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the one worker that writes to the run's folder."""
        return self.rank == 0

    def share(self, count: int) -> range:
        """Returns this worker's part of `count` items."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def all_reduce(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns each tensor summed over the workers, in one exchange."""
        if self.size == 1 or not tensors:
            return tensors
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        pieces = flat.split([tensor.numel() for tensor in tensors])
        return [piece.view_as(tensor).to(tensor.dtype) for piece, tensor in zip(pieces, tensors, strict=True)]

    def any(self, flag: bool) -> bool:
        """Whether the flag is true on any worker. It goes over the CPU, so a GPU is never waited for."""
        if self.size == 1:
            return flag
        (count,) = self.all_reduce([torch.tensor([int(flag)])])
        return bool(count)

    def gather(self, value: T) -> list[T]:
        """Returns every worker's value, in order of rank. All wait for each other here."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value on every worker."""
        return self.gather(value)[0]

    def on_rank_zero(self, function: Callable[[], T]) -> T:
        """Calls the function on rank 0 alone, and returns its result on every worker."""
        result = function() if self.is_rank_zero else None
        return cast(T, self.broadcast(result))

    def barrier(self) -> None:
        """Waits until every worker has come here."""
        self.gather(None)
