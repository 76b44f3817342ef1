"""The shape of sweep and scale files, and how they refer to each other."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, ValidationError

from langdit.config.adaptive import Until
from langdit.config.faults import describe_fault
from langdit.config.layers import Layer, make_layer
from langdit.config.source_files import SourceFiles
from langdit.config.yaml_file import Text, where_of
from langdit.errors import InputError, suggest
from langdit.files import shipped
from langdit.values import Count, Settings, as_list, parse_whole

SCALES = Path(__file__).parent / "scales"
MAX_NAME_LENGTH = 200


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("expected a name")
    return value


def _mapping(value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise ValueError("expected settings, such as {model.norm: rms}")
    return value or {}


def _listed(value: Any) -> list[Any]:
    if isinstance(value, Text):
        return [Text(item, value.where) for item in as_list(value)]
    return as_list(value)


def _ladder(value: Any) -> str | dict[str, Any]:
    return value if isinstance(value, str) else _mapping(value)


def _entries(value: Any) -> dict[str, Any]:
    return {name: entry or {} for name, entry in _mapping(value).items()}


def _tune_entries(value: Any) -> dict[str, Any]:
    return {value: {}} if isinstance(value, str) else _entries(value)


# Plain validators, because pydantic's own would copy each Text into a str and lose its line.
Name = Annotated[str, PlainValidator(_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
Written = Annotated[dict[str, Any], PlainValidator(_mapping)]


class PluginEntry(Settings):
    """One entry of a sweep file's `plugins`. A plugin without files may be written as just its path."""

    path: Name
    """A Python file, or a module's name."""
    files: Names = ()
    """The files and folders that it reads. They are part of its identity, and are stored and sent with it."""


def _plugin_entries(value: Any) -> list[Any]:
    return [entry if isinstance(entry, dict) else {"path": entry} for entry in _listed(value)]


class MatchEntry(Settings):
    """A variant's `match`: whose budget to equal, and by which setting."""

    parameters: Name | None = None
    """The variant whose number of parameters to match. Give this or `flops`."""
    flops: Name | None = None
    """The variant whose training FLOPs to match."""
    by: Name
    """The whole-number setting to solve for, such as `model.ff_width` or `train.steps`."""


class VariantEntry(Settings):
    """One entry of a sweep file's `variants`."""

    start: Name | None = Field(default=None, alias="from")
    """The rung or variant that it starts from, and is compared with."""
    set: Written = {}  # noqa: RUF012
    """The settings that this variant changes."""
    versus: Names = ()
    """Further variants to compare it with."""
    match: MatchEntry | None = None
    """Solve for one setting, so that its parameters or FLOPs equal another variant's."""
    compare: bool = True
    """Whether it is compared with its `from`."""


class TuneEntry(Settings):
    """The search of a sweep file's `tune`, which every variant gets."""

    factor: Annotated[float, Field(gt=1, le=1e12)] = 2
    """The ratio of one value to the next. The search starts with a variant's own value, and one on either side."""
    seeds: Names = ("1", "2")
    """The seeds at which each value is tried. None of them may be one of the study's."""
    max_values: Annotated[Count, Field(ge=3, le=20)] = 7
    """The most values that a variant may try."""


