"""From sweep files and the command line's options to plans."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from langdit import registry
from langdit.config.adaptive import Until
from langdit.config.content_hashes import ContentHasher
from langdit.config.faults import describe_fault
from langdit.config.layers import parse_overrides, pointing_at
from langdit.config.resolve import resolve
from langdit.config.settings import RunSpec
from langdit.config.source_files import SourceFiles
from langdit.config.sweep_file import SCALES, check_name, load_scale, load_sweep_files, parse_seeds
from langdit.config.yaml_file import where_of
from langdit.errors import InputError, suggest
from langdit.registry.plugin import Plugin
from langdit.registry.plugin_code import activate_for_planning
from langdit.registry.plugin_search import grouped
from langdit.sweep.comparison import Comparison
from langdit.sweep.outside import OutsideSamples
from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import Run
from langdit.sweep.variants.builder import VariantBuilder
from langdit.sweep.variants.checks import check_variants
from langdit.sweep.variants.design import Design
from langdit.sweep.variants.grid import points_of, refuse_clashes, refuse_twin_points
from langdit.sweep.variants.tuning import tuning_of
from langdit.sweep.variants.variant import Variant, planned_runs
from langdit.values import ambiguous_ratio, as_list


@dataclass(frozen=True)
class Overrides:
    """The command line's options, which go on top of the sweep files."""

    scale: str | None = None
    seeds: str | None = None
    only: str | None = None
    assignments: Sequence[str] = ()
    """The `key=value` of each `--set`."""
    within: str | None = None

    @property
    def changes_runs(self) -> bool:
        """Whether they may ask for other runs or evaluations, and do not just select among them."""
        return self.scale is not None or self.seeds is not None or bool(self.assignments)

    def merged_with(self, later: "Overrides") -> "Overrides":
        """These options with later ones on top."""
        given = {name: value for name, value in vars(later).items() if value is not None}
        return replace(replace(self, **given), assignments=(*self.assignments, *later.assignments))


def scale_spec(scale: str, overrides: Sequence[str] = ()) -> RunSpec:
    """The spec of a scale with `key=value` overrides, outside any sweep."""
    sources = SourceFiles(folder=SCALES)  # A bundled scale is read even where the current folder is gone.
    _, layers = load_scale(scale, Path(), sources)
    layers = [*layers, parse_overrides(overrides)]
    hasher = ContentHasher()
    spec, _ = resolve(layers, hasher)
    if spec.train.init_from.path or spec.train.freeze:
        from langdit.sweep.variants.starting_weights import plan_start

        with pointing_at(layers):
            plan_start(spec, hasher, sources)  # So that what a sweep refuses is refused here too.
    return spec


def plan_sweeps(
    references: Sequence[str],
    overrides: Overrides | None = None,
    remembered: Mapping[str, str] | None = None,
    sources: SourceFiles | None = None,
) -> list[SweepPlan]:
    """Makes the plan of each sweep. It loads their plugins, and raises InputError for anything wrong in them.

    Args:
        references: Sweep files, or the names of shipped sweeps.
        overrides: The command line's options.
        remembered: The `file_hashes` of earlier plans, which stand in for local files that are gone.
        sources: Copies to read in place of the files. Whatever else is read is added to it.
    """
    overrides = overrides or Overrides()
    sources = sources or SourceFiles()
    designs = {}
    for reference in references:
        design = Design(load_sweep_files(reference, Path(), sources), sources.bases)
        designs[design.path.resolve()] = design
    hasher = ContentHasher({**(remembered or {}), **sources.remembered}, sources)
    plans = [_plan(design, overrides, hasher, sources) for design in designs.values()]
    _refuse_namesakes([member for plan in plans for plugin in plan.plugins for member in plugin.members])
    paths: dict[str, Path] = {}
    for plan, design in zip(plans, designs.values(), strict=True):
        if plan.name in paths:
            raise InputError(f"{design.path}: name: '{plan.name}' is also the name of {paths[plan.name]}. Rename one.")
        paths[plan.name] = design.path
    return select_variants(plans, overrides.only)


