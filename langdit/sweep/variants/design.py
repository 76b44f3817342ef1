"""The variants and comparisons that a sweep file describes, before any setting is resolved."""

from dataclasses import dataclass, field
from itertools import combinations, product
from math import prod

from langdit.config.resolve import Layer, make_layer
from langdit.config.sweep_file import LoadedSweep, MatchEntry, check_name
from langdit.config.yaml_file import where_of
from langdit.errors import InputError, suggest
from langdit.sweep.comparison import Comparison, ladder_comparisons, pair
from langdit.sweep.variants.variant import Role

MAX_FACTORS = 8


@dataclass(frozen=True)
class Draft:
    """A variant as the layers that it adds to the variant it starts from."""

    role: Role
    where: str
    start: str | None
    layers: tuple[Layer, ...]
    rung: int | None = None
    undone: tuple[str, ...] = ()
    cell: dict[str, bool] = field(default_factory=dict)
    match: MatchEntry | None = None


class Design:
    def __init__(self, loaded: LoadedSweep) -> None:
        self._loaded = loaded
        self.drafts: dict[str, Draft] = {}
        self.comparisons: list[Comparison] = []
        file = loaded.file
        self._add_rungs()
        self.full = self._known(loaded.full, "full", rung=True) if loaded.full else next(reversed(loaded.rungs), "")
        self._add_removals()
        self._add_crossing()
        self._add_variants()
        if not self.drafts:
            raise InputError(f"{loaded.path}:1: the sweep has nothing to run. Add a 'ladder:' or 'variants:'.")
        has_controls = file.removal or file.crossing or file.variants
        runs_ladder = not isinstance(file.ladder, str) or file.rungs or not has_controls
        if runs_ladder:
            self.comparisons[:0] = ladder_comparisons(list(loaded.rungs))
        compared = {name for comparison in self.comparisons for name in comparison.weights}
        self.wanted = [
            name for name, draft in self.drafts.items() if runs_ladder or draft.role != "rung" or name in compared
        ]
        self.labels = self._labels()

    def _labels(self) -> dict[str, str]:
        path, written = self._loaded.path, self._loaded.labels
        labels = {self._known(name, "labels"): check_name(label, "label", path) for name, label in written.items()}
        shown = [labels.get(name, name) for name in self.drafts]
        for name, label in written.items():
            if shown.count(label) > 1:
                raise InputError(f"{where_of(name, path)}: labels: two variants would be called '{label}'. Change one.")
        return labels

    def _known(self, name: str, key: str, *, rung: bool = False) -> str:
        choices = self._loaded.rungs if rung else self.drafts
        if name not in choices:
            kind = "rung" if rung else "variant"
            where = where_of(name, self._loaded.path)
            raise InputError(f"{where}: {key}: there is no {kind} '{name}'. {suggest(name, choices)}")
        return str(name)

    def _add(self, name: str, draft: Draft) -> None:
        if name in self.drafts:
            raise InputError(f"{draft.where}: the name '{name}' is taken, at {self.drafts[name].where}.")
        self.drafts[str(name)] = draft

    def _add_rungs(self) -> None:
        before = None
        for place, (name, layer) in enumerate(self._loaded.rungs.items(), 1):
            self._add(name, Draft("rung", where_of(name, self._loaded.path), before, (layer,), rung=place))
            before = str(name)

    def _undoable(self, name: str, key: str) -> str:
        rungs = list(self._loaded.rungs)
        if rungs.index(self._known(name, key, rung=True)) > rungs.index(self.full):
            where = where_of(name, self._loaded.path)
            raise InputError(f"{where}: {key}: {name} is above the full rung, {self.full}. Set 'full: {name}'.")
        return str(name)

    def _without(self, undone: tuple[str, ...]) -> tuple[Layer, ...]:
        rungs = list(self._loaded.rungs)
        return tuple(self._loaded.rungs[name] for name in rungs[: rungs.index(self.full) + 1] if name not in undone)

    def _add_removals(self) -> None:
        for rung in self._loaded.file.removal:
            undone, name = (self._undoable(rung, "removal"),), f"{self.full}-no-{rung}"
            self._add(name, Draft("removal", where_of(rung, ""), None, self._without(undone), undone=undone))
            self.comparisons.append(pair("removal", name, self.full))

    def _add_crossing(self) -> None:
        written = self._loaded.file.crossing
        if not written:
            return
        where = where_of(next(iter(written)), self._loaded.path)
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
            self._add(name, Draft("cell", where, None, self._without(undone), undone=undone, cell=cell))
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
        path, entries = self._loaded.path, self._loaded.file.variants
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
            start = [self._known(entry.start, "from")] if entry.start else []
            baselines = [*(start if entry.compare else []), *(self._known(other, "versus") for other in entry.versus)]
            if name in baselines:
                raise InputError(f"{where_of(name, path)}: {name} refers to itself in a circle. Name another variant.")
            for baseline in dict.fromkeys(baselines):
                matches = (entry.match, self.drafts[baseline].match)
                by_flops = any(match and match.flops for match in matches)
                self.comparisons.append(pair("control", name, baseline, final_steps=by_flops))
