"""What else was measured beside a settled finding or an unusual run, in words. They claim no cause."""

from collections import Counter
from collections.abc import Iterator, Sequence

from langdit.registry.metrics import LIKELIHOOD
from langdit.report import formatting, wording
from langdit.report.tables.table import Table
from langdit.stats.contrasts import Contrast
from langdit.stats.evidence import Evidence, Movement
from langdit.stats.findings import Findings
from langdit.stats.unusual import Apart
from langdit.text import listed

_MOST_NAMED = 4
_TALLIES: dict[Movement, str] = {
    "with": "moved with",
    "against": "moved against",
    "within": "stayed within the margin for",
    "not with": "moved by under the margin with",
    "unresolved": "is not resolved for",
}


def _name(evidence: Evidence) -> str:
    return evidence.metric.label if evidence.metric else "context gain"


def _figures(evidence: Evidence) -> str:
    return formatting.change(evidence.metric or LIKELIHOOD, evidence.change)


def _movement(findings: Findings, contrast: Contrast, evidence: Evidence) -> str:
    margin = formatting.amount(evidence.metric or LIKELIHOOD, findings.margin)
    # The context gain is a difference of two losses, so a fall in it need not be for the worse.
    verdict = f", for the {'worse' if contrast.finding == contrast.metric.better else 'better'}"
    phrases = {
        "with": "moved with it",
        "against": "moved against it" + (verdict if evidence.metric else ""),
        "within": f"stayed within ±{margin}" + ("" if evidence.metric else " at every level"),
        "not with": f"did not move with it by more than {margin}{'' if evidence.metric else ' on average'}",
        "unresolved": "is not resolved",
    }
    return phrases[evidence.movement]


def sentence(findings: Findings, contrast: Contrast) -> str:
    """Says how the other measures moved with a settled finding. It is empty if none was compared."""
    measured = findings.evidence[contrast]
    if not measured:
        return "Only the sampling differs: the sides are the same runs." if contrast.is_of_one_model else ""
    text = ", and ".join(
        f"the {_name(each)} {_movement(findings, contrast, each)} ({_figures(each)})"
        + wording.own_seeds(each.change.n, contrast.estimate.n)
        for each in measured
    )
    is_of_samples = contrast.metric.of_text or contrast.metric.stage == "temperatures"
    if is_of_samples and all(each.movement in ("within", "not with") for each in measured):
        return f"Only the samples show it: {text}."
    return f"{text[0].upper()}{text[1:]}."


def tallies(findings: Findings, contrasts: Sequence[Contrast]) -> Iterator[str]:
    """Counts how each other measure moved with settled findings that are too many to tell."""
    movements: dict[str, Counter[Movement]] = {}
    for contrast in contrasts:
        for each in findings.evidence[contrast]:
            movements.setdefault(_name(each), Counter())[each.movement] += 1
    for name, counts in movements.items():
        parts = [f"{words} {counts[movement]}" for movement, words in _TALLIES.items() if counts[movement]]
        yield f"Of those, the {name} {listed(parts)}."


def evidence_table(findings: Findings, contrasts: Sequence[Contrast]) -> Table:
    """How the other measures moved with each of the settled findings that the sentences only count."""
    rows = []
    for contrast in contrasts:
        row = {"Comparison": wording.row_title(findings, contrast.comparison)}
        row[contrast.metric.label] = formatting.signed(contrast.metric, contrast.estimate.mean)
        for each in findings.evidence[contrast]:
            name = _name(each)
            seeds = wording.own_seeds(each.change.n, contrast.estimate.n)
            row[name[0].upper() + name[1:]] = f"{each.movement} {_figures(each)}{seeds}"
        rows.append(row)
    note = (
        "A measure moves with a finding if it is better where that is better, or worse where it is worse. More context "
        "gain counts as better. Within means inside the margin, and not with means at most that far the finding's way. "
        "The intervals are uncorrected, so this is no finding."
    )
    return Table("evidence", "What moved with the other settled findings", rows, [note])


def _apart_text(apart: Apart) -> str:
    others = [f"{value:.3g}" for value in apart.others]
    span = listed(others) if len(others) <= _MOST_NAMED else f"{others[0]} to {others[-1]}"
    where = f"{wording.axis_name(apart.series.axis)} = {apart.x:.3g}"
    return f"its {apart.series.series} at {where} is {apart.value:.3g}, where the variant's other seeds have {span}"


def on_unusual_runs(findings: Findings) -> Iterator[str]:
    """Says which probes set each unusual run apart from its variant's others, or that none does."""
    told = []
    ordinary = []
    for measurement in findings.with_unusual_runs:
        for seed in findings.unusual[measurement][findings.metric]:
            apart = findings.probes_apart(measurement, seed) if measurement.variant.name in findings.shown else None
            run = f"{measurement.variant.label} seed {seed}"
            if measurement is not findings.measurements[measurement.variant.name]:
                run += f" at step {measurement.step:,}"
            if apart:
                first, *others = apart
                text = f"The probe {first.series.probe} sets {run} apart: {_apart_text(first)}."
                if more := [f"{each.series.probe}'s {each.series.series}" for each in others]:
                    text += f" So {'does' if len(more) == 1 else 'do'} {listed(more, _MOST_NAMED)}."
                told.append(text)
            elif apart is not None:
                ordinary.append(run)
    yield from told
    if ordinary:
        yield f"No probe sets {listed(ordinary)} apart from the other seeds by more than chance would."
