"""Simulated ladders, judged by the product's own functions. Run as a module, it prints the manual's figures.

A run's y is normal with a standard deviation of 1, so a contrast's is √2. Nothing here has a sampling error.
"""

import math

import numpy as np
import pandas as pd

from langdit.stats.adaptive import more_seeds
from langdit.stats.intervals import estimate, judge, pooled
from langdit.stats.multipliers import fieller
from langdit.stats.trends import slopes_on_log
from langdit.stats.unusual import Peers, set_apart, typical_gap, unusual_seeds

LADDER = np.eye(7)[1:] - np.eye(7)[:-1]
REMOVALS = np.eye(7)[:-1] - np.eye(7)[-1]
EFFECT = 3 * math.sqrt(2)
BAD_SHARE = 3 / 26
BAD_RUN = 15
"""About what a bad run of R1 costs at the laptop scale: 0.37 in ln GenPPL, where sound seeds scatter by 0.025."""


def draw(case, trials, seeds=3, variants=7):
    """y by trial, variant and seed. No variant differs from another in its expected value."""
    random = np.random.default_rng(0)
    y = random.normal(size=(trials, variants, seeds))
    if case == "noisy first":
        y[:, 0] *= 3
    elif case == "noisy middle":
        y[:, 3] *= 3
    elif case == "random walk":
        y = y.cumsum(axis=1)
    elif case == "bad runs":
        y[:, :2] += BAD_RUN * ((random.random((trials, 2, seeds)) < BAD_SHARE) - BAD_SHARE)
    else:
        assert case == "equal"
    return y


def intervals(y, rule="pooled", weights=LADDER):
    """One study's intervals. A seed that a variant lacks is NaN."""
    differences = [row[row != 0] @ y[row != 0] for row in weights]
    paired = [estimate(each[~np.isnan(each)]) for each in differences]
    return pooled(paired, weights, [math.nan] * len(paired)) if rule == "pooled" else paired


def is_found(family):
    return [each.finding != "open" for each in judge(family, 0)]


def power(case, trials, rule="pooled"):
    """How often an effect of the last rung is found."""
    y = draw(case, trials)
    y[:, -1] += EFFECT
    return np.mean([is_found(intervals(each, rule))[-1] for each in y])


def error_and_coverage(families):
    """Of studies without effects: how often anything is found, and the coverage of the worst contrast."""
    errors = [any(is_found(family)) for family in families]
    covered = [[each.low <= 0 <= each.high for each in family] for family in families]
    return np.mean(errors), np.mean(covered, axis=0).min()


def without_effects(case, trials, rule="pooled", weights=LADDER, seeds=3):
    return error_and_coverage([intervals(each, rule, weights) for each in draw(case, trials, seeds)])


def names_a_run(case, trials, seeds=3, variants=7):
    """How often a study names an unusual run."""
    named = []
    for y in draw(case, trials, seeds, variants):
        values = [dict(enumerate(row)) for row in y]
        gap = typical_gap(enumerate(values))
        named.append(any(unusual_seeds(each, gap, 0) for each in values))
    return np.mean(named)


def sets_apart(trials, variants=7, noisier=1, correlation=0.9, shift=0):
    """How often any of ten series of 16 levels sets a given run apart. `shift` moves it at one level of one series.

    Its variant is `noisier` times as noisy as the rest, and any two levels of a run's series have the `correlation`.
    """
    random = np.random.default_rng(0)
    found = 0
    for _ in range(trials):
        y = math.sqrt(1 - correlation) * random.normal(size=(10, variants, 3, 16))
        y += math.sqrt(correlation) * random.normal(size=(10, variants, 3, 1))
        y[:, 0] *= noisier
        y[0, 0, 0, 8] += shift
        curves = {series: Peers(np.arange(16), own[0], own[1:], rest) for series, (own, *rest) in enumerate(y)}
        found += bool(set_apart(curves))
    return found / trials


