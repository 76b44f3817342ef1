"""Building the part that a spec chooses, so that its starting weights depend on its place alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import nn

from langdit.config.settings import RunSpec
from langdit.model.randomness import named

_place: ContextVar[str] = ContextVar("place", default="")
_built: ContextVar[set[str] | None] = ContextVar("built", default=None)


def build_part(kind: str, spec: RunSpec, name: str) -> nn.Module:
    """The spec's `attention`, `feed_forward`, `norm` or `block`. `name` sets it apart within its builder."""
    if (built := _built.get()) is not None:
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
    built: set[str] = set()
    token = _built.set(built)
    try:
        yield built
    finally:
        _built.reset(token)
