"""`until`: what to add next so that the headline intervals become narrow enough.

It looks at spreads alone. Stopping on an effect or a p-value would make false findings several times as common.
"""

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


def _family_and_size(contrast: Contrast) -> tuple[str, str]:
    return contrast.comparison.family, next(iter(contrast.sides.values())).variant.settings["size"]


def _more_seeds(plan: SweepPlan, findings: Findings, rule: Until, too_wide: Contrast) -> dict[str, int]:
    """The first seed that the contrast's family does not yet have in full."""
    family = [each for each in findings.headlines if _family_and_size(each) == _family_and_size(too_wide)]
    names = {name for contrast in family for name in contrast.sides}
    if too_wide.comparison.family == "tuned":  # The best is chosen on the seeds that all values have.
        names = {name for choice in findings.grid_choices if choice.best in names for name in choice.candidates}
    names = plan.with_parents(names.intersection(findings.shown))
    count = min(plan.seed_counts[name] for name in names) + 1
    lacking = [name for name, have in plan.seed_counts.items() if name in names and have < count]
    return dict.fromkeys(lacking, count) if count <= rule.max_seeds else {}


def assess_progress(plan: SweepPlan, findings: Findings, rule: Until) -> Progress:
    """Finds the intervals that are too wide, and what the rule's caps allow that would narrow them."""
    target = in_contrast_units(findings.metric, rule.within)
    too_wide = [contrast for contrast in findings.headlines if contrast.estimate.half_width > target]
    too_wide.sort(key=lambda contrast: -contrast.estimate.half_width)
    samples = _more_samples(plan, findings, rule) if any(each.needs == "samples" for each in too_wide) else {}
    seeds: dict[str, int] = {}
    if not samples:
        for contrast in too_wide:
            seeds |= _more_seeds(plan, findings, rule, contrast)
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