class SweepFile(Settings):
    """A sweep file as it is written. The fields' docstrings are what users read in the reference."""

    name: Name | None = None
    """The sweep's name. By default the file's."""
    description: Name | None = None
    """The question that the sweep answers, which reports show."""
    scale: Name | None = None
    """The scale: `smoke`, `markov`, `laptop`, `gpu`, `paper` or a scale file.
    By default as in the ladder's file, or `laptop`."""
    seeds: Names | None = None
    """The seeds, at each of which every variant is trained. By default those of the ladder's file, or 42."""
    set: Written | None = None
    """Settings for every variant. By default those of the ladder's file."""
    plugins: Annotated[tuple[PluginEntry, ...], BeforeValidator(_plugin_entries)] = ()
    """Python files or modules that register parts, beside any that the ladder's file lists. One that reads files is
    written as `{path: idea.py, files: [table.safetensors]}`."""
    ladder: Annotated[str | dict[str, Any], PlainValidator(_ladder)] = {}  # noqa: RUF012
    """Named rungs, each the one before plus its own settings. Or the file, shipped sweep or study to take them
    from."""
    rungs: Written = {}  # noqa: RUF012
    """Further rungs, on top of the ladder."""
    full: Name | None = None
    """The rung that removals and crossings start from. By default the last."""
    removal: Names = ()
    """Rungs to undo in the `full` rung, one at a time."""
    crossing: Annotated[dict[Name, Names], BeforeValidator(_mapping)] = {}  # noqa: RUF012
    """Named factors, each a list of rungs, to switch on and off in every combination."""
    variants: Annotated[dict[Name, VariantEntry], BeforeValidator(_entries)] = {}  # noqa: RUF012
    """Variants that are written out, each under its name."""
    grid: Written = {}  # noqa: RUF012
    """Settings, each with a list of values at which every variant runs."""
    sizes: Written = {}  # noqa: RUF012
    """Named sizes, each with its settings, at which every variant runs."""
    tune: Annotated[dict[Name, TuneEntry], BeforeValidator(_tune_entries)] = {}  # noqa: RUF012
    """One setting with its search, as in `{train.lr: {factor: 2}}`. Every variant then runs at its own best value."""
    until: Until | None = None
    """Add samples or seeds until every headline interval is this narrow."""
    labels: Annotated[dict[Name, Name], BeforeValidator(_mapping)] = {}  # noqa: RUF012
    """What tables and figures call each variant, by its name."""
    outside: Annotated[dict[Name, Name], BeforeValidator(_mapping)] = {}  # noqa: RUF012
    """Files of other systems' samples, each under its name. They are scored as the variants' samples are, and shown
    beside them."""


def find_sweep(reference: str, folder: Path) -> Path:
    """The path of a sweep file, given from `folder` or as the name of a shipped sweep."""
    path = folder / os.path.expanduser(reference)  # noqa: PTH111
    if path.is_file():
        return path
    bundled = {file.stem: file for file in sorted(shipped("sweeps").glob("*.yaml"))}
    if reference in bundled:
        return bundled[reference]
    beside = []
    if path.name:
        beside = [str(Path(reference).with_name(file.name)) for file in path.parent.glob("*.y*ml")]
    prefix = f"{reference.where}: " if isinstance(reference, Text) else ""
    raise InputError(f"{prefix}there is no sweep file '{reference}'. {suggest(reference, [*beside, *bundled])}")


def check_name(name: str, what: str, default_where: object) -> str:
    """Gives a name back, or raises InputError if it is unprintable or unsafe in a path. `what` says what it names."""
    where = where_of(name, default_where)
    if ".." in re.split(r"[/\\]", name) or re.match(r"[/\\~]|[A-Za-z]:[/\\]|\.$", name):
        raise InputError(f"{where}: the {what} name {name!r} is a path that would leave the workspace. Use a word.")
    unprintable = any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    if not name.strip() or len(name) > MAX_NAME_LENGTH or unprintable:
        raise InputError(f"{where}: a {what} name needs 1 to {MAX_NAME_LENGTH} printable characters: {name[:40]!r}.")
    return str(name)


def parse_seeds(written: tuple[str, ...], default_where: object) -> tuple[int, ...]:
    """Reads a list of seeds, which must be distinct whole numbers."""
    seeds: dict[int, None] = {}
    for text in written:
        where = where_of(text, default_where)
        try:
            seed = parse_whole(text)
        except ValueError:
            seed = -1
        if seed < 0:
            raise InputError(f"{where}: seeds: '{text}' is not a whole number of 0 or more. Write them as 42,43.")
        if seed in seeds:
            raise InputError(f"{where}: seeds: duplicate seed {seed}. It would count one run twice; remove it.")
        seeds[seed] = None
    if not seeds:
        raise InputError(f"{default_where}: seeds is empty. Give at least one, such as [42].")
    return tuple(seeds)


