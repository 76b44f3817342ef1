"""`until`: what to add next so that the headline intervals become narrow enough.

It looks at spreads alone. Stopping on an effect or a p-value would make false findings several times as common.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from langdit.config.adaptive import Until
from langdit.stats.contrasts import Contrast
from langdit.stats.findings import Findings
from langdit.stats.intervals import in_contrast_units
from langdit.sweep.plan import SweepPlan


@dataclass(frozen=True)
class Progress:
    """How far a sweep is from its `until` rule. The next round adds nothing if `seeds` and `samples` are empty."""

    rule: Until
    too_wide: list[Contrast]
    """The contrasts that are too wide, widest first. No seed or sample would help a comparison that has none."""
    seeds: dict[str, int]
    """The variants that get another seed, with how many each has then."""
    samples: dict[str, int]
    """The variants that get more samples, with how many each has then."""


def _more_samples(plan: SweepPlan, findings: Findings, rule: Until) -> dict[str, int]:
    """Doubles every variant's samples, as the sides need equal counts. Adds none if `--only` hides one with results."""
    if any(history for name, history in findings.history.items() if name not in findings.shown):
        return {}
    counts = plan.sample_counts
    return {name: min(2 * count, rule.max_samples) for name, count in counts.items() if count < rule.max_samples}


def _variants_needed(plan: SweepPlan, findings: Findings, contrast: Contrast) -> set[str]:
    """The variants that must all have a seed for the contrast to gain it."""
    names = set(contrast.sides)
    for choice in findings.grid_choices:
        # The best grid value is chosen on the seeds that all values have.
        if contrast.comparison.family == "tuned" and choice.best in contrast.sides:
            names.update(choice.candidates)
    return plan.with_parents(names.intersection(findings.shown))


def more_seeds(counts: Mapping[str, int], groups: Iterable[Collection[str]], cap: int) -> dict[str, int]:
    """Gives each group of variants the first seed that it does not have in full, unless that is past the cap.

    `counts` says how many seeds each variant has. The result has the new counts of those that get one.
    """
    lacking = set()
    for names in groups:
        fewest = min(counts[name] for name in names)
        lacking |= {name for name in names if counts[name] == fewest < cap}
    return {name: count + 1 for name, count in counts.items() if name in lacking}


def assess_progress(plan: SweepPlan, findings: Findings, rule: Until) -> Progress:
    """Finds the intervals that are too wide, and what the rule's caps allow that would narrow them."""
    target = in_contrast_units(findings.metric, rule.within)
    too_wide = [contrast for contrast in findings.headlines if contrast.estimate.half_width > target]
    too_wide.sort(key=lambda contrast: -contrast.estimate.half_width)
    samples = _more_samples(plan, findings, rule) if any(each.needs == "samples" for each in too_wide) else {}
    groups = [_variants_needed(plan, findings, contrast) for contrast in too_wide]
    seeds = {} if samples else more_seeds(plan.seed_counts, groups, rule.max_seeds)
    return Progress(rule, too_wide, seeds, samples)


def last_round_seconds(plan: SweepPlan, findings: Findings) -> float:
    """How long one worker will take for the plan's last round, by the times of the runs before it."""
    added = plan.rounds[-1]
    seconds = 0.0
    for name in (added.seeds or added.samples).keys() & set(findings.shown):
        own = findings.evaluations[findings.evaluations["variant"] == name]
        if added.seeds:
            by_run = own.groupby("seed").agg({"train_seconds": "max", "eval_seconds": "sum"})
            seconds += float(by_run.sum(axis=1).mean())
        else:
            compared = own[own["step"].isin(findings.variants[name].settings["compared_steps"])]
            seconds += float((compared["eval_seconds"] * added.samples[name] / compared["samples"]).sum())
    return seconds
