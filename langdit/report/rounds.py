"""What is said of the `until` rule: the next round, the rounds so far, and where they have left the intervals."""

from langdit.config.adaptive import Round, Until
from langdit.report import formatting, wording
from langdit.report.tables.table import Table
from langdit.stats.adaptive import Progress
from langdit.stats.findings import Findings
from langdit.sweep.plan import SweepPlan
from langdit.text import duration, listed

_MOST_NAMED = 8


def describe_round(findings: Findings, progress: Progress) -> Round | None:
    """The next round as a study records it, or None if it would add nothing."""
    if not progress.seeds and not progress.samples:
        return None
    return Round(
        within=f"±{formatting.amount(findings.metric, progress.rule.within)}",
        widest=wording.title(findings, progress.too_wide[0].comparison),
        half_width=formatting.half_width(findings.metric, progress.too_wide[0].estimate),
        seeds=progress.seeds,
        samples=progress.samples,
    )


def _addition(plan: SweepPlan, findings: Findings, added: Round) -> str:
    by_count: dict[int, list[str]] = {}
    for name, count in (added.seeds or added.samples).items():
        by_count.setdefault(count, []).append(findings.label(name))
    parts = []
    for count, names in by_count.items():
        what = f"seed {plan.all_seeds[count - 1]}" if added.seeds else f"{count:,} samples"
        whom = "every variant" if len(names) == len(plan.variants) else listed(names, _MOST_NAMED)
        parts.append(f"{what} for {whom}")
    return "; ".join(parts)


def announce_last_round(plan: SweepPlan, findings: Findings, seconds: float) -> str:
    """Says what the plan's last round adds, and what that costs."""
    added = plan.rounds[-1]
    work = f"no training, and new samples for {len({run.run_id for run in plan.runs})} run(s)"
    if added.seeds:
        runs = {run.variant_key: run for run in plan.runs if run.variant in added.seeds}.values()
        flops = sum((run.last_step - run.first_step) * run.step_flops for run in runs)
        work = f"{len(runs)} run(s) and {flops:.2e} training FLOPs"
    return (
        f"{plan.name}, round {len(plan.rounds)}: the widest interval is {added.half_width} ({added.widest}), and "
        f"{added.within} is wanted. Adding {_addition(plan, findings, added)}. That costs {work}: about "
        f"{duration(seconds)} of one worker."
    )


def outcome(plan: SweepPlan, findings: Findings, progress: Progress) -> str:
    """Says how many intervals are as narrow as the rule wants, and how to go on."""
    target = f"±{formatting.amount(findings.metric, progress.rule.within)}"
    goes_on = f"`sweep run` with --within {progress.rule.within} goes on."
    rounds = f"{len(plan.rounds)} round(s)"
    which = "" if plan.only is None else " shown here"
    narrow = len(findings.headlines) - len(progress.too_wide)
    if not findings.comparisons:
        return f"These variants leave nothing to compare, so no interval was held to {target}."
    if findings.unreached_steps:
        return f"The intervals are held to {target} at a step that no run has reached. {goes_on}"
    if narrow == len(findings.comparisons):
        return f"Every headline interval{which} is within {target}, after {rounds} of adding seeds or samples."
    text = f"{narrow} of {len(findings.comparisons)} headline intervals{which} are within {target} after {rounds}."
    if not progress.too_wide:
        return f"{text} The others have no result."
    widest = progress.too_wide[0]
    text += f" The widest is {formatting.half_width(findings.metric, widest.estimate)}"
    text += f" ({wording.title(findings, widest.comparison)})."
    if progress.seeds or progress.samples or findings.shown_runs["status"].isin(["new", "partial", "failed"]).any():
        return f"{text} {goes_on}"
    return f"{text} The cap of {progress.rule.max_seeds} seeds is reached: raise max_seeds under 'until:' to go on."


def rounds_table(plan: SweepPlan, findings: Findings, rule: Until) -> Table:
    """What each round added, and why."""
    rows = [
        {
            "Round": str(number),
            "Wanted": added.within,
            "Widest before": added.half_width,
            "Comparison": added.widest,
            "Added": _addition(plan, findings, added),
        }
        for number, added in enumerate(plan.rounds, 1)
    ]
    note = (
        "The rule: go on until every headline interval's half-width is "
        f"{formatting.amount(findings.metric, rule.within)} or less, with at most {rule.max_seeds} seeds and "
        f"{rule.max_samples:,} samples. Samples are doubled while their error is most of a contrast's variance, and "
        "otherwise the variants of each contrast that is too wide get a seed. The rule looks at spreads alone, never "
        "at effects or p-values."
    )
    return Table("rounds", "Added seeds and samples", rows or [{"Round": "0", "Added": "nothing"}], [note])