def _follow(path: Path, chain: tuple[Path, ...], reference: str) -> tuple[Path, ...]:
    if path.resolve() in [link.resolve() for link in chain]:
        circle = " -> ".join(link.name for link in (*chain, path))
        raise InputError(f"{where_of(reference, path)}: the files refer to each other in a circle: {circle}.")
    return (*chain, path)


def _model_holding(keys: list[str]) -> type[Settings]:
    """The model of the mapping in which the last of these nested keys stands."""
    if len(keys) == 1:
        return SweepFile
    if keys[0] == "until":
        return Until
    if keys[0] == "tune":
        return TuneEntry
    if keys[0] == "plugins":
        return PluginEntry
    return MatchEntry if "match" in keys[2:-1] else VariantEntry


def _validated(document: dict[str, Any], path: Path) -> SweepFile:
    try:
        return SweepFile.model_validate(document)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    node: Any = document
    where = f"{path}:1"
    keys = [part for part in fault["loc"] if isinstance(part, str)]
    for part in fault["loc"]:
        if isinstance(node, list) and isinstance(part, int):
            node = node[part]
        elif isinstance(node, dict) and part in node:
            written_key = next(key for key in node if key == part)
            where = where_of(written_key, where)
            node = node[part]
    if fault["type"] != "extra_forbidden":
        raise InputError(f"{where}: {'.'.join(keys)}: {describe_fault(fault)}")
    known = [field.alias or name for name, field in _model_holding(keys).model_fields.items()]
    is_setting = "." in keys[-1] or keys[-1] in ("model", "train", "data", "eval", "resources")
    fix = "Settings belong under 'set:'." if is_setting else suggest(keys[-1], known)
    if keys[0] == "tune" and "." not in keys[1]:
        fix = "Name the setting in full, as in tune: {train.lr: {factor: 2}}."
    raise InputError(f"{where}: unknown key '{keys[-1]}'. {fix}")


def load_sweep_files(
    reference: str, folder: Path, sources: SourceFiles, chain: tuple[Path, ...] = ()
) -> dict[Path, SweepFile]:
    """Reads a sweep file, and those that it takes its ladder from. They come first, and the file itself last."""

    def find_ladder(reference: str, folder: Path) -> Path:
        return sources.take_study(reference) or find_sweep(reference, folder)

    path = sources.find("sweep", reference, folder, find_ladder if chain else find_sweep)
    chain = _follow(path, chain, reference)
    file = _validated(sources.document(path), path)
    if isinstance(file.ladder, str):
        return load_sweep_files(file.ladder, path.parent, sources, chain) | {path: file}
    return {path: file}


def _find_scale(reference: str, folder: Path) -> Path:
    bundled = {file.stem: file for file in sorted(SCALES.glob("*.yaml"))}
    path = bundled.get(reference.lower()) or folder / os.path.expanduser(reference)  # noqa: PTH111
    if not path.is_file():
        where = where_of(reference, "--scale")
        raise InputError(f"{where}: scale: '{reference}' is no scale and no file. {suggest(reference, bundled)}")
    return path


def load_scale(
    reference: str, folder: Path, sources: SourceFiles, chain: tuple[Path, ...] = ()
) -> tuple[str, list[Layer]]:
    """Reads a scale, and gives its name and layers. A scale file may start from another with `base:`."""
    path = sources.find("scale", reference, folder, _find_scale)
    chain = _follow(path, chain, reference)
    document = sources.document(path)
    base = document.pop("base", None)
    if base is not None and not isinstance(base, str):
        raise InputError(f"{path}: base: expected the name or path of one scale.")
    inherited: list[Layer] = []
    if base:
        _, inherited = load_scale(base, path.parent, sources, chain)
    return path.stem, [*inherited, make_layer(document, path.parent)]
