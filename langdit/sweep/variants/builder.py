"""Resolving a design's drafts into variants at one size and grid value."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from langdit.config.content_hashes import ContentHasher
from langdit.config.dotted import flatten, show
from langdit.config.evaluations import inapplicable
from langdit.config.layers import Layer, Setting, pointing_at
from langdit.config.overlaps import refuse_leaks
from langdit.config.resolve import resolve
from langdit.config.source_files import SourceFiles
from langdit.config.yaml_file import where_of
from langdit.errors import InputError, suggest
from langdit.sweep.start import Start
from langdit.sweep.variants.continuation import continued_start, why_not_continued
from langdit.sweep.variants.design import Design, Draft
from langdit.sweep.variants.grid import Point
from langdit.sweep.variants.matching import solve
from langdit.sweep.variants.replacements import without_replaced_options
from langdit.sweep.variants.tuning import Tuning, plan_search
from langdit.sweep.variants.variant import SIZE, Match, Quantity, Variant, grid_label, mix_label


def _budget(variant: Variant, quantity: Quantity) -> float:
    return variant.parameters if quantity == "parameters" else variant.flops_at(variant.spec.train.steps)


class VariantBuilder:
    """Resolves a design's drafts at one point. `common` are the layers of the scale, `set` and `--set`."""

    def __init__(
        self, design: Design, common: list[Layer], point: Point, hasher: ContentHasher, sources: SourceFiles
    ) -> None:
        self._design = design
        self._common = [*common, point.size_layer, point.grid]
        self._point = point
        self._hasher = hasher
        self._sources = sources
        self._built: dict[str, Variant] = {}
        self._layers: dict[str, list[Layer]] = {}

    def build(self, tuning: Tuning | None) -> dict[str, Variant]:
        """Builds the variants to run, and those that they continue from, by their names in the file."""
        to_run = set(self._design.to_run)
        for name in self._design.to_run:
            link = self._build(name, ()).parent
            while link is not None:
                to_run.add(link.base_name)
                link = link.parent
        self._refuse_twins(to_run)
        variants = [self._built[name] for name in self._design.drafts if name in to_run]
        return {each.base_name: self._with_search(each, tuning) if tuning else each for each in variants}

    def _with_search(self, variant: Variant, tuning: Tuning) -> Variant:
        name = variant.base_name

        def with_layer(layer: Layer) -> Variant:
            return replace(self._resolve(name, [*self._layers[name], layer], (name,)), start=variant.start)

        return replace(variant, search=plan_search(tuning, variant, with_layer))

    def _build(self, name: str, chain: tuple[str, ...]) -> Variant:
        """Builds one variant. `chain` holds those that are waiting for it, to detect circles."""
        if name in self._built:
            return self._built[name]
        draft = self._design.drafts[name]
        if name in chain:
            circle = " -> ".join((*chain[chain.index(name) :], name))
            raise InputError(f"{draft.where}: the variants refer to each other in a circle: {circle}.")
        chain = (*chain, name)
        start = self._build(draft.start, chain) if draft.start else None
        inherited = self._layers[draft.start] if draft.start else []
        layers = without_replaced_options([*inherited, *draft.layers])
        variant = self._resolve(name, layers, chain)
        match = None
        if draft.match:
            match = self._match(variant, draft, layers, chain)
            layers.append({match.by: Setting(match.value, draft.where, Path())})
            variant = self._resolve(name, layers, chain)
        variant = replace(variant, role=draft.role, rung=draft.rung, match=match, start=self._start(variant, layers))
        self._layers[name] = layers
        variant = replace(variant, change=self._describe(variant, draft))
        self._built[name] = variant
        self._refuse_inapplicable(variant, draft)
        self._refuse_idle(variant, draft, start)
        return variant

    def _resolve(self, name: str, layers: list[Layer], chain: tuple[str, ...]) -> Variant:
        spec, content_hashes = resolve([*self._common, *layers], self._hasher, f"in {name}, ")
        flat = flatten(spec)
        size = {SIZE: self._point.size} if self._point.size else {}
        grid = size | {key: flat.get(key) for key in self._point.grid}
        if grid.get("data.mix"):
            grid["data.mix"] = mix_label(self._point.grid["data.mix"].value)
        suffix = f",{grid_label(grid)}" if grid else ""
        label = self._design.labels[name] + suffix if name in self._design.labels else ""
        written_at = {key: setting.where for layer in (*self._common, *layers) for key, setting in layer.items()}
        variant = Variant(
            f"{name}{suffix}", spec, content_hashes, base_name=str(name), label=label, grid=grid, written_at=written_at
        )
        return replace(variant, parent=self._parent(variant, chain)) if spec.train.continue_from else variant

    def _start(self, variant: Variant, layers: list[Layer]) -> Start:
        train = variant.spec.train
        if not (train.init_from.path or train.freeze or (variant.parent and variant.parent.start.file)):
            return Start()
        from langdit.sweep.variants.starting_weights import plan_start  # Here, so that other plans need no torch.

        with pointing_at([*self._common, *layers], f"in {variant.base_name}, "):
            start = plan_start(variant.spec, self._hasher, self._sources)
            return continued_start(start, variant.parent) if variant.parent else start

    def _parent(self, child: Variant, chain: tuple[str, ...]) -> Variant:
        drafts = self._design.drafts
        link = child.spec.train.continue_from
        assert link is not None
        prefix = f"{drafts[child.base_name].where}: train.continue_from:"
        if link.variant not in drafts:
            raise InputError(f"{prefix} there is no variant '{link.variant}'. {suggest(link.variant, drafts)}")
        parent = self._build(link.variant, chain)
        first = parent.spec.train.first_step
        last = parent.spec.train.last_step
        if not first < link.step <= last:
            raise InputError(
                f"{prefix} {link.variant} trains steps {first + 1} to {last}, so it has no step {link.step}."
            )
        problem = why_not_continued(child, parent)
        if problem:
            raise InputError(f"{prefix} {problem}")
        self._refuse_inherited_leaks(child, parent, prefix)
        return parent

    def _refuse_inherited_leaks(self, child: Variant, parent: Variant | None, prefix: str) -> None:
        """A continued run has also trained on the corpora of the runs before it."""
        data = child.spec.data
        while parent is not None:
            try:
                if data.mix or data.held_out or parent.spec.data.mix:
                    refuse_leaks(data, child.content_hashes, parent.spec.data, parent.content_hashes, self._hasher)
            except InputError as error:
                raise InputError(f"{prefix} through {parent.base_name}, {error}") from None
            parent = parent.parent

    def _match(self, variant: Variant, draft: Draft, layers: list[Layer], chain: tuple[str, ...]) -> Match:
        entry = draft.match
        assert entry is not None
        by = str(entry.by)
        where = where_of(entry.by, draft.where)
        target_name = str(entry.parameters or entry.flops)
        quantity: Quantity = "parameters" if entry.parameters else "flops"
        target = _budget(self._build(target_name, chain), quantity)
        whole = {key: value for key, value in flatten(variant.spec).items() if type(value) is int}
        if by not in whole:
            raise InputError(f"{where}: match: '{by}' is not a whole-number setting. {suggest(by, whole)}")

        obstacles: list[str] = []

        def budget(value: int) -> float | None:
            tried = [*layers, {by: Setting(value, where, Path())}]
            try:
                return _budget(self._resolve(variant.base_name, tried, chain), quantity)
            except InputError as error:
                obstacles.append(str(error))
                return None

        value = solve(budget, max(whole[by], 1), target)
        if value is None:
            reason = (
                f"Nearer values are refused: {obstacles[-1]}" if obstacles else "They do not grow with it that far."
            )
            raise InputError(f"{where}: match: no {by} gives the {quantity} of {target_name}. {reason}")
        mismatch = (budget(value) or 0) / target - 1
        return Match(quantity, target_name, by, value, mismatch)

    def _describe(self, variant: Variant, draft: Draft) -> str:
        if draft.role in ("removal", "cell"):
            return f"{self._design.full} without {', '.join(draft.undone)}" if draft.undone else self._design.full
        flat = flatten(variant.spec)
        changes = [f"{key}: {show(flat.get(key))}" for layer in draft.layers for key in layer]
        if variant.match:
            changes.append(f"{variant.match.by}: {variant.match.value} ({variant.match})")
        described = ", ".join(changes) or "baseline"
        return f"{draft.start} + {described}" if draft.role == "variant" and draft.start else described

    def _refuse_inapplicable(self, variant: Variant, draft: Draft) -> None:
        """A variant passes over what it inherits and cannot use, but not what was written for it."""
        own = {key: setting for layer in draft.layers for key, setting in layer.items()}
        for (key, _), reason in inapplicable(variant.spec).items():
            if key in own and draft.role in ("rung", "variant"):
                raise InputError(f"{own[key].where}: in {variant.base_name}, {reason}")

    def _refuse_idle(self, variant: Variant, draft: Draft, start: Variant | None) -> None:
        if draft.role == "rung" and start is not None and variant.experiment == start.experiment:
            raise InputError(
                f"{draft.where}: rung {variant.base_name} changes nothing: it is the same as {draft.start}. "
                "Give it a setting that differs, or remove it."
            )
        if draft.undone and variant.experiment == self._build(self._design.full, ()).experiment:
            raise InputError(
                f"{draft.where}: undoing {', '.join(draft.undone)} changes nothing in {self._design.full}, "
                "because a later rung sets the same. Undo that rung instead."
            )

    def _refuse_twins(self, to_run: set[str]) -> None:
        """Derived variants may be aliases of others, but two equal ones that were written out are a mistake."""
        seen: dict[tuple[Any, ...], str] = {}
        for name, draft in self._design.drafts.items():
            if name in to_run and draft.role in ("rung", "variant") and not draft.match:
                twin = seen.setdefault(self._built[name].experiment, name)
                if twin != name:
                    raise InputError(
                        f"{draft.where}: {name} has the same training and evaluation settings as {twin}. "
                        "Change one, or remove it."
                    )
