"""Generates the manual's reference of settings from the docstrings of their fields."""

import sys
from collections.abc import Iterable, Mapping

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from langdit.config.adaptive import Until
from langdit.config.dotted import show
from langdit.config.layers import (
    AUTOMATIC_SETTINGS,
    DERIVED_SETTINGS,
    RELATIVE_SETTINGS,
    STEP_SETTINGS,
    SWITCHED_SETTINGS,
)
from langdit.config.schema import description_of, documented_settings
from langdit.config.settings import RunSpec
from langdit.config.sweep_file import MatchEntry, PluginEntry, SweepFile, TuneEntry, VariantEntry
from langdit.text import listed

COMMAND = "python -m langdit.config.reference > docs/reference/settings.md"


def _code_list(keys: Iterable[str]) -> str:
    return listed([f"`{key}`" for key in keys])


def _default(key: str, field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if key in DERIVED_SETTINGS or field.default in (None, (), {}):
        return ""
    return f"`{show(field.default)}`"


def _table(heading: str, fields: Mapping[str, FieldInfo]) -> str:
    rows = [f"| {heading} | Default | Meaning |", "|---|---|---|"]
    for key, field in fields.items():
        meaning = description_of(field).replace("|", "\\|")
        rows.append(f"| `{key}` | {_default(key, field)} | {meaning} |")
    return "\n".join(rows)


def _keys_table(model: type[BaseModel]) -> str:
    return _table("Key", {field.alias or name: field for name, field in model.model_fields.items()})


def settings_reference() -> str:
    """The page as Markdown: the keys of a sweep file, and then every setting by group."""
    blocks = [
        f"<!-- Generated from the source. To change it, edit the docstrings and run: {COMMAND} -->",
        "# Sweep files and settings",
        "## The keys of a sweep file",
        _keys_table(SweepFile),
        "### An entry of `plugins`",
        _keys_table(PluginEntry),
        "### An entry of `variants`",
        _keys_table(VariantEntry),
        "### A variant's `match`",
        _keys_table(MatchEntry),
        "### The search of `tune`",
        _keys_table(TuneEntry),
        "### `until`",
        _keys_table(Until),
        "## Settings",
        "Settings go in a scale file, under `set`, in a rung, size or grid, or after `--set`. They may be dotted "
        "(`model.norm: rms`) or nested. The defaults below hold where the scale sets nothing else.",
        f"These may be given as a share of `train.steps`, such as `20%`: {_code_list(STEP_SETTINGS)}.",
        f"For these, a share is of the value that it replaces: {_code_list(RELATIVE_SETTINGS)}.",
        f"`none`, `off`, `false` or `null` turns these off, and `auto` is refused: {_code_list(SWITCHED_SETTINGS)}.",
        f"For these, `auto` or `null` has a value chosen, and `none` is refused: {_code_list(AUTOMATIC_SETTINGS)}.",
    ]
    settings = documented_settings()
    for group, group_field in RunSpec.model_fields.items():
        fields = {key: field for key, field in settings.items() if key.startswith(f"{group}.")}
        blocks += [f"### `{group}`", description_of(group_field), _table("Setting", fields)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(settings_reference().encode())
