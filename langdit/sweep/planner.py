"""From sweep files and command-line choices to validated sweeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from langdit.config.adaptive import Until
from langdit.config.content_hashes import ContentHasher
from langdit.config.evaluations import inapplicable
from langdit.config.resolve import describe_fault, parse_overrides, resolve
from langdit.config.settings import RunSpec
from langdit.config.source_files import SourceFiles
from langdit.config.sweep_file import SCALES, LoadedSweep, check_name, load_scale, load_sweep_file, parse_seeds
from langdit.config.yaml_file import where_of
from langdit.errors import InputError, suggest
from langdit.registry import table as registry
from langdit.registry.metrics import MATCHED, Metric
from langdit.registry.plugin_code import Plugin, activate_for_planning, grouped
from langdit.sweep.comparison import Comparison
from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import Run
from langdit.sweep.variants.builder import VariantBuilder
from langdit.sweep.variants.design import Design
from langdit.sweep.variants.grid import points_of, refuse_clashes, refuse_twin_points
from langdit.sweep.variants.variant import Sweep, Variant, planned_runs
from langdit.values import as_list, doubtful_ratio

P = TypeVar("P", bound=SweepPlan)


@dataclass(frozen=True)
class Overrides:
    """What the command line says on top of the files."""

    scale: str | None = None
    seeds: str | None = None
    only: str | None = None
    overrides: Sequence[str] = ()
    within: str | None = None

    @property
    def change_the_runs(self) -> bool:
        return self.scale is not None or self.seeds is not None or bool(self.overrides)

    def under(self, later: "Overrides") -> "Overrides":
        given = {name: value for name, value in vars(later).items() if value is not None}
        return replace(replace(self, **given), overrides=(*self.overrides, *later.overrides))


def scale_spec(scale: str, overrides: Sequence[str] = ()) -> RunSpec:
    """The spec of a scale's first rung, outside any sweep."""
    sources = SourceFiles(folder=SCALES)  # A bundled scale is read even where the current folder is gone.
    return resolve([*load_scale(scale, Path(), sources)[1], parse_overrides(overrides)], ContentHasher())[0]


def plan_sweeps(
    references: Sequence[str],
    choices: Overrides | None = None,
    remembered: Mapping[str, str] | None = None,
    sources: SourceFiles | None = None,
) -> list[Sweep]:
    """`remembered` holds earlier pins of local files, which stand in for those that are gone."""
    choices, sources = choices or Overrides(), sources or SourceFiles()
    contents = ContentHasher(remembered, sources.folder)
    loaded = {}
    for reference in references:
        file = load_sweep_file(reference, Path(), sources)
        loaded[file.path.resolve()] = file
    sweeps = [_expand(file, choices, contents, sources) for file in loaded.values()]
    _refuse_namesakes([plugin for sweep in sweeps for plugin in sweep.plugins])
    paths: dict[str, Path] = {}
    for sweep, file in zip(sweeps, loaded.values(), strict=True):
        if sweep.name in paths:
            raise InputError(f"{file.path}: name: '{sweep.name}' is also the name of {paths[sweep.name]}. Rename one.")
        paths[sweep.name] = file.path
    return selected(sweeps, choices.only)


def selected(sweeps: Sequence[P], only: str | None) -> list[P]:
    if only is None:
        return list(sweeps)
    names = parse_variant_names(only, [run for sweep in sweeps for run in sweep.described.values()], "--only")
    return [replace(sweep, only=frozenset(kept)) for sweep in sweeps if (kept := sweep.with_parents(names))]


def _activate_plugins(loaded: LoadedSweep, sources: SourceFiles) -> tuple[Plugin, ...]:
    listed = []
    for reference, folder in loaded.plugins:
        try:
            listed.append(sources.plugin(str(reference), folder))
        except InputError as error:
            raise InputError(f"{where_of(reference, loaded.path)}: plugins: {error}") from None
    plugins = grouped(listed)
    activate_for_planning(plugins)
    registry.refuse_clashes(plugin.digest for plugin in plugins)
    return plugins


def _refuse_namesakes(plugins: Sequence[Plugin]) -> None:
    """Python holds one module of a name, so the later one would stand in for both."""
    first: dict[str, Plugin] = {}
    for plugin in plugins:
        other = first.setdefault(plugin.package, plugin)
        if other.digest != plugin.digest:
            raise InputError(
                f"plugins: there are two modules called '{plugin.package}', in {other.folder} and in {plugin.folder}. "
                "Rename one, list them as .py files, or give their sweeps to separate commands."
            )


def _refuse_unused(variants: Sequence[Variant]) -> None:
    """An evaluation setting may serve only some formulations of a sweep, but it must serve one."""
    used = {("eval.ode_rows", "") for variant in variants if variant.evaluations[0].ode_rows}
    for variant in variants:
        asked = {("eval.sampler", part.name) for part in variant.spec.chosen("sampler")}
        used |= asked - inapplicable(variant.spec).keys()
    for variant in variants:
        for request, reason in inapplicable(variant.spec).items():
            if request not in used:
                raise InputError(f"{variant.written_at[request[0]]}: in {variant.base_name}, {reason}")


