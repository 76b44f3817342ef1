"""The parts that settings can choose. Built-in parts and plugins register here alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from langdit.errors import InputError, suggest
from langdit.registry.kinds import KINDS
from langdit.registry.metrics import Metric
from langdit.registry.traits import GAUSSIAN, Traits
from langdit.values import Settings


class Origin(NamedTuple):
    """Where a plugin's part comes from."""

    digest: str
    module: str
    file: str
    line: int

    @property
    def plugin_id(self) -> str:
        return f"{self.digest}/{self.module}"


@dataclass(frozen=True)
class Part:
    kind: str
    name: str
    builder: Callable[..., Any] | None = None
    """A plugin's class or function. A built-in part's is bound by `implements`, which keeps torch out of planning."""
    options: type[Settings] = Settings
    takes_options: bool = False
    """Whether the builder gets them as its last argument."""
    formula: Callable[..., Any] | None = None
    """A built-in part's cost, from the spec. A model with a plugin in it is built and counted instead."""
    uses_value: bool = False
    traits: Traits = GAUSSIAN
    """A formulation's own. For a sampler, those of the family that it serves."""
    own_sampler: str | None = None
    """The sampler that a built-in formulation's own is equal to."""
    metric: Metric | None = None
    reserved: bool = False
    """Whether no plugin may take its name. Plugins that are older than a built-in part must keep theirs."""
    origin: Origin | None = None

    @property
    def plugin(self) -> str | None:
        """The digest of the plugin that registered it."""
        return self.origin.digest if self.origin else None

    def call(self, *arguments: Any, options: Settings) -> Any:
        builder = self.builder or _IMPLEMENTATIONS[self.kind, self.name]
        return builder(*arguments, options) if self.takes_options else builder(*arguments)

    def build(self, spec: Any, *further: Any) -> Any:
        """A part of a run, with the options that the spec gives it."""
        return self.call(spec, *further, options=spec.options_of(self))


_PARTS: dict[tuple[str, str, str | None], Part] = {}
_IMPLEMENTATIONS: dict[tuple[str, str], Callable[..., Any]] = {}
preferred: ContextVar[frozenset[str]] = ContextVar("preferred", default=frozenset())
"""The digests of the plugins that the sweep or checkpoint at hand lists."""


@contextmanager
def preferring(digests: Iterable[str]) -> Iterator[None]:
    token = preferred.set(frozenset(digests))
    try:
        yield
    finally:
        preferred.reset(token)


def register(part: Part) -> None:
    built_in = _PARTS.get((part.kind, part.name, None))
    if built_in is not None and built_in.reserved:
        raise InputError(f"a {part.kind} called '{part.name}' is built in. Give yours another name.")
    _PARTS[part.kind, part.name, part.plugin] = part


Builder = TypeVar("Builder", bound=Callable[..., Any])


def implements(kind: str, name: str) -> Callable[[Builder], Builder]:
    """Marks a class or function as the code of a built-in part, which `built_in` declares without importing torch."""

    def bind(builder: Builder) -> Builder:
        _IMPLEMENTATIONS[kind, name] = builder
        return builder

    return bind


def unregister(plugin: str) -> None:
    for part in parts_of(plugin):
        del _PARTS[part.kind, part.name, plugin]


def parts_of(plugin: str | None) -> list[Part]:
    """A plugin's parts by its digest, or for None the built-in ones."""
    return [part for part in _PARTS.values() if part.plugin == plugin]


def refuse_clashes(digests: Iterable[str]) -> None:
    first: dict[tuple[str, str], Origin | None] = {}
    for part in (part for digest in dict.fromkeys(digests) for part in parts_of(digest)):
        other = first.setdefault((part.kind, part.name), part.origin)
        if part.origin and other and other != part.origin:
            raise InputError(
                f"{part.origin.file}:{part.origin.line}: a {part.kind} called '{part.name}' comes from another "
                f"plugin, {other.file}. Give yours another name."
            )


def names(kind: str) -> list[str]:
    return list(dict.fromkeys(part.name for part in _PARTS.values() if part.kind == kind))


def find(kind: str, name: str, plugins: frozenset[str] | None = None) -> Part:
    """Of parts with one name, a listed plugin's comes first and the built-in one next."""
    listed = preferred.get() if plugins is None else plugins
    named = [part for part in _PARTS.values() if part.name == name and part.kind == kind]
    if not named:
        raise ValueError(f"there is no such {KINDS[kind].label}. {suggest(name, names(kind))}")
    return max(reversed(named), key=lambda part: (part.plugin in listed, part.plugin is None))


def recorded(kind: str, name: str, plugin_id: str | None) -> Part:
    """The very part that an evaluation was asked with."""
    return _PARTS[kind, name, plugin_id and plugin_id.partition("/")[0]]
