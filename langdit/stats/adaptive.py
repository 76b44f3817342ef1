"""`until`: what to add next so that the headline intervals become narrow enough.

It looks at spreads alone. Stopping on an effect or a p-value would make false findings several times as common.
"""

import math
from collections.abc import Sequence

from langdit.config.adaptive import Round, Until
from langdit.report import formatting
from langdit.report.overview import Headline, title_of
from langdit.report.table import Table
from langdit.stats.best import choices
from langdit.stats.contrasts import Row, in_own_scale, shown
from langdit.stats.results import Study
from langdit.sweep.comparison import Comparison
from langdit.sweep.plan import SweepPlan
from langdit.text import duration, listed

_MOST_NAMED = 8


def _half_width(row: Row) -> float:
    return (shown(row).high - shown(row).low) / 2 if row["n"] > 1 else math.inf


def _too_wide(study: Study, headlines: Sequence[Headline], rule: Until) -> list[tuple[Comparison, Row]]:
    """The widest first. A comparison without a contrast has a cause that no seed or sample mends."""
    target = in_own_scale(study.metric, rule.within)
    found = [(each.comparison, each.row) for each in headlines if each.row and _half_width(each.row) > target]
    return sorted(found, key=lambda each: -_half_width(each[1]))


def _more_samples(sweep: SweepPlan, study: Study, rule: Until) -> dict[str, int]:
    """For every variant, since the sides of a contrast must be alike. So not while `--only` hides one with results."""
    whole = study.whole
    if any(len(whole.history(name)) for name in whole.variants if name not in study.variants):
        return {}
    counts = sweep.sample_counts
    return {name: min(2 * count, rule.max_samples) for name, count in counts.items() if count < rule.max_samples}


def _family_of(study: Study, comparison: Comparison) -> tuple[str, str]:
    return comparison.family, study.variants[next(iter(comparison.weights))]["size"]


def _more_seeds(sweep: SweepPlan, study: Study, family: Sequence[Comparison], rule: Until) -> dict[str, int]:
    """The first seed that the family does not yet have in full."""
    names = {name for comparison in family for name in comparison.weights}
    if family[0].family == "tuned":  # The best is chosen on the seeds that all values have.
        names = {name for each in choices(study) if each.best in names for name in each.candidates}
    names = sweep.with_parents(names & study.variants.keys())
    count = min(sweep.seed_counts[name] for name in names) + 1
    lacking = [name for name, have in sweep.seed_counts.items() if name in names and have < count]
    return dict.fromkeys(lacking, count) if count <= rule.max_seeds else {}


def next_round(sweep: SweepPlan, study: Study, headlines: Sequence[Headline], rule: Until) -> Round | None:
    """None once every interval is narrow enough, or the caps allow nothing that would narrow one."""
    wide = _too_wide(study, headlines, rule)
    samples = _more_samples(sweep, study, rule) if any(row["needs"] == "samples" for _, row in wide) else {}
    seeds: dict[str, int] = {}
    if not samples:
        for key in dict.fromkeys(_family_of(study, comparison) for comparison, _ in wide):
            family = [each.comparison for each in headlines if each.row and _family_of(study, each.comparison) == key]
            seeds |= _more_seeds(sweep, study, family, rule)
    if not samples and not seeds:
        return None
    comparison, row = wide[0]
    return Round(
        within=f"±{formatting.amount(study.metric, rule.within)}",
        widest=title_of(study, comparison),
        half_width=formatting.half_width(study.metric, shown(row)),
        seeds=seeds,
        samples=samples,
    )


def _addition(sweep: SweepPlan, study: Study, added: Round) -> str:
    """`sweep` includes the round."""
    by_count: dict[int, list[str]] = {}
    for name, count in (added.seeds or added.samples).items():
        by_count.setdefault(count, []).append(study.label(name))
    parts = []
    for count, names in by_count.items():
        whom = "every variant" if len(names) == len(sweep.described) else listed(names, _MOST_NAMED)
        parts.append(
            f"seed {sweep.all_seeds[count - 1]} for {whom}" if added.seeds else f"{count:,} samples for {whom}"
        )
    return "; ".join(parts)


