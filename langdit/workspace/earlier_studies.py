"""Layouts for the commands that were recorded before there were studies. Those records hold runs alone."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from langdit.sweep.comparison import Comparison, ladder_comparisons, pair
from langdit.sweep.plan import StoredLayout
from langdit.sweep.run import Run
from langdit.workspace.records import SweepRecord

LACKS_COMPARISONS = (
    "An earlier version recorded this study, without the comparisons of its controls and crossings. "
    "For those, give its sweep file and options in place of its name."
)


def _ladder(names: Sequence[str], known: Mapping[str, Run]) -> list[Comparison]:
    """A sweep that ran its ladder lists every rung first. Of its variants `names`, `--only` left just the `known`."""
    rungs = [run for run in known.values() if run.rung]
    if not rungs:
        return []
    length = rungs[0].ladder_length or max(run.rung or 0 for run in rungs)
    places = {name: place for place, name in enumerate(names[:length], 1)}
    if length > len(names) or any(run.rung != places.get(name) for name, run in known.items()):
        return []
    # The first format did not record the length, so a variant that never ran may be a higher rung.
    top_is_sure = rungs[0].ladder_length or all(name in known for name in names[length : length + 1])
    return [
        each
        for each in ladder_comparisons(names[:length])
        if known.keys() >= each.weights.keys() and (top_is_sure or each.family != "total")
    ]


def _comparisons(names: Sequence[str], variants: Sequence[Run]) -> list[Comparison]:
    """The families that follow from the runs."""
    found = []
    for grid in dict.fromkeys(run.grid for run in variants):
        own = {run.base_variant: run for run in variants if run.grid == grid}
        at_point = [name for name in names if not grid or name.endswith(f",{grid}")]
        found += [replace(each, grid=grid) for each in _ladder(at_point, {run.variant: run for run in own.values()})]
        for run in (run for run in own.values() if run.role == "removal"):
            for full in (full for name, full in own.items() if run.change.startswith(f"{name} without ")):
                weights = pair("removal", run.variant, full.variant).weights
                found.append(Comparison("removal", run.variant, full.variant, weights, grid))
    return found


def lacks_comparisons(layout: StoredLayout) -> bool:
    return any(run.role in ("variant", "cell") for run in layout.planned)


def rebuilt_layout(record: SweepRecord, records: Sequence[SweepRecord]) -> StoredLayout:
    """Variants that `--only` left out come from the other records, since findings are the whole sweep's."""
    seeds, own = tuple(dict.fromkeys(run.seed for run in record.trials)), {run.variant for run in record.trials}
    evaluations = {run.evaluations for run in record.trials}
    others = {
        run.address: run
        for other in records
        for run in other.trials
        if (run.sweep, run.scale, run.variant_key) == (record.name, record.scale, record.variant_keys.get(run.variant))
        and run.variant not in own
        and run.seed in seeds
        and run.evaluations in evaluations
    }
    places = {name: place for place, name in enumerate(record.variant_keys)}
    trials = sorted([*record.trials, *others.values()], key=lambda run: (seeds.index(run.seed), places[run.variant]))
    return StoredLayout(
        name=record.name,
        scale=record.scale,
        description="",
        seeds=seeds,
        all_comparisons=tuple(_comparisons(list(places), list({run.variant: run for run in trials}.values()))),
        only=frozenset(own) if own != record.variant_keys.keys() else None,
        planned=tuple(trials),
    )
