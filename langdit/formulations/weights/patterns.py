"""Patterns over the dotted names of weights."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase


def matching(patterns: Collection[str], names: Iterable[str]) -> list[str]:
    """The names that any of the patterns matches, as a shell would. A layer's name matches all of its weights."""
    widened = [*patterns, *(f"{pattern.removesuffix('.')}.*" for pattern in patterns)]
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in widened)]


def shortened(chosen: Collection[str], among: Collection[str]) -> list[str]:
    """The chosen names, with one pattern such as `network.blocks.*` for each layer that is chosen whole."""

    def shortest(name: str) -> str:
        parts = name.split(".")
        for depth in range(1, len(parts)):
            prefix = ".".join(parts[:depth]) + "."
            inside = [other for other in among if other.startswith(prefix)]
            if len(inside) > 1 and all(other in chosen for other in inside):
                return f"{prefix}*"
        return name

    return list(dict.fromkeys(map(shortest, chosen)))


def nearest(pattern: str, names: Collection[str]) -> str:
    """A sentence that names what a pattern without a match may have meant, or else outlines the names."""
    layers = {name.rsplit(".", cut)[0]: None for name in names for cut in range(name.count("."), -1, -1)}
    bare = pattern.strip("*.").casefold()
    close = [layer for layer in layers if f".{layer}".casefold().endswith(f".{bare}")][:3]
    close = close or get_close_matches(bare, layers)
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    outline = [layer for layer in layers if layer.count(".") < 2 and f"{layer}.weight" not in names]
    return f"It has {', '.join(outline[:20])}{' and more' if outline[20:] else ''}."