def _refuse_two_meanings(variants: Sequence[Variant]) -> None:
    """A metric is one column, so it must be the same measurement for every variant."""
    first: dict[str, Metric] = {}
    for variant in variants:
        for metric in variant.metrics:
            other = first.setdefault(metric.label, metric)
            if other != metric:
                problem = f"has the label of {other.name}" if other.name != metric.name else "has other options"
                raise InputError(
                    f"{variant.written_at['eval.metrics']}: in {variant.name}, the metric {metric.name} {problem}, "
                    "so one column would hold two measurements. Give each its own name and label."
                )


def _refuse_one_temperature(variants: Sequence[Variant]) -> None:
    for variant in variants:
        headline, own = variant.spec.report.metric, [metric.name for metric in variant.metrics]
        matched = headline in [metric.name for metric in MATCHED] and headline not in own
        if matched and len(variant.spec.eval.temperature) < 2:
            raise InputError(
                f"{variant.written_at['report.metric']}: report.metric: {headline} is read between temperatures, and "
                f"{variant.base_name} has one. Give eval.temperature a list, such as [1, 0.9, 1.1, 1.25]."
            )


def _compared_steps(variants: Mapping[str, Variant], comparisons: Sequence[Comparison]) -> tuple[int, ...]:
    """`report.step`, and the last step of each variant and of each comparison. They hold for all, to stay alike."""
    steps = {name: set(variant.spec.evaluated_steps) for name, variant in variants.items()}
    common = [set.intersection(*(steps[name] for name in comparison.weights)) for comparison in comparisons]
    named = [(variant.spec.report.step, variant.spec.train.steps) for variant in variants.values()]
    return tuple(sorted({max(each) for each in (*steps.values(), *common) if each} | set(filter(None, chain(*named)))))


def _at_point(comparison: Comparison, variants: Mapping[str, Variant]) -> Comparison:
    """The comparison among the variants of one grid point."""
    label = next(iter(variants.values())).grid_label
    weights = {variants[name].name: weight for name, weight in comparison.weights.items()}
    if comparison.factors:
        return replace(
            comparison, variant=",".join(filter(None, [comparison.variant, label])), weights=weights, grid=label
        )
    variant, baseline = variants[comparison.variant].name, variants[comparison.baseline].name
    return replace(comparison, variant=variant, baseline=baseline, weights=weights, grid=label)


def rule_with(until: Until | None, within: str | None) -> Until | None:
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
    if spec.contrasted_metrics[spec.report.metric].logarithmic and (doubt := doubtful_ratio(until.within)):
        raise InputError(f"{where}: {doubt}")


def _expand(loaded: LoadedSweep, choices: Overrides, contents: ContentHasher, sources: SourceFiles) -> Sweep:
    name = check_name(loaded.file.name or loaded.path.stem, "sweep", loaded.path)
    scale, scale_layers = load_scale(*((choices.scale, Path()) if choices.scale else loaded.scale), sources)
    if choices.seeds is None:
        seeds = parse_seeds(loaded.seeds, loaded.path)
    else:
        seeds = parse_seeds(tuple(as_list(choices.seeds)), "--seeds")
    design = Design(loaded)
    until = rule_with(loaded.file.until, choices.within)
    points = points_of(loaded, len(design.wanted) * max(len(seeds), until.max_seeds if until else 0))
    overrides = parse_overrides(choices.overrides, sources.folder)
    for point in {point.size: point for point in points}.values():
        refuse_clashes(design, point, overrides)
    plugins, common = _activate_plugins(loaded, sources), [*scale_layers, loaded.common, overrides]
    with registry.preferring(plugin.digest for plugin in plugins):
        built = [(point, VariantBuilder(design, common, point, contents).build_wanted()) for point in points]
    refuse_twin_points(built)
    variants = {variant.name: variant for _, at_point in built for variant in at_point.values()}
    comparisons = [_at_point(each, at_point) for _, at_point in built for each in design.comparisons]
    if until:
        where = "--within" if choices.within else f"{loaded.path}: until"
        _refuse_idle_rule(until, next(iter(variants.values())).spec, comparisons, where)
    _refuse_unused(list(variants.values()))
    _refuse_two_meanings(list(variants.values()))
    _refuse_one_temperature(list(variants.values()))
    return Sweep(
        name=name,
        scale=scale,
        description=str(loaded.file.description or "").strip(),
        seeds=seeds,
        all_variants=tuple(variants.values()),
        all_comparisons=tuple(comparisons),
        planned=planned_runs(
            name, scale, list(variants.values()), seeds, _compared_steps(variants, comparisons), len(loaded.rungs)
        ),
        plugins=plugins,
        file_hashes=contents.found,
        until=until,
    )


def parse_variant_names(written: str, runs: Sequence[Run], flag: str) -> set[str]:
    """Names may hold commas themselves, so the longest run of pieces that names a variant wins."""
    known = dict.fromkeys(name for run in runs for name in (run.variant, run.base_variant))
    pieces, names = written.split(","), set()
    while pieces:
        joined = (",".join(pieces[:count]).strip() for count in range(len(pieces), 0, -1))
        name = next((candidate for candidate in joined if candidate in known), None)
        if name is None:
            raise InputError(f"{flag}: there is no variant '{pieces[0]}'. {suggest(pieces[0], known)}")
        names.add(name)
        del pieces[: name.count(",") + 1]
    return {run.variant for run in runs if {run.variant, run.base_variant} & names}
