"""The table of parts. Built-in parts and plugins register here alike.

In a sweep that lists a plugin, its part wins over a built-in one of the same name, even a default such as `layer`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from langdit.errors import InputError, suggest
from langdit.registry.kinds import KINDS
from langdit.registry.metrics import Metric
from langdit.registry.traits import GAUSSIAN, Traits
from langdit.values import Settings


class Origin(NamedTuple):
    """Where a plugin's part is defined."""

    digest: str
    module: str
    file: str
    line: int

    @property
    def plugin_id(self) -> str:
        """The `id` of the plugin."""
        return f"{self.digest}/{self.module}"


@dataclass(frozen=True)
class Part:
    """One choice for a kind of part, such as the norm `rms`."""

    kind: str
    name: str
    builder: Callable[..., Any] | None = None
    """A plugin's class or function. A built-in part's is bound by `implements`, which keeps torch out of planning."""
    options: type[Settings] = Settings
    takes_options: bool = False
    """Whether the builder gets the options as its last argument."""
    uses_value: bool = False
    """Whether it reads `shortcut.value` or `self_cond.value`, which is then part of the run's identity."""
    traits: Traits = GAUSSIAN
    """A formulation's traits. For a sampler, those of the family that it serves."""
    own_sampler: str | None = None
    """The sampler that a built-in formulation's own is equal to."""
    metric: Metric | None = None
    axis: str = "gamma"
    """What a probe's x is."""
    families: tuple[str, ...] = ()
    """The families of formulations that a probe is for, unless it is for all."""
    needs_shortcut: bool = False
    """Whether a probe reads the codebook, the shortcut or self-conditioning."""
    origin: Origin | None = None
    """None for a built-in part."""

    @property
    def plugin(self) -> str | None:
        """The digest of the plugin that registered it, or None for a built-in part."""
        return self.origin.digest if self.origin else None

    def call(self, *arguments: Any, options: Settings) -> Any:
        """Calls the part's class or function, with the options last if it takes any."""
        builder = self.builder or _IMPLEMENTATIONS[self.kind, self.name]
        return builder(*arguments, options) if self.takes_options else builder(*arguments)

    def build(self, spec: Any, *further: Any) -> Any:
        """Builds a part of a run from a `RunSpec`, with the options that the spec gives it."""
        return self.call(spec, *further, options=spec.options_of(self))


_PARTS: dict[tuple[str, str, str | None], Part] = {}
_IMPLEMENTATIONS: dict[tuple[str, str], Callable[..., Any]] = {}
preferred: ContextVar[frozenset[str]] = ContextVar("preferred", default=frozenset())
"""The digests of the plugins that the sweep or checkpoint at hand lists."""


@contextmanager
def preferring(digests: Iterable[str]) -> Iterator[None]:
    """Makes the parts of these plugins win over others of their names, in specs that are validated inside."""
    token = preferred.set(frozenset(digests))
    try:
        yield
    finally:
        preferred.reset(token)


def register(part: Part) -> None:
    """Adds a part to the table."""
    built_in = _PARTS.get((part.kind, part.name, None))
    if built_in is not None:  # A plugin's `fixed` gate is given self_cond.value too, so that must identify its runs.
        part = replace(part, uses_value=built_in.uses_value)
    _PARTS[part.kind, part.name, part.plugin] = part


Builder = TypeVar("Builder", bound=Callable[..., Any])


def implements(kind: str, name: str) -> Callable[[Builder], Builder]:
    """Marks a class or function as the code of a built-in part, which `built_in` declares without importing torch."""

    def bind(builder: Builder) -> Builder:
        _IMPLEMENTATIONS[kind, name] = builder
        return builder

    return bind


def unregister(plugin: str) -> None:
    """Removes the parts of the plugin with this digest."""
    for part in parts_of(plugin):
        del _PARTS[part.kind, part.name, plugin]


def parts_of(plugin: str | None) -> list[Part]:
    """The parts of the plugin with this digest, or for None the built-in ones."""
    return [part for part in _PARTS.values() if part.plugin == plugin]


def refuse_clashes(digests: Iterable[str]) -> None:
    """Raises InputError if two of these plugins have a part of the same kind and name."""
    first: dict[tuple[str, str], Origin | None] = {}
    parts = [part for digest in digests for part in parts_of(digest)]
    for part in parts:
        other = first.setdefault((part.kind, part.name), part.origin)
        if part.origin and other and other != part.origin:
            raise InputError(
                f"{part.origin.file}:{part.origin.line}: a {part.kind} called '{part.name}' comes from another "
                f"plugin, {other.file}. Give yours another name."
            )


def names(kind: str) -> list[str]:
    """The names of all known parts of a kind."""
    return list(dict.fromkeys(part.name for part in _PARTS.values() if part.kind == kind))


def find(kind: str, name: str, plugins: frozenset[str] | None = None) -> Part:
    """The part that a name means: a listed plugin's, else the built-in one, else any loaded plugin's.

    `plugins` are the digests of the listed plugins, by default those of `preferring`. An unknown name is a ValueError.
    """
    listed = preferred.get() if plugins is None else plugins
    named = [part for part in _PARTS.values() if part.name == name and part.kind == kind]
    if not named:
        raise ValueError(f"there is no such {KINDS[kind].label}. {suggest(name, names(kind))}")
    from_listed = [part for part in named if part.plugin in listed]
    built_in = [part for part in named if part.plugin is None]
    return (from_listed or built_in or named)[-1]


def recorded(kind: str, name: str, plugin_id: str | None) -> Part:
    """The exact part that an evaluation names: that plugin's, or for None the built-in one."""
    digest = plugin_id.partition("/")[0] if plugin_id else None
    return _PARTS[kind, name, digest]
