"""Builds the parts that a spec chooses, each with starting weights that depend only on its place in the network."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

from langdit.config.settings import RunSpec
from langdit.model.randomness import named

_place: ContextVar[str] = ContextVar("place", default="")
_built: ContextVar[set[str] | None] = ContextVar("built", default=None)


def build_part(kind: str, spec: RunSpec, name: str) -> nn.Module:
    """Builds the `attention`, `feed_forward`, `norm` or `block` that the spec chooses.

    Args:
        kind: The kind of part.
        spec: The run's settings.
        name: Its name within the layer that builds it. The seed and this name decide its starting weights.

    Example:
        self.norm = plugins.build_part("norm", spec, "norm")
    """
    built = _built.get()
    if built is not None:
        built.add(kind)
    place = _place.get() + name
    token = _place.set(f"{place}.")
    try:
        module: nn.Module = named(place, spec.parts[kind].build, spec)
    finally:
        _place.reset(token)
    return module


@contextmanager
def kinds_built() -> Iterator[set[str]]:
    """Collects the kinds of part that `build_part` builds inside the context."""
    built: set[str] = set()
    token = _built.set(built)
    try:
        yield built
    finally:
        _built.reset(token)
