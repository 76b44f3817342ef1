"""Reuses memory on a CPU, where the first write to a fresh page costs more than the arithmetic."""

import ctypes
import math
import platform
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LARGE_ELEMENTS = 2**22
_Spare = defaultdict[int, list[NDArray[np.float32]]]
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
        self._older: _Spare = defaultdict(list)
        self._freed: _Spare = defaultdict(list)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Makes `large_empty` take from this pool for the length of one step."""
        self._older = self._freed
        self._freed = defaultdict(list)
        token = _pool.set(self)
        try:
            yield
        finally:
            _pool.reset(token)
            self._older.clear()

    def release(self) -> None:
        """Frees the buffers that were kept for the next step."""
        self._freed.clear()

    def take(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Lends an array, which returns to the pool when nothing refers to it any more."""
        size = math.prod(shape)
        spare = self._freed[size] or self._older[size]
        memory = spare.pop() if spare else np.empty(size, np.float32)
        # A tensor's storage owns this view, so it ends only when no tensor uses the memory.
        lent = memory.reshape(shape)
        weakref.finalize(lent, lambda: self._freed[size].append(memory))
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
