"""Settings by their dotted names."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from langdit.values import Settings


def flatten(settings: Settings, *, skip_defaults: bool = False) -> dict[str, Any]:
    """Every setting as a JSON value, or only those that differ from their defaults."""
    flat: dict[str, Any] = {}
    dumped = settings.model_dump(mode="json")
    given = dict(settings)
    for name, field in type(settings).model_fields.items():
        value = given[name]
        if isinstance(value, Settings):
            inner = flatten(value, skip_defaults=skip_defaults)
            flat.update({f"{name}.{key}": item for key, item in inner.items()})
        elif not skip_defaults or value != field.get_default(call_default_factory=True, validated_data=given):
            flat[name] = dumped[name]
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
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


def field_names(model: type[BaseModel], prefix: str) -> list[str]:
    return [f"{prefix}.{name}" for name in model.model_fields]


def show(value: Any) -> str:
    """A value as a sweep file would write it."""
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    if isinstance(value, list | tuple):
        return show(value[0]) if len(value) == 1 else f"[{', '.join(map(show, value))}]"
    return str(value)
