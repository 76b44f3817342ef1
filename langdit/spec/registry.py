"""The replaceable parts of a model. Built-in parts and plugins register here alike."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

from langdit.errors import InputError, suggest
from langdit.spec.values import Settings

if TYPE_CHECKING:
    from langdit.spec.settings import RunSpec

Kind = Literal["norm", "feed_forward", "calibration", "gate", "formulation"]


@dataclass(frozen=True)
class Cost:
    """One instance of a part: its parameters, and the matrix-product FLOPs of its forward pass per token."""

    parameters: int = 0
    flops: float = 0
    state_width: int = 0
    """Formulations only: the codebook's columns."""
    trains_posterior_mean: bool = False
    """Formulations only: whether the loss needs x̂ and its gradient."""
    constant_input_flops: float = 0
    """Formulations only: those of `flops` whose input is detached, so that its gradient is never computed."""


@dataclass(frozen=True)
class Part:
    kind: Kind
    name: str
    builder: Callable[..., Any] | str
    """A class that takes the spec, or its `module:name`, which keeps torch out of planning."""
    cost: Callable[[RunSpec], Cost] = lambda spec: Cost()
    options: type[Settings] = Settings
    check: Callable[[RunSpec], None] = lambda spec: None
    uses_value: bool = False
    plugin: str | None = None
    """The digest of the plugin that registered it."""

    def build(self, spec: RunSpec) -> Any:
        builder = resolve_name(self.builder) if isinstance(self.builder, str) else self.builder
        return builder(spec)


_PARTS: dict[tuple[Kind, str], Part] = {}


def register(part: Part) -> None:
    taken = _PARTS.get((part.kind, part.name))
    if taken is not None and (taken.plugin is None or taken.plugin != part.plugin):
        owner = "is built in" if taken.plugin is None else "comes from another plugin"
        raise InputError(f"a {part.kind} called '{part.name}' {owner}. Give yours another name.")
    _PARTS[part.kind, part.name] = part


def unregister(plugin: str) -> None:
    for key in [key for key, part in _PARTS.items() if part.plugin == plugin]:
        del _PARTS[key]


def names(kind: Kind) -> list[str]:
    return [name for part_kind, name in _PARTS if part_kind == kind]


def find(kind: Kind, name: str) -> Part:
    if (kind, name) not in _PARTS:
        raise ValueError(f"there is no such {kind.replace('_', '-')}. {suggest(name, names(kind))}")
    return _PARTS[kind, name]
