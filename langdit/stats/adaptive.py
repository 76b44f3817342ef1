"""`until`: what to add next so that the headline intervals become narrow enough.

It looks at spreads alone. Stopping on an effect or a p-value would make false findings several times as common.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from langdit.config.adaptive import Until
from langdit.stats.contrasts import Contrast
from langdit.stats.findings import Findings
from langdit.stats.forecast import SeedsNeeded, most_needed, seeds_needed
from langdit.stats.intervals import Estimate, in_contrast_units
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


@dataclass(frozen=True)
class Forecast:
    """The seeds that an `until` rule would take at today's variances."""

    rule: Until
    cap: int
    """The most seeds that a variant can get."""
    by_contrast: dict[Contrast, SeedsNeeded]
    """For each contrast that is too wide, the widest first."""
    by_variant: dict[str, SeedsNeeded]
    """For each selected variant. It is never fewer than it has."""
    unknown: int
    """The comparisons that have no interval."""
    helped_by_samples: frozenset[Contrast]
    """Those that would be within the cap on seeds if the cap on samples took away as much variance as it can."""

    @property
    def over_the_cap(self) -> list[Contrast]:
        """The contrasts whose likely seeds are more than the cap, at today's samples."""
        return [contrast for contrast, needed in self.by_contrast.items() if needed.likely > self.cap]

    @property
    def seeds(self) -> SeedsNeeded:
        """The most that any variant needs."""
        return most_needed(self.by_variant.values())

    @property
    def is_reachable(self) -> bool | None:
        """Whether the caps allow for the width. None if that rests on runs or samples that do not exist yet."""
        if not self.helped_by_samples.issuperset(self.over_the_cap):
            return False
        return None if self.unknown or self.over_the_cap else True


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


def assess_progress(plan: SweepPlan, findings: Findings, rule: Until, can_sample: bool = True) -> Progress:
    """Finds the intervals that are too wide, and what the rule's caps allow that would narrow them."""
    target = in_contrast_units(findings.metric, rule.within)
    too_wide = [contrast for contrast in findings.headlines if contrast.estimate.half_width > target]
    too_wide.sort(key=lambda contrast: -contrast.estimate.half_width)
    needs_samples = any(each.needs == "samples" for each in too_wide)
    samples = _more_samples(plan, findings, rule) if can_sample and needs_samples else {}
    groups = [_variants_needed(plan, findings, contrast) for contrast in too_wide]
    seeds = {} if samples else more_seeds(plan.seed_counts, groups, rule.max_seeds)
    return Progress(rule, too_wide, seeds, samples)


def _diverged_seeds(findings: Findings, contrast: Contrast) -> int:
    runs = (run for side in contrast.sides.values() for run in side.variant.runs.values())
    return len({run["seed"] for run in runs if run["status"] == "diverged"} - set(contrast.by_seed.index))


def _at_most_samples(contrast: Contrast, rule: Until) -> Estimate:
    """The contrast's estimate with the sampling variance that it would have at the cap on samples."""
    today = contrast.estimate
    samples = next(iter(contrast.sides.values())).settings["samples"]
    removable = min(contrast.sampling_se, today.std) ** 2 * max(1 - samples / rule.max_samples, 0)
    return today._replace(std=math.sqrt(today.std**2 - removable))


def forecast_seeds(plan: SweepPlan, findings: Findings, progress: Progress) -> Forecast:
    """Forecasts where the rule would end if it had no caps. A seed that diverged counts, and narrows nothing."""
    target = in_contrast_units(findings.metric, progress.rule.within)
    cap = max(progress.rule.max_seeds, len(plan.seeds))
    by_contrast = {}
    helped = set()
    by_variant = {name: SeedsNeeded(plan.seed_counts[name], plan.seed_counts[name]) for name in plan.selected}
    for contrast in (each for each in progress.too_wide if each.estimate.n > 1):
        needed = seeds_needed(contrast.estimate, target, contrast.shared_error)
        lost = _diverged_seeds(findings, contrast)
        by_contrast[contrast] = SeedsNeeded(needed.likely + lost, needed.pessimistic + lost)
        at_best = _at_most_samples(contrast, progress.rule) if contrast.needs == "samples" else None
        if at_best and seeds_needed(at_best, target).likely + lost <= cap:
            helped.add(contrast)
        for name in _variants_needed(plan, findings, contrast):
            by_variant[name] = most_needed([by_variant[name], by_contrast[contrast]])
    # Sides of different lengths may have an interval at their ends alone, which is the one that counts.
    with_interval = [each.comparison.weights for each in findings.headlines if each.estimate.n > 1]
    unknown = sum(each.comparison.weights not in with_interval for each in findings.comparisons)
    return Forecast(progress.rule, cap, by_contrast, by_variant, unknown, frozenset(helped))
