"""What is said of the compute multipliers."""

from collections import Counter
from collections.abc import Iterator

from langdit.report import wording
from langdit.stats.findings import Findings
from langdit.stats.multipliers import Multiplier, Reason

_MOST_TOLD = 4
_REASONS: dict[Reason, str] = {
    "no_baseline": "a term of a crossing has no one baseline",
    "no_contrast": "the contrast has no result",
    "few_seeds": "it takes two seeds that have the contrast, and the baseline at three sizes",
    "unlike_sizes": "the baseline's sizes are not evaluated alike",
    "equal_flops": "the baseline's sizes have the same training FLOPs",
    "flat": "the seeds do not show that the baseline gains from more compute",
    "worsens": "the baseline gets worse with more compute",
    "above": "the baseline would need over twice the most FLOPs that ran",
    "below": "the baseline would need under half the fewest FLOPs that ran",
}
PATH_NOTE = "A multiplier holds only for compute that is spent as these sizes spend it."


def reason(multiplier: Multiplier) -> str:
    """Why there is no multiplier, or an empty string if there is one."""
    return _REASONS[multiplier.reason] if multiplier.reason else ""


def flag(multiplier: Multiplier) -> str:
    """The diversity that the gain behind a multiplier gave up."""
    return "" if multiplier.reason else wording.flag(multiplier.result.headlines[multiplier.metric.name])


def caveats(multiplier: Multiplier) -> str:
    """What must be said beside a multiplier's value, if anything."""
    clauses = [f"the gain comes with {flag(multiplier)}"] if flag(multiplier) else []
    if multiplier.reaches_past_sizes:
        clauses.append("the interval reaches past the sizes that ran")
    return ", and ".join(clauses)


def times(factor: float) -> str:
    """A factor, such as '1.6×'. One near 1 gets another digit, so that its side of 1 shows."""
    if 0.95 <= factor < 1.1:
        return f"{factor:.2f}×"
    return f"{factor:.2g}×" if factor < 0.95 or factor >= 1e4 else f"{factor:,.{1 if factor < 100 else 0}f}×"


def _sentence(findings: Findings, multiplier: Multiplier) -> str:
    comparison = multiplier.result.comparison
    value, low, high = map(times, multiplier.ratio)
    claim = wording.sides(findings, comparison, " does as well as ", grid="")
    where = f"At {comparison.grid or f'size={multiplier.result.size}'}{wording.ending(comparison)}"
    caveat = f", but {caveats(multiplier)}" if caveats(multiplier) else ""
    return f"{where}, {claim} with {value} the compute ({low} to {high}){caveat}."


def multiplier_sentences(findings: Findings) -> Iterator[str]:
    """The first few multipliers under the headline metric, and why any have no value."""
    multipliers = [each for each in findings.multipliers if each.metric == findings.metric]
    given = [each for each in multipliers if not each.reason]
    if given:
        told = [_sentence(findings, each) for each in given[:_MOST_TOLD]]
        if len(given) > _MOST_TOLD:
            told.append(f"The table of multipliers has {len(given) - _MOST_TOLD} more.")
        yield " ".join([*told, PATH_NOTE])
    for why, count in Counter(reason(each) for each in multipliers if each.reason).items():
        yield f"No compute multiplier for {count} of the {len(multipliers)} comparisons: {why}."
