"""Settings by their dotted names."""

from collections.abc import Iterable, Mapping
from typing import Any

from langdit.values import Settings


def is_within(key: str, settings: Iterable[str]) -> bool:
    """Whether a key is one of these settings, or lies inside one."""
    return f"{key}.".startswith(tuple(f"{setting}." for setting in settings))


def flatten(settings: Settings, *, skip_defaults: bool = False) -> dict[str, Any]:
    """Gives settings as JSON values by dotted name: all, or only those that differ from their defaults."""
    flat: dict[str, Any] = {}
    dumped = settings.model_dump(mode="json")
    given = dict(settings)
    for name, field in type(settings).model_fields.items():
        value = given[name]
        if isinstance(value, Settings):
            inner = flatten(value, skip_defaults=skip_defaults)
            flat.update({f"{name}.{key}": item for key, item in inner.items()})
        elif name not in dumped:  # It is inherited.
            continue
        elif not skip_defaults or value != field.get_default(call_default_factory=True, validated_data=given):
            flat[name] = dumped[name]
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turns dotted names into nested dictionaries. It is the inverse of `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *groups, leaf = key.split(".")
        node = nested
        for group in groups:
            if not isinstance(node.get(group), dict):
                node[group] = {}
            node = node[group]
        node[leaf] = value
    return nested


def show(value: Any) -> str:
    """Formats a value as a sweep file would write it."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        is_lone = len(value) == 1 and not isinstance(value[0], dict)
        return show(value[0]) if is_lone else f"[{', '.join(map(show, value))}]"
    return str(value)
