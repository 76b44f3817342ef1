"""A JSON Schema of sweep files, for editors. It knows names and words; `sweep plan` checks the rest."""

from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from langdit import registry
from langdit.config.adaptive import Until
from langdit.config.settings import ContinueFrom, InitFrom, RunSpec
from langdit.config.sweep_file import MatchEntry, PluginEntry, SweepFile, TuneEntry, VariantEntry
from langdit.registry.kinds import KINDS

_NAME = {"type": ["string", "number", "boolean"]}
_NAMES = {"anyOf": [_NAME, {"type": "array", "items": _NAME}]}
_SETTINGS = {"$ref": "#/$defs/settings"}


def documented_settings() -> dict[str, FieldInfo]:
    """The field of every built-in setting, by its dotted name."""
    groups: list[tuple[str, Any]] = []
    for name, field in RunSpec.model_fields.items():
        groups.append((name, field.annotation))
    groups.append(("train.continue_from", ContinueFrom))
    groups.append(("train.init_from", InitFrom))
    for part in registry.parts_of(None):
        if KINDS[part.kind].in_run_identity:
            groups.append((KINDS[part.kind].options_at, part.options))
    return {f"{group}.{name}": field for group, model in groups for name, field in model.model_fields.items()}


def description_of(field: FieldInfo) -> str:
    """A field's docstring, on one line."""
    return " ".join((field.description or "").split())


def _setting(field: FieldInfo) -> dict[str, Any]:
    described: dict[str, Any] = {"description": description_of(field)}
    if get_origin(field.annotation) is Literal:
        words = get_args(field.annotation)
        return described | {"enum": [*words, *(word.upper() for word in words)]}
    return described


def _closed(properties: dict[str, Any], open_keys: str | None = None) -> dict[str, Any]:
    schema = {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
    return schema | {"patternProperties": {open_keys: {}}} if open_keys else schema


def _settings() -> dict[str, Any]:
    dotted = {key: _setting(field) for key, field in documented_settings().items()}
    # Plugins bring settings of their own, under `formulation` and the options.
    nested = {
        group: _closed(
            {key.partition(".")[2]: value for key, value in dotted.items() if key.startswith(f"{group}.")},
            "." if group == "formulation" else r"options\.|^held_out\.",
        )
        for group in RunSpec.model_fields
    }
    return _closed(dotted | nested, r"^formulation\.|options\.|^data\.held_out\.")


def _keys(model: type[BaseModel], shapes: dict[str, Any]) -> dict[str, Any]:
    return _closed(
        {
            field.alias or name: {"description": description_of(field), **shapes.get(name, _NAME)}
            for name, field in model.model_fields.items()
        }
    )


def sweep_schema() -> dict[str, Any]:
    """The JSON Schema of a sweep file."""

    def named(entry: dict[str, Any]) -> dict[str, Any]:
        return {"type": ["object", "null"], "additionalProperties": entry}

    variant = _keys(VariantEntry, {"set": _SETTINGS, "versus": _NAMES, "match": _keys(MatchEntry, {})})
    plugin = {"anyOf": [_NAME, _keys(PluginEntry, {"files": _NAMES}) | {"required": ["path"]}]}
    shapes = dict.fromkeys(("seeds", "removal"), _NAMES) | {
        "plugins": {"anyOf": [plugin, {"type": "array", "items": plugin}]},
        "set": _SETTINGS,
        "ladder": {"anyOf": [{"type": "string"}, named(_SETTINGS)]},
        "rungs": named(_SETTINGS),
        "crossing": named(_NAMES),
        "variants": named(variant),
        "grid": named({"type": ["array", "object"]}),
        "sizes": named(_SETTINGS),
        "tune": {"anyOf": [{"type": "string"}, named(_keys(TuneEntry, {"seeds": _NAMES}))]},
        "until": _keys(Until, {}),
        "labels": named(_NAME),
    }
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "langdit sweep"}
    return header | _keys(SweepFile, shapes) | {"$defs": {"settings": _settings()}}
