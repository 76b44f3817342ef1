"""What a sweep file asks for, with what it inherits filled in, before any setting is resolved."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, product
from math import prod
from pathlib import Path
from typing import Any

from langdit.config.layers import Layer, make_layer, parse_overrides
from langdit.config.source_files import StudyOptions
from langdit.config.sweep_file import MatchEntry, PluginEntry, SweepFile, check_name
from langdit.config.yaml_file import where_of
from langdit.errors import InputError, suggest
from langdit.sweep.comparison import Comparison, ladder_comparisons, pair
from langdit.sweep.variants.variant import Role
from langdit.values import as_list

MAX_FACTORS = 8


@dataclass(frozen=True)
class Draft:
    """A variant before it is resolved: the layers of settings that it adds to the variant `start`."""

    role: Role
    where: str
    start: str | None
    layers: tuple[Layer, ...]
    rung: int | None = None
    undone: tuple[str, ...] = ()
    """The rungs that a removal or a cell of a crossing leaves out."""
    match: MatchEntry | None = None


class Design:
    """The variants and comparisons of a sweep, as layers of settings.

    `files` are from `load_sweep_files`, and `bases` has the options of those that are a study's.
    """

    def __init__(self, files: Mapping[Path, SweepFile], bases: Mapping[Path, StudyOptions]) -> None:
        self.path, self.file = list(files.items())[-1]
        self.scale = "laptop", next(iter(files)).parent
        """The reference to the scale, and the folder that it starts from."""
        self.seeds: tuple[str, ...] = ("42",)
        self.common: list[Layer] = []
        """The settings of every variant."""
        self._of_studies: list[Layer] = []
        self.builds_on = tuple(str(file.name or path.stem) for path, file in files.items() if path in bases)
        """The sweeps of the studies that it takes its ladder from."""
        self.rungs: dict[str, Layer] = {}
        self.full = ""
        """The rung that removals and crossings start from."""
        self.plugins: list[tuple[PluginEntry, Path]] = []
        self.labels: dict[str, str] = {}
        of_studies = [file for path, file in files.items() if path in bases]
        lacking = (key for key in ("grid", "sizes", "tune") if not getattr(self.file, key))
        self.not_taken_over = tuple(key for key in lacking if any(getattr(file, key) for file in of_studies))
        """The keys that decide those studies' runs, and that this file lacks."""
        for path, file in files.items():
            self._apply(path, file)
            if path in bases:
                self._apply_options(bases[path])

        self.drafts: dict[str, Draft] = {}
        self.comparisons: list[Comparison] = []
        self._add_rungs()
        self.full = self._known(self.full, "full", rung=True) if self.full else next(reversed(self.rungs), "")
        self._add_removals()
        self._add_crossing()
        self._add_variants()
        if not self.drafts:
            raise InputError(f"{self.path}:1: the sweep has nothing to run. Add a 'ladder:' or 'variants:'.")
        if self._runs_ladder:
            self.comparisons = [*ladder_comparisons(list(self.rungs)), *self.comparisons]
        self.labels = self._checked_labels()

    def _apply(self, path: Path, file: SweepFile) -> None:
        """Puts one file on top of those that it takes its ladder from."""
        if file.scale:
            self.scale = file.scale, path.parent
        if file.seeds is not None:
            self.seeds = file.seeds
        if file.set is not None:
            self.common = [*self._of_studies, make_layer(file.set, path.parent)]
        if file.full:
            self.full = file.full
        self.plugins += [(plugin, path.parent) for plugin in file.plugins]
        self.labels = {name: label for name, label in self.labels.items() if name in self.rungs} | file.labels
        if not isinstance(file.ladder, str):
            self._extend_ladder(file.ladder, path)
        self._extend_ladder(file.rungs, path)

    def _apply_options(self, options: StudyOptions) -> None:
        """Puts a study's options on top of its file. Its settings stay under a later `set`, to keep its runs."""
        if options.scale:
            self.scale = options.scale, options.folder
        if options.seeds is not None:
            self.seeds = tuple(as_list(options.seeds))
        self.common = self._of_studies = [*self.common, parse_overrides(options.assignments, options.folder)]

    def _extend_ladder(self, written: Mapping[str, Any], path: Path) -> None:
        for name, change in written.items():
            check_name(name, "rung", path)
            if name in self.rungs:
                raise InputError(f"{where_of(name, path)}: the ladder already has a rung '{name}'. Rename this one.")
            if change is not None and not isinstance(change, dict):
                raise InputError(f"{where_of(name, path)}: rung {name} needs settings, such as {{model.norm: rms}}.")
            self.rungs[name] = make_layer(change, path.parent)

    @property
    def _runs_ladder(self) -> bool:
        """A file that only adds controls to another's ladder runs just those, and what they are compared with."""
        has_controls = self.file.removal or self.file.crossing or self.file.variants
        return not isinstance(self.file.ladder, str) or bool(self.file.rungs) or not has_controls

    @property
    def to_run(self) -> list[str]:
        """The names of the variants to run."""
        if self._runs_ladder:
            return list(self.drafts)
        compared = {name for comparison in self.comparisons for name in comparison.weights}
        return [name for name, draft in self.drafts.items() if draft.role != "rung" or name in compared]

    def _checked_labels(self) -> dict[str, str]:
        labels = {}
        for name, label in self.labels.items():
            labels[self._known(name, "labels")] = check_name(label, "label", self.path)
        shown = [labels.get(name, name) for name in self.drafts]
        for name, label in self.labels.items():
            if shown.count(label) > 1:
                where = where_of(name, self.path)
                raise InputError(f"{where}: labels: two variants would be called '{label}'. Change one.")
        return labels

    def _known(self, name: str, key: str, *, rung: bool = False) -> str:
        choices = self.rungs if rung else self.drafts
        if name not in choices:
            kind = "rung" if rung else "variant"
            where = where_of(name, self.path)
            raise InputError(f"{where}: {key}: there is no {kind} '{name}'. {suggest(name, choices)}")
        return str(name)

    def _add(self, name: str, draft: Draft) -> None:
        if name in self.drafts:
            raise InputError(f"{draft.where}: the name '{name}' is taken, at {self.drafts[name].where}.")
        self.drafts[str(name)] = draft

    def _add_rungs(self) -> None:
        before = None
        for place, (name, layer) in enumerate(self.rungs.items(), 1):
            self._add(name, Draft("rung", where_of(name, self.path), before, (layer,), rung=place))
            before = str(name)

    def _undoable(self, name: str, key: str) -> str:
        rungs = list(self.rungs)
        if rungs.index(self._known(name, key, rung=True)) > rungs.index(self.full):
            where = where_of(name, self.path)
            raise InputError(f"{where}: {key}: {name} is above the full rung, {self.full}. Set 'full: {name}'.")
        return str(name)

    def _without(self, undone: tuple[str, ...]) -> tuple[Layer, ...]:
        rungs = list(self.rungs)
        return tuple(self.rungs[name] for name in rungs[: rungs.index(self.full) + 1] if name not in undone)

    def _add_removals(self) -> None:
        for rung in self.file.removal:
            undone = (self._undoable(rung, "removal"),)
            name = f"{self.full}-no-{rung}"
            self._add(name, Draft("removal", where_of(rung, ""), None, self._without(undone), undone=undone))
            self.comparisons.append(pair("removal", name, self.full))

    def _add_crossing(self) -> None:
        written = self.file.crossing
        if not written:
            return
        where = where_of(next(iter(written)), self.path)
        if len(written) > MAX_FACTORS:
            raise InputError(f"{where}: crossing: {len(written)} factors are over the limit of {MAX_FACTORS}.")
        factors = {
            check_name(factor, "factor", where): [self._undoable(rung, "crossing") for rung in rungs]
            for factor, rungs in written.items()
        }
        crossed = [rung for rungs in factors.values() for rung in rungs]
        if not all(factors.values()) or len(set(crossed)) < len(crossed):
            raise InputError(f"{where}: crossing: each factor needs rungs of its own, as in {{norm: [R2, R3]}}.")
        cells = {}
        for switches in product((False, True), repeat=len(factors)):
            cell = dict(zip(factors, switches, strict=True))
            undone = tuple(rung for factor, on in cell.items() if not on for rung in factors[factor])
            name = "-".join(["x", *(f"{factor}{int(on)}" for factor, on in cell.items())])
            self._add(name, Draft("cell", where, None, self._without(undone), undone=undone))
            cells[name] = cell
        for size in range(1, len(factors) + 1):
            for term in combinations(factors, size):
                # The effect of a set of factors is 2^(1−k) · Σ over cells of (the product of their ±1 codes) · y.
                weights = {
                    name: 2.0 ** (1 - len(factors)) * prod(1 if cell[factor] else -1 for factor in term)
                    for name, cell in cells.items()
                }
                self.comparisons.append(Comparison("factorial", " × ".join(term), "", weights, factors=term))

    def _add_variants(self) -> None:
        path = self.path
        entries = self.file.variants
        for name, entry in entries.items():
            layers = (make_layer(entry.set, path.parent),)
            draft = Draft("variant", where_of(name, path), entry.start, layers, match=entry.match)
            self._add(check_name(name, "variant", path), draft)
        for name, entry in entries.items():
            if entry.match:
                targets = [target for target in (entry.match.parameters, entry.match.flops) if target]
                if len(targets) != 1:
                    raise InputError(f"{where_of(name, path)}: match needs one of 'parameters:' and 'flops:'.")
                self._known(targets[0], "match")
            baselines = []
            if entry.start:
                start = self._known(entry.start, "from")
                if entry.compare:
                    baselines.append(start)
            baselines += [self._known(other, "versus") for other in entry.versus]
            if name in baselines:
                raise InputError(f"{where_of(name, path)}: {name} refers to itself in a circle. Name another variant.")
            for baseline in dict.fromkeys(baselines):
                matches = (entry.match, self.drafts[baseline].match)
                by_flops = any(match and match.flops for match in matches)
                self.comparisons.append(pair("control", name, baseline, final_steps=by_flops))
