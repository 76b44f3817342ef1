"""The points at which every variant of a sweep runs: each size, at each value of the grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations, product
from math import prod
from typing import Any

from langdit.config.layers import RELATIVE_SETTINGS, Layer, Setting, make_layer
from langdit.config.sweep_file import check_name
from langdit.config.yaml_file import where_of
from langdit.errors import InputError
from langdit.sweep.variants.design import Design
from langdit.sweep.variants.variant import Variant
from langdit.values import parse_share

MAX_RUNS = 5000


@dataclass(frozen=True)
class Point:
    """One size, at one value of each grid setting. The size is empty in a sweep without `sizes`."""

    size: str
    size_where: str
    size_layer: Layer
    grid: Layer


def _sizes(design: Design) -> list[tuple[str, str, Layer]]:
    found = []
    for name, change in design.file.sizes.items():
        where = where_of(name, design.path)
        if change is not None and not isinstance(change, dict):
            raise InputError(f"{where}: the size {name} needs settings, such as {{model.width: 200%}}.")
        found.append((check_name(name, "size", design.path), where, make_layer(change, design.path.parent)))
    return found or [("", "", {})]


def points_of(design: Design, runs_per_point: int) -> list[Point]:
    """Every combination of a design's sizes and grid values."""
    axes = make_layer(design.file.grid, design.path.parent)
    sizes = _sizes(design)
    for key, axis in axes.items():
        if not isinstance(axis.value, list) or not axis.value:
            raise InputError(f"{axis.where}: grid: {key} needs a list of values, such as [1e-3, 3e-3].")
        if key == "data.mix" and any(isinstance(value, dict) for value in axis.value):
            raise InputError(
                f"{axis.where}: grid: data.mix needs a list of mixtures, each of which is a list of entries. Put a "
                "single mixture under 'set:'."
            )
        if any(isinstance(value, dict) for value in axis.value):
            raise InputError(
                f"{axis.where}: grid: {key} lists groups of settings, but a grid varies each setting alone. To vary "
                "several together, use 'sizes:', as in sizes: {small: {model.width: 32, model.depth: 2}, large: …}."
            )
    runs = runs_per_point * len(sizes) * prod(len(axis.value) for axis in axes.values())
    if runs > MAX_RUNS:
        where = next((axis.where for axis in axes.values()), design.path)
        raise InputError(f"{where}: {runs:,} runs are over the limit of {MAX_RUNS:,}. Use fewer seeds or grid values.")
    columns = [[Setting(value, axis.where, axis.folder) for value in axis.value] for axis in axes.values()]
    return [Point(*size, dict(zip(axes, values, strict=True))) for size in sizes for values in product(*columns)]


def _replaced(earlier: Layer, later: Layer) -> list[str]:
    """The settings of which the later layer leaves no trace. A share builds on the earlier value."""
    shared = (key for key in later if key in earlier)
    return [key for key in shared if key not in RELATIVE_SETTINGS or parse_share(later[key].value) is None]


def _refuse_source_against_mix(layers: Sequence[Layer]) -> None:
    """`data.source` and `data.mix` replace each other, so they clash as two values of one key do."""
    for earlier, later in combinations(layers, 2):
        for one, other in permutations(("data.source", "data.mix")):
            if one in earlier and other in later:
                raise InputError(
                    f"{earlier[one].where}: {one} would be replaced by {other}, at {later[other].where}. Remove one, "
                    f"or put {one} under 'set:'."
                )


def refuse_clashes(design: Design, point: Point, overrides: Layer) -> None:
    """Raises InputError if two of `--set`, the size, the grid and a variant set one key.

    The later would silently undo the earlier for some variants and not for others.
    """
    grid = point.grid
    size = point.size_layer
    _refuse_source_against_mix([overrides, size, grid])
    for key in overrides.keys() & grid.keys():
        raise InputError(f"--set {key}: the grid also sets it, at {grid[key].where}. Edit the file instead.")
    for key in _replaced(overrides, size):
        raise InputError(
            f"--set {key}: the size {point.size} also sets it, at {size[key].where}. Edit the file instead."
        )
    for key in _replaced(size, grid):
        raise InputError(f"{grid[key].where}: grid: the size {point.size} also sets {key}, at {size[key].where}.")
    for name, draft in design.drafts.items():
        for layer in draft.layers:
            _refuse_source_against_mix([overrides, size, grid, layer])
            for key in layer.keys() & overrides.keys():
                raise InputError(f"--set {key}: {name} also sets it, at {layer[key].where}. Edit the file instead.")
            for key in layer.keys() & grid.keys():
                raise InputError(f"{grid[key].where}: grid: {name} also sets {key}, at {layer[key].where}.")
            for key in _replaced(size, layer):
                fix = " Give it as a share of the size's, such as 200%." if key in RELATIVE_SETTINGS else ""
                raise InputError(f"{size[key].where}: sizes: {name} also sets {key}, at {layer[key].where}.{fix}")


def refuse_twin_points(built: Sequence[tuple[Point, Mapping[str, Variant]]]) -> None:
    """Raises InputError if two points train and evaluate alike, which would show one run as two."""
    first: dict[tuple[Any, ...], tuple[Point, Variant]] = {}
    for point, variants in built:
        experiments = tuple((each.experiment, each.spec.report.entropy) for each in variants.values())
        ours = next(iter(variants.values()))
        other, theirs = first.setdefault(experiments, (point, ours))
        if other is point:
            continue
        if other.size != point.size:
            raise InputError(
                f"{point.size_where}: sizes: {point.size} gives the same runs as {other.size}. Change one."
            )
        key = next((key for key in point.grid if ours.grid[key] != theirs.grid[key]), None)
        if key is None:
            where = next(iter(point.grid.values())).where
            raise InputError(f"{where}: grid: the value {ours.grid_label} is given twice. Remove one.")
        raise InputError(
            f"{point.grid[key].where}: grid: {key} changes no run and no evaluation here, so {theirs.grid_label} and "
            f"{ours.grid_label} would show the same run twice. Give it one value, under 'set:'."
        )
