"""The shape of sweep and scale files, and how they refer to each other."""

import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, ValidationError

from langdit.config.adaptive import Until
from langdit.config.resolve import Layer, describe_fault, make_layer
from langdit.config.source_files import SourceFiles
from langdit.config.yaml_file import Text, where_of
from langdit.errors import InputError, suggest
from langdit.files import shipped
from langdit.values import Settings, as_list, parse_whole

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
    return [Text(item, value.where) for item in as_list(value)] if isinstance(value, Text) else as_list(value)


# Plain validators, because pydantic's own would copy each Text into a str and lose its line.
Name = Annotated[str, PlainValidator(_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
Written = Annotated[dict[str, Any], PlainValidator(_mapping)]


class MatchEntry(Settings):
    parameters: Name | None = None
    """The variant whose parameter count to match."""
    flops: Name | None = None
    """The variant whose training FLOPs to match."""
    by: Name
    """The whole-number setting to solve for."""


class VariantEntry(Settings):
    start: Name | None = Field(default=None, alias="from")
    """The rung or variant to start from and compare with."""
    set: Written = {}  # noqa: RUF012
    """This variant's own change."""
    versus: Names = ()
    """Further variants to compare with."""
    match: MatchEntry | None = None
    """Solve one setting so that a budget equals another variant's."""
    compare: bool = True
    """false leaves out the comparison with `from`."""


class SweepFile(Settings):
    name: Name | None = None
    """The sweep's name. By default the file's."""
    description: Name | None = None
    """The question that the sweep answers; shown in reports."""
    scale: Name | None = None
    """smoke, laptop, gpu, paper or the path of a scale file."""
    seeds: Names | None = None
    """Every variant is trained once for each."""
    set: Written | None = None
    """Settings for every variant."""
    plugins: Names = ()
    """Python files or modules that register parts."""
    ladder: Annotated[str | dict[str, Any], PlainValidator(lambda v: v if isinstance(v, str) else _mapping(v))] = {}  # noqa: RUF012
    """Rungs, each the one before plus its change; or the file to take them from."""
    rungs: Written = {}  # noqa: RUF012
    """Rungs added on top of the ladder."""
    full: Name | None = None
    """The rung that removals and crossings start from. By default the last."""
    removal: Names = ()
    """Rungs to undo, one at a time."""
    crossing: Annotated[dict[Name, Names], BeforeValidator(_mapping)] = {}  # noqa: RUF012
    """Factors, each a list of rungs, to switch on and off in every combination."""
    variants: Annotated[
        dict[Name, VariantEntry], BeforeValidator(lambda v: {k: e or {} for k, e in _mapping(v).items()})
    ] = {}  # noqa: RUF012
    """Variants written out by name."""
    grid: Written = {}  # noqa: RUF012
    """Settings, each with a list of values at which every variant runs."""
    sizes: Written = {}  # noqa: RUF012
    """Named sizes, each with its settings, at which every variant runs."""
    until: Until | None = None
    """Add samples or seeds until every headline interval is this narrow."""
    labels: Annotated[dict[Name, Name], BeforeValidator(_mapping)] = {}  # noqa: RUF012
    """What tables and figures call a variant."""


@dataclass(frozen=True)
class LoadedSweep:
    """A sweep file with what it takes from its ladder's file filled in."""

    path: Path
    file: SweepFile
    scale: tuple[str, Path]
    seeds: tuple[str, ...]
    common: Layer
    rungs: dict[str, Layer]
    full: str | None
    plugins: tuple[tuple[str, Path], ...]
    labels: dict[str, str]


def find_sweep(reference: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(reference)  # noqa: PTH111
    if path.is_file():
        return path
    bundled = {file.stem: file for file in sorted(shipped("sweeps").glob("*.yaml"))}
    if reference in bundled:
        return bundled[reference]
    beside = [str(Path(reference).with_name(file.name)) for file in path.parent.glob("*.y*ml")] if path.name else []
    prefix = f"{reference.where}: " if isinstance(reference, Text) else ""
    raise InputError(f"{prefix}there is no sweep file '{reference}'. {suggest(reference, [*beside, *bundled])}")


def check_name(name: str, what: str, default_where: object) -> str:
    where = where_of(name, default_where)
    if ".." in re.split(r"[/\\]", name) or re.match(r"[/\\~]|[A-Za-z]:[/\\]|\.$", name):
        raise InputError(f"{where}: the {what} name {name!r} is a path that would leave the workspace. Use a word.")
    if not name.strip() or len(name) > MAX_NAME_LENGTH or any(unicodedata.category(c) in ("Cc", "Cs") for c in name):
        raise InputError(f"{where}: a {what} name needs 1 to {MAX_NAME_LENGTH} printable characters: {name[:40]!r}.")
    return str(name)


def parse_seeds(written: tuple[str, ...], default_where: object) -> tuple[int, ...]:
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


def _validated(document: dict[str, Any], path: Path) -> SweepFile:
    try:
        return SweepFile.model_validate(document)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    node: Any = document
    where, keys = f"{path}:1", [part for part in fault["loc"] if isinstance(part, str)]
    for part in keys:
        if isinstance(node, dict) and part in node:
            where, node = where_of(next(key for key in node if key == part), where), node[part]
    if fault["type"] != "extra_forbidden":
        raise InputError(f"{where}: {'.'.join(keys)}: {describe_fault(fault)}")
    inner: type[Settings] = Until if keys[0] == "until" else MatchEntry if "match" in keys[2:-1] else VariantEntry
    model = SweepFile if len(keys) == 1 else inner
    known = [field.alias or name for name, field in model.model_fields.items()]
    is_setting = "." in keys[-1] or keys[-1] in ("model", "train", "data", "eval", "resources")
    fix = "Settings belong under 'set:'." if is_setting else suggest(keys[-1], known)
    raise InputError(f"{where}: unknown key '{keys[-1]}'. {fix}")


def _add_rungs(rungs: dict[str, Layer], written: dict[str, Any], path: Path) -> dict[str, Layer]:
    added = dict(rungs)
    for name, change in written.items():
        check_name(name, "rung", path)
        if name in added:
            raise InputError(f"{where_of(name, path)}: the ladder already has a rung '{name}'. Rename this one.")
        if change is not None and not isinstance(change, dict):
            raise InputError(f"{where_of(name, path)}: rung {name} needs settings, such as {{model.norm: rms}}.")
        added[name] = make_layer(change, path.parent)
    return added


def load_sweep_file(reference: str, folder: Path, sources: SourceFiles, chain: tuple[Path, ...] = ()) -> LoadedSweep:
    path = sources.find("sweep", reference, folder, find_sweep)
    chain = _follow(path, chain, reference)
    file = _validated(sources.document(path), path)
    if isinstance(file.ladder, str):
        base = load_sweep_file(file.ladder, path.parent, sources, chain)
    else:
        rungs = _add_rungs({}, file.ladder, path)
        base = LoadedSweep(path, file, ("laptop", path.parent), ("42",), {}, rungs, None, (), {})
    return LoadedSweep(
        path=path,
        file=file,
        scale=(file.scale, path.parent) if file.scale else base.scale,
        seeds=base.seeds if file.seeds is None else file.seeds,
        common=base.common if file.set is None else make_layer(file.set, path.parent),
        rungs=_add_rungs(base.rungs, file.rungs, path),
        full=file.full or base.full,
        plugins=(*base.plugins, *((plugin, path.parent) for plugin in file.plugins)),
        labels={name: label for name, label in base.labels.items() if name in base.rungs} | file.labels,
    )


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
    """A scale's name and its layers. A scale file holds settings, and may start from another with `base:`."""
    path = sources.find("scale", reference, folder, _find_scale)
    chain = _follow(path, chain, reference)
    document = sources.document(path)
    base = document.pop("base", None)
    if base is not None and not isinstance(base, str):
        raise InputError(f"{path}: base: expected the name or path of one scale.")
    inherited = load_scale(base, path.parent, sources, chain)[1] if base else []
    return path.stem, [*inherited, make_layer(document, path.parent)]