def select_variants(plans: Sequence[SweepPlan], only: str | None) -> list[SweepPlan]:
    """Narrows plans to the variants that `--only` names, with their parents. A plan that has none is dropped."""
    if only is None:
        return list(plans)
    names = parse_variant_names(only, [run for plan in plans for run in plan.variants.values()], "--only")
    narrowed = [replace(plan, only=frozenset(plan.with_parents(names))) for plan in plans]
    return [plan for plan in narrowed if plan.only]


def _activate_plugins(design: Design, sources: SourceFiles) -> tuple[Plugin, ...]:
    listed = []
    for entry, folder in design.plugins:
        try:
            listed.append(sources.plugin(str(entry.path), folder, [str(file) for file in entry.files]))
        except InputError as error:
            raise InputError(f"{where_of(entry.path, design.path)}: plugins: {error}") from None
    plugins = grouped(listed, sources.plugin)
    activate_for_planning(plugins, sources.fetch)
    registry.refuse_clashes(plugin.digest for plugin in plugins)
    return plugins


def _refuse_namesakes(plugins: Sequence[Plugin]) -> None:
    """Python holds one module of a name, so the later one would stand in for both."""
    first: dict[str, Plugin] = {}
    for plugin in plugins:
        other = first.setdefault(plugin.package, plugin)
        if other.digest != plugin.digest and other.source_digest == plugin.source_digest:
            raise InputError(
                f"plugins: these sweeps give {plugin.label} different files or helper modules. Give it the same ones, "
                "or give the sweeps to separate commands."
            )
        if other.digest != plugin.digest:
            raise InputError(
                f"plugins: there are two modules called '{plugin.package}', in {other.folder} and in {plugin.folder}. "
                "Rename one, list them as .py files, or give their sweeps to separate commands."
            )


def _compared_steps(variants: Sequence[Variant], comparisons: Sequence[Comparison]) -> tuple[int, ...]:
    """The steps that tables read: `report.step`, and the last of each variant and comparison.

    Every variant gets the full number of samples at these steps.
    """
    steps = {variant.name: set(variant.spec.evaluated_steps) for variant in variants}
    common = [set.intersection(*(steps[name] for name in comparison.weights)) for comparison in comparisons]
    compared = {max(each) for each in (*steps.values(), *common) if each}
    for variant in variants:
        compared.add(variant.spec.train.steps)
        if variant.spec.report.step:
            compared.add(variant.spec.report.step)
    return tuple(sorted(compared))


def _at_point(comparison: Comparison, variants: Mapping[str, Variant]) -> Comparison:
    """The comparison among the variants of one grid point."""
    grid = next(iter(variants.values())).grid_label
    weights = {variants[name].name: weight for name, weight in comparison.weights.items()}
    if comparison.factors:
        term = f"{comparison.variant},{grid}" if grid else comparison.variant
        return replace(comparison, variant=term, weights=weights, grid=grid)
    variant = variants[comparison.variant].name
    baseline = variants[comparison.baseline].name
    return replace(comparison, variant=variant, baseline=baseline, weights=weights, grid=grid)


def until_with(until: Until | None, within: str | None) -> Until | None:
    """The sweep's `until` with `--within` applied, or a new one if the sweep has none."""
    if within is None:
        return until
    caps = until.model_dump() if until else {}
    try:
        return Until.model_validate(caps | {"within": within})
    except ValidationError as error:
        raise InputError(f"--within {within}: {describe_fault(error.errors()[0])}") from None


def _refuse_idle_rule(until: Until, spec: RunSpec, comparisons: Sequence[Comparison], where: str) -> None:
    if not comparisons:
        raise InputError(f"{where}: the sweep compares nothing, so it has no interval to narrow.")
    problem = ambiguous_ratio(until.within)
    if problem and spec.contrasted_metrics[spec.report.metric].logarithmic:
        raise InputError(f"{where}: {problem}")