def add_seeds(y, target):
    """The ladder's intervals once its rungs and its total are within the target, or at the last seed."""
    counts = dict.fromkeys(range(7), 3)
    total = LADDER.sum(axis=0, keepdims=True)
    while True:
        known = np.where(np.arange(y.shape[1]) < np.array(list(counts.values()))[:, None], y, np.nan)
        family = intervals(known)
        every = zip([*family, *intervals(known, weights=total)], [*LADDER, *total], strict=True)
        added = more_seeds(counts, [row.nonzero()[0] for each, row in every if each.half_width > target], y.shape[1])
        if not added:
            return family
        counts |= added


def adding_seeds(case, trials, target):
    return error_and_coverage([add_seeds(y, target) for y in draw(case, trials, 24)])


def stopping_at_a_finding(trials):
    """How often anything is found if every seed from the third to the 24th is a chance to stop."""
    return np.mean([any(any(is_found(intervals(y[:, :n]))) for n in range(3, 25)) for y in draw("equal", trials, 24)])


def multipliers(seeds, trials, size=0, spread=0.01):
    """How often a multiplier is given, the mean error of its logarithm, and its interval's coverage.

    The baseline's y is −0.1·ln(FLOPs) at sizes that are four times apart, and the variant is worth 1.6 times its FLOPs.
    Each run has its own noise, and each seed a shift that all runs share. At the first size, d and b are correlated.
    """
    random = np.random.default_rng(0)
    flops = np.array([1.0, 4.0, 16.0])
    truth = math.log(1.6)
    y = -0.1 * (np.log(flops)[:, None] + np.array([0, truth])[:, None, None])
    y = y + spread * (random.normal(size=(trials, 2, 3, seeds)) + random.normal(size=(trials, 1, 1, seeds)))
    slopes = slopes_on_log([pd.Series(y[:, 0, place].ravel()) for place in range(3)], flops).to_numpy()
    found = map(fieller, y[:, 1, size] - y[:, 0, size], slopes.reshape(trials, seeds))
    value, low, high = np.array([each for each in found if each]).T
    return len(value) / trials, np.mean(value - truth), np.mean((low <= truth) & (truth <= high))


def main(trials=10_000):
    def show(name, *figures):
        print(f"{name}: {', '.join(f'{figure:.1%}' for figure in figures)}", flush=True)

    for rule in ("paired", "pooled"):
        for case in ("equal", "bad runs"):
            show(f"{rule}, {case}: power", power(case, trials, rule))
        for case in ("equal", "bad runs", "noisy first", "noisy middle", "random walk"):
            show(f"{rule}, {case}: false finding, coverage", *without_effects(case, trials, rule))
    for seeds in (2, 4, 5):
        show(f"pooled, noisy middle, {seeds} seeds", *without_effects("noisy middle", trials, seeds=seeds))
    for variants, seeds in ((7, 3), (7, 10), (4, 3), (2, 3)):
        show(f"names a run, {variants} variants, {seeds} seeds", names_a_run("equal", trials, seeds, variants))
    show("names a run, noisy middle", names_a_run("noisy middle", trials))
    for case in ((7, 1), (2, 1), (7, 3)):
        show(f"a probe sets a run apart, {case}", *(sets_apart(trials // 20, *case, each) for each in (0, 0.9)))
    show("a probe finds a shift of 10, 15", *(sets_apart(trials // 20, shift=each) for each in (10, 15)))
    for target in (3, 2, 1.5, 1.2, 0.8):
        show(f"adding seeds until ±{target}: false finding, coverage", *adding_seeds("equal", trials // 4, target))
    show("stopping at the first finding", stopping_at_a_finding(trials // 4))
    for case in ((3, 0, 0.01), (3, 1, 0.01), (6, 0, 0.01), (3, 0, 0.04), (3, 0, 0.1), (6, 0, 0.1)):
        show(
            f"multiplier, (seeds, size, spread) {case}: given, bias, coverage", *multipliers(case[0], trials, *case[1:])
        )


if __name__ == "__main__":
    main()
