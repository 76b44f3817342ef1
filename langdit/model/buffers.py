"""Reuses memory on a CPU, where the first write to a fresh page costs more than the arithmetic."""

import ctypes
import math
import platform
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LARGE_ELEMENTS = 2**22
# The parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


def keep_freed_pages() -> None:
    """Tells glibc to keep a step's freed activations for the next step. Large buffers still go back to the system."""
    if platform.libc_ver()[0] == "glibc":
        for setting, mebibytes in ((_M_MMAP_THRESHOLD, 32), (_M_TOP_PAD, 64), (_M_TRIM_THRESHOLD, 1024)):
            ctypes.CDLL(None).mallopt(setting, mebibytes * 2**20)


class BufferPool:
    """Keeps the large buffers that one training step frees for the next, and drops those that it leaves unused."""

    def __init__(self) -> None:
        self._spare: dict[int, NDArray[np.float32]] = {}
        self._used: set[int] = set()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Makes `large_empty` take from this pool for the length of one step."""
        self._used.clear()
        token = _pool.set(self)
        try:
            yield
        finally:
            _pool.reset(token)
            for unused in self._spare.keys() - self._used:
                del self._spare[unused]

    def release(self) -> None:
        """Frees the buffers that were kept for the next step."""
        self._spare.clear()

    def take(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Lends the smallest spare array that is large enough. It comes back when nothing refers to it any more."""
        size = math.prod(shape)
        fitting = [spare for spare in list(self._spare.values()) if len(spare) >= size]
        memory = self._spare.pop(id(min(fitting, key=len))) if fitting else np.empty(size, np.float32)
        self._used.add(id(memory))
        # A tensor's storage owns this view, so it ends only when no tensor uses the memory.
        lent = memory[:size].reshape(shape)
        weakref.finalize(lent, self._spare.__setitem__, id(memory), memory)
        return lent


_pool: ContextVar[BufferPool | None] = ContextVar("buffer_pool", default=None)


def is_large(like: Tensor, *shape: int) -> bool:
    """Whether a tensor of this shape, on `like`'s device and in its dtype, gets special memory from `large_empty`."""
    return math.prod(shape) >= _LARGE_ELEMENTS and like.is_cpu and like.dtype == torch.float32


def large_empty(like: Tensor, *shape: int) -> Tensor:
    """Returns `like.new_empty(shape)`, from NumPy's memory if it is large.

    NumPy asks Linux for huge pages. torch does not, which costs it a page fault for every 4 KiB.
    """
    if not is_large(like, *shape):
        return like.new_empty(shape)
    pool = _pool.get()
    return torch.from_numpy(pool.take(shape) if pool else np.empty(shape, np.float32))