def _outside_samples(
    design: Design, variants: Sequence[Variant], hasher: ContentHasher, sources: SourceFiles
) -> tuple[OutsideSamples, ...]:
    taken = {name for variant in variants for name in (variant.name, variant.label)}
    found = []
    for name, written in design.file.outside.items():
        where = where_of(name, design.path)
        if check_name(name, "row", design.path) in taken:
            raise InputError(f"{where}: outside: '{name}' is a variant. Give the other system another name.")
        try:
            file = sources.outside_file(Path(hasher.locate("outside", written, design.path.parent)))
        except InputError as error:
            raise InputError(f"{where}: outside: {error}") from None
        found.append(OutsideSamples(name=str(name), file=file))
    return tuple(found)


def _plan(design: Design, overrides: Overrides, hasher: ContentHasher, sources: SourceFiles) -> SweepPlan:
    name = check_name(design.file.name or design.path.stem, "sweep", design.path)
    if overrides.scale:
        scale, scale_layers = load_scale(overrides.scale, Path(), sources)
    else:
        scale, scale_layers = load_scale(*design.scale, sources)
    if overrides.seeds is None:
        seeds = parse_seeds(design.seeds, design.path)
    else:
        seeds = parse_seeds(tuple(as_list(overrides.seeds)), "--seeds")
    until = until_with(design.file.until, overrides.within)
    most_seeds = max(len(seeds), until.max_seeds) if until else len(seeds)
    tuning = tuning_of(design, seeds)
    most_tuning_runs = tuning.max_values * len(tuning.seeds) if tuning else 0
    points = points_of(design, len(design.to_run) * (most_seeds + most_tuning_runs))
    set_layer = parse_overrides(overrides.assignments, sources.folder)
    one_point_a_size = {point.size: point for point in points}
    for point in one_point_a_size.values():
        refuse_clashes(design, point, set_layer)

    plugins = _activate_plugins(design, sources)
    common = [*scale_layers, *design.common, set_layer]
    with registry.preferring(plugin.digest for plugin in plugins):
        built = [(point, VariantBuilder(design, common, point, hasher, sources).build(tuning)) for point in points]
    refuse_twin_points(built)
    variants = [variant for _, at_point in built for variant in at_point.values()]
    comparisons = [_at_point(each, at_point) for _, at_point in built for each in design.comparisons]
    if until:
        where = "--within" if overrides.within else f"{design.path}: until"
        _refuse_idle_rule(until, variants[0].spec, comparisons, where)
    check_variants(variants)

    compared_steps = _compared_steps(variants, comparisons)
    return SweepPlan(
        name=name,
        scale=scale,
        description=str(design.file.description or "").strip(),
        seeds=seeds,
        all_comparisons=tuple(comparisons),
        planned=planned_runs(name, scale, variants, seeds, compared_steps, len(design.rungs)),
        plugins=plugins,
        file_hashes=hasher.found,
        until=until,
        builds_on=design.builds_on,
        not_taken_over=design.not_taken_over,
        outside=_outside_samples(design, variants, hasher, sources),
    )


def parse_variant_names(written: str, runs: Sequence[Run], flag: str) -> set[str]:
    """Reads a comma-separated list of variants. A name without grid values stands for all of its points.

    Names may hold commas themselves, so the longest that matches wins. `flag` is the option's name, for messages.
    """
    known = dict.fromkeys(name for run in runs for name in (run.variant, run.base_variant))
    pieces = written.split(",")
    names = set()
    while pieces:
        joined = (",".join(pieces[:count]).strip() for count in range(len(pieces), 0, -1))
        name = next((candidate for candidate in joined if candidate in known), None)
        if name is None:
            raise InputError(f"{flag}: there is no variant '{pieces[0]}'. {suggest(pieces[0], known)}")
        names.add(name)
        del pieces[: name.count(",") + 1]
    return {run.variant for run in runs if {run.variant, run.base_variant} & names}
