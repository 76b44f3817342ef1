"""Randomness keyed by position, so that variants share their luck and no generator state is ever saved."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from langdit.values import key

T = TypeVar("T")
_initial_seed: ContextVar[int] = ContextVar("initial_seed", default=0)


@contextmanager
def seeded(device: torch.device, *parts: object) -> Iterator[None]:
    """Seeds torch's global generator from `parts` inside the context, for dropout and initialisers."""
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index or 0]
    before = generator.get_state()
    generator.manual_seed(key(*parts))
    try:
        yield
    finally:
        generator.set_state(before)


def named(name: str, make: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Builds a layer whose starting values depend on the seed and `name` alone, not on what was built before it.

    Args:
        name: A name that no other layer of the model has.
        make: A class or function, which is called with the remaining arguments.

    Example:
        self.up = plugins.named("up", nn.Linear, 16, spec.model.width, bias=False)
    """
    with seeded(torch.device("cpu"), _initial_seed.get(), "weights", name):
        return make(*arguments, **options)


@contextmanager
def initial_seed(seed: int) -> Iterator[None]:
    """Sets the seed that `named` uses inside the context."""
    token = _initial_seed.set(seed)
    try:
        yield
    finally:
        _initial_seed.reset(token)


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Returns the array as a tensor on the device. The host does not wait for the copy to a GPU.

    Args:
        array: A NumPy array.
        device: Where the tensor goes.

    Example:
        uniform = plugins.to_device(draws.precise_uniform("token", length), self.device)
    """
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass(frozen=True)
class Draws:
    """The random numbers of some rows. Each is a function of (seed, purpose, step, the row's global index).

    So workers and micro-batches do not change them. A `purpose` is any word that sets one use apart from the others.

    Args:
        seed: The run's or the evaluation's seed.
        step: The training step, or the sampler's call.
        rows: Each row's index in the global batch.
        device: Where the tensors go.

    Example:
        noise = draws.normal("noise", length, width)  # [rows, length, width]
    """

    seed: int
    step: int
    rows: Sequence[int]
    device: torch.device

    def at(self, step: int) -> "Draws":
        """Returns the same rows' draws at another step, or another call of a sampler."""
        return replace(self, step=step)

    def subset(self, positions: Sequence[int]) -> "Draws":
        """Returns the draws of the rows at these positions."""
        return replace(self, rows=[self.rows[position] for position in positions])

    def shared(self, purpose: str) -> np.random.Generator:
        """Returns a generator that gives the same numbers for every row of the step, on every worker."""
        return np.random.Generator(np.random.Philox(key=key(self.seed, purpose, self.step)))

    def stratified(self, purpose: str, size: int) -> NDArray[np.float64]:
        """Draws [rows] from [0, 1): one stratum for each row of a global batch of `size`, dealt out at random."""
        source = self.shared(purpose)
        return ((source.permutation(size) + source.random(size)) / size)[self.rows]

    def normal(self, purpose: str, *shape: int) -> Tensor:
        """Draws [rows, *shape] from N(0, 1)."""
        return self._draw(purpose, shape, normal=True)

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """Draws [rows, *shape] from [0, 1)."""
        return self._draw(purpose, shape, normal=False)

    def precise_uniform(self, purpose: str, *shape: int) -> NDArray[np.float64]:
        """Draws [rows, *shape] from [0, 1) in float64, on the host, so that choosing by them waits for no device."""
        return self._on_host(purpose, shape, np.float64, normal=False)

    def _draw(self, purpose: str, shape: tuple[int, ...], *, normal: bool) -> Tensor:
        if self.device.type == "meta":  # Counting needs no values, and a one-hot state's would take gigabytes.
            return torch.empty((len(self.rows), *shape), device=self.device)
        if self.device.type != "cuda":
            return to_device(self._on_host(purpose, shape, np.float32, normal=normal), self.device)
        values = torch.empty((len(self.rows), *shape), device=self.device)
        generator = torch.Generator(self.device)
        for out, row in zip(values, self.rows, strict=True):
            generator.manual_seed(key(self.seed, purpose, self.step, row))
            fill = out.normal_ if normal else out.uniform_
            fill(generator=generator)
        return values

    def _on_host(self, purpose: str, shape: tuple[int, ...], dtype: Any, *, normal: bool) -> NDArray[Any]:
        # NumPy's, because torch's CPU generator keeps only 32 bits of a seed, and long runs would repeat draws.
        source = self.shared(purpose)
        state: Any = source.bit_generator.state
        array = np.empty((len(self.rows), *shape), dtype=dtype)
        fill = source.standard_normal if normal else source.random
        for position, row in enumerate(self.rows):
            state["state"]["counter"][-1] = row + 1
            source.bit_generator.state = state
            fill(dtype=dtype, out=array[position : position + 1])
        return array
