"""Memory on a CPU, where the first write to a fresh page costs more than the arithmetic."""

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

from langdit.model.recording import recording_for

_LARGE_ELEMENTS = 2**22
_Spare = defaultdict[int, list[NDArray[np.float32]]]
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_pages() -> None:
    """glibc would hand a step's activations back to the system, and ask for them again. Large buffers still go back."""
    if platform.libc_ver()[0] == "glibc":
        for setting, mebibytes in ((_M_MMAP_THRESHOLD, 32), (_M_TOP_PAD, 64), (_M_TRIM_THRESHOLD, 1024)):
            ctypes.CDLL(None).mallopt(setting, mebibytes * 2**20)


class Recycler:
    """Keeps the large buffers that one training step frees for the next. What that step leaves unused is let go."""

    def __init__(self) -> None:
        self._older: _Spare = defaultdict(list)
        self._freed: _Spare = defaultdict(list)

    @contextmanager
    def step(self) -> Iterator[None]:
        self._older, self._freed = self._freed, defaultdict(list)
        token = _recycler.set(self)
        try:
            yield
        finally:
            _recycler.reset(token)
            self._older.clear()

    def release(self) -> None:
        self._freed.clear()

    def take(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        size = math.prod(shape)
        spare = self._freed[size] or self._older[size]
        memory = spare.pop() if spare else np.empty(size, np.float32)
        # A tensor's storage owns this view, so it ends only when no tensor uses the memory.
        lent = memory.reshape(shape)
        weakref.finalize(lent, lambda: self._freed[size].append(memory))
        return lent


_recycler: ContextVar[Recycler | None] = ContextVar("recycler", default=None)


def is_large(like: Tensor, *shape: int) -> bool:
    return math.prod(shape) >= _LARGE_ELEMENTS and like.is_cpu and like.dtype == torch.float32


def large_empty(like: Tensor, *shape: int) -> Tensor:
    """NumPy asks Linux for huge pages and torch does not, which costs it a page fault for every 4 KiB of a buffer."""
    if not is_large(like, *shape) or recording_for.get():
        return like.new_empty(shape)
    recycler = _recycler.get()
    return torch.from_numpy(recycler.take(shape) if recycler else np.empty(shape, np.float32))