def announcement(sweep: SweepPlan, study: Study) -> str:
    """Of the sweep's last round, from the study as it was before. Times are from the runs so far."""
    added, seconds, evaluations = sweep.rounds[-1], 0.0, study.shown()
    for name in (added.seeds or added.samples).keys() & study.variants.keys():
        own = evaluations[evaluations["variant"] == name]
        if added.seeds:
            by_run = own.groupby("seed").agg({"train_seconds": "max", "eval_seconds": "sum"})
            seconds += float(by_run.sum(axis=1).mean())
        else:
            compared = own[own["step"].isin(study.variants[name]["compared_steps"])]
            seconds += float((compared["eval_seconds"] * added.samples[name] / compared["samples"]).sum())
    if added.seeds:
        grown = {run.variant_key: run for run in sweep.runs if run.variant in added.seeds}.values()
        flops = sum((run.last_step - run.first_step) * run.step_flops for run in grown)
        work = f"{len(grown)} run(s) and {flops:.2e} training FLOPs"
    else:
        work = f"no training, and new samples for {len({run.run_id for run in sweep.runs})} run(s)"
    return (
        f"{sweep.name}, round {len(sweep.rounds)}: the widest interval is {added.half_width} ({added.widest}), and "
        f"{added.within} is wanted. Adding {_addition(sweep, study, added)}. That costs {work}: about "
        f"{duration(seconds)} of one worker."
    )


def outcome(sweep: SweepPlan, study: Study, headlines: Sequence[Headline], rule: Until) -> str:
    wide, target = _too_wide(study, headlines, rule), f"±{formatting.amount(study.metric, rule.within)}"
    measured, rounds = sum(each.row is not None for each in headlines), f"{len(sweep.rounds)} round(s)"
    goes_on, which = f"`sweep run` with --within {rule.within} goes on.", "" if sweep.only is None else " shown here"
    if not headlines:
        return f"These variants leave nothing to compare, so no interval was held to {target}."
    if study.step_notes:
        return f"The intervals are held to {target} at a step that no run has reached. {goes_on}"
    if not wide and measured == len(headlines):
        return f"Every headline interval{which} is within {target}, after {rounds} of adding seeds or samples."
    reached = (
        f"{measured - len(wide)} of {len(headlines)} headline intervals{which} are within {target} after {rounds}."
    )
    if not wide:
        return f"{reached} The others have no result."
    widest = f"The widest is {formatting.half_width(study.metric, shown(wide[0][1]))} ({title_of(study, wide[0][0])})."
    unfinished = study.runs["status"].isin(["new", "partial", "failed"]).any()
    if unfinished or next_round(sweep, study, headlines, rule):
        return f"{reached} {widest} {goes_on}"
    return f"{reached} {widest} The cap of {rule.max_seeds} seeds is reached: raise max_seeds under 'until:' to go on."


def rounds_table(sweep: SweepPlan, study: Study, rule: Until) -> Table:
    rows = [
        {
            "Round": str(number),
            "Wanted": each.within,
            "Widest before": each.half_width,
            "Comparison": each.widest,
            "Added": _addition(sweep, study, each),
        }
        for number, each in enumerate(sweep.rounds, 1)
    ]
    note = (
        f"The rule: go on until every headline interval's half-width is {formatting.amount(study.metric, rule.within)} "
        f"or less, with at most {rule.max_seeds} seeds and {rule.max_samples:,} samples. Samples are doubled while "
        "their error is most of a contrast's variance, and otherwise a family gets a seed. The rule looks at spreads "
        "alone, never at effects or p-values."
    )
    return Table("rounds", "Added seeds and samples", rows or [{"Round": "0", "Added": "nothing"}], [note])
