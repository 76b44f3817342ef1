"""The tables of what a budget buys: each variant's search, and the compute multipliers."""

import math

from langdit.config.adaptive import Number
from langdit.registry.metrics import LIKELIHOOD
from langdit.report import formatting, multipliers, tuning, wording
from langdit.report.tables.table import Table
from langdit.stats.findings import Findings
from langdit.stats.multipliers import Multiplier
from langdit.stats.tuning import SearchCurve
from langdit.text import MISSING


def _cell(curve: SearchCurve, value: Number) -> str:
    if value not in curve.nelbos:
        return ""
    if any(run[curve.setting] == value for run in curve.failed):
        return "failed"
    mean = curve.means.get(value, math.nan)
    return "diverged" if math.isinf(mean) else formatting.number(LIKELIHOOD, mean)


def tuning_table(findings: Findings) -> Table:
    """What each variant tried, with a column for each value."""
    curves = tuning.shown_searches(findings)
    if not curves:
        return Table("tuning", "", [])
    values = sorted({value for curve in curves.values() for value in curve.nelbos})
    rows = [
        {
            "Variant": findings.label(name),
            "Step": f"{curve.step:,}",
            "Chosen": formatting.setting(findings.tuned_value(name)),
            **{formatting.setting(value): _cell(curve, value) for value in values},
        }
        for name, curve in curves.items()
    ]
    first = next(iter(curves.values()))
    note = (
        f"Values are compared {tuning.method_of(first)}, as a mean in nats a token. One with a diverged run is the "
        f"worst. An empty cell was not tried, and {MISSING} is still to come. The best of a few noisy figures "
        "flatters, so go by the other tables for what a variant achieves."
    )
    return Table("tuning", f"The search for each variant's best {first.setting}", rows, [note])


def _multiplier_row(findings: Findings, multiplier: Multiplier) -> dict[str, str]:
    value, low, high = map(multipliers.times, multiplier.ratio)
    return {
        "Comparison": wording.title(findings, multiplier.result.comparison),
        "Measure": multiplier.metric.label,
        "Seeds": MISSING if multiplier.reason else str(multiplier.seeds),
        "Multiplier": "none" if multiplier.reason else f"{value} [{low}, {high}]",
        "Remark": multipliers.reason(multiplier) or multipliers.caveats(multiplier),
    }


def multiplier_table(findings: Findings) -> Table:
    """Each comparison's multiplier at each size, under the headline metric and the NELBO."""
    rows = [
        _multiplier_row(findings, each)
        for metric in findings.without_repeats([findings.metric, findings.likelihood])
        for each in findings.multipliers
        if each.metric == metric
    ]
    note = (
        "How many times the variant's training FLOPs its baseline needs to do as well, so above 1× the variant saves "
        "compute. It rests on the baseline's slope over the nearest three sizes. Brackets are Fieller's 95% intervals "
        f"over seeds. They are not corrected, so they are never findings. {multipliers.PATH_NOTE}"
    )
    return Table("multipliers", "What each difference is worth in compute", rows, [note])
