"""What is said of rounds: the next one, those so far, and where they have left the intervals."""

from collections.abc import Sequence

from langdit.config.adaptive import Round, Until
from langdit.report import forecast, formatting, tuning, wording
from langdit.report.tables.table import Table
from langdit.stats.adaptive import Progress, forecast_seeds
from langdit.stats.findings import Findings
from langdit.sweep.plan import SweepPlan
from langdit.sweep.run import Run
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


def _search_step(findings: Findings, added: Round) -> str:
    setting = next(iter(findings.searches.values())).setting
    parts = []
    if added.tried:
        parts.append(
            f"The best {setting} is at an end, so the search goes on to {tuning.by_value(findings, added.tried)}."
        )
    if added.chosen:
        parts.append(
            f"The study's seeds run at the best {setting}, which is {tuning.by_value(findings, added.chosen)}."
        )
    return " ".join(parts)


def announce_last_round(
    plan: SweepPlan, findings: Findings, progress: Progress | None, unfinished: Sequence[Run], seconds: float
) -> str:
    """Says what the plan's last round adds, and what that costs. The findings and progress are from before it."""
    added = plan.rounds[-1]
    work = f"{len(unfinished)} run(s) and {sum(run.training_flops for run in unfinished):.2e} training FLOPs"
    if added.samples:
        work = f"no training, and new samples for {len(unfinished)} run(s)"
    cost = (
        f"That costs {work}: about {duration(seconds)} of one worker." if unfinished else "Its runs are done already."
    )
    heading = f"{plan.name}, round {len(plan.rounds)}:"
    if not added.narrows or progress is None:
        return f"{heading} {_search_step(findings, added)} {cost}"
    text = (
        f"{heading} the widest interval is {added.half_width} ({added.widest}), and {added.within} is wanted. "
        f"Adding {_addition(plan, findings, added)}. {cost}"
    )
    expected = forecast_seeds(plan, findings, progress)
    return f"{text} {forecast.beyond_the_cap(findings, expected)}" if expected.is_reachable is False else text


def left_open(findings: Findings, progress: Progress | None, not_started: Round) -> str:
    """Says what a sweep still lacks when its next round is not started."""
    if not not_started.narrows or progress is None:
        parts = {"the search and the seeds": list(not_started.tried), "the seeds": list(not_started.chosen)}
        named = {what: list(map(findings.label, names)) for what, names in parts.items() if names}
        return "; ".join(f"{what} of {listed(labels, _MOST_NAMED)}" for what, labels in named.items())
    widths = [
        f"{wording.title(findings, each.comparison)} ({formatting.half_width(findings.metric, each.estimate)})"
        for each in progress.too_wide
    ]
    return f"{listed(widths, _MOST_NAMED)}, where ±{formatting.amount(findings.metric, progress.rule.within)} is wanted"


def outcome(plan: SweepPlan, findings: Findings, progress: Progress) -> str:
    """Says how many intervals are as narrow as the rule wants, and how to go on."""
    target = f"±{formatting.amount(findings.metric, progress.rule.within)}"
    goes_on = f"`sweep run` with --within {progress.rule.within} goes on."
    rounds = f"{sum(added.narrows for added in plan.rounds)} round(s)"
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
        if added.narrows
    ]
    note = (
        "The rule: go on until every headline interval's half-width is "
        f"{formatting.amount(findings.metric, rule.within)} or less, with at most {rule.max_seeds} seeds and "
        f"{rule.max_samples:,} samples. Samples are doubled while their error is most of a contrast's variance, and "
        "otherwise the variants of each contrast that is too wide get a seed. The rule looks at spreads alone, never "
        "at effects or p-values."
    )
    return Table("rounds", "Added seeds and samples", rows or [{"Round": "0", "Added": "nothing"}], [note])
