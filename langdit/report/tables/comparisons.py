"""The tables that have a row for each comparison."""

from collections.abc import Iterator

from langdit.registry.metrics import Metric
from langdit.report import formatting, wording
from langdit.report.tables import notes
from langdit.report.tables.table import Table
from langdit.stats.contrasts import ComparisonResult
from langdit.stats.findings import Findings
from langdit.text import MISSING

FAMILY_TABLES = {
    "removal": ("removals", "Removals: the full model with one change undone"),
    "factorial": ("effects", "Effects and interactions: on minus off, averaged over the other factors"),
    "control": ("controls", "Controls"),
    "tuned": ("tuned", "Each variant at its best grid value"),
    "final": ("final", "Variants of different lengths, each at the end of its own training"),
}
"""By family, the table's name and title."""


def _seed_count(result: ComparisonResult, metric: Metric) -> int:
    return result.headlines[metric.name].estimate.n if metric.name in result.headlines else 0


def _step_and_seeds(findings: Findings, result: ComparisonResult, metric: Metric) -> dict[str, str]:
    return {
        "Step": wording.step_text(findings, result.steps),
        "Seeds": wording.seeds_text(findings, result.comparison.weights, _seed_count(result, metric)),
    }


def overview_table(findings: Findings) -> Table:
    """The main table: every comparison under the headline metric alone."""
    metric = findings.metric
    rows = []
    for result in findings.comparisons:
        contrast = result.headlines.get(metric.name)
        rows.append(
            {
                "Comparison": wording.row_title(findings, result.comparison),
                **_step_and_seeds(findings, result, metric),
                metric.label: wording.effect(contrast),
                "Finding": wording.finding(contrast) if contrast else wording.obstacle(result, metric),
                "Needs": wording.needs(contrast),
            }
        )
    remarks = [*notes.on_flags(findings, findings.headlines), *notes.on_findings(findings, findings.headlines)]
    return Table("overview", f"Differences in {metric.label} ({metric.better} is better)", rows, remarks)


def _family_row(findings: Findings, result: ComparisonResult) -> dict[str, str]:
    comparison = result.comparison
    metric = findings.metric
    contrast = result.headlines.get(metric.name)
    row = {"Variant": findings.label(comparison.variant), "Against": findings.label(comparison.baseline)}
    if comparison.factors:
        row = {"Term": comparison.variant}
    row |= _step_and_seeds(findings, result, metric)
    row[metric.label] = wording.effect(contrast)
    row["p (Holm)"] = formatting.p_value(contrast.p_holm) if contrast else MISSING
    row["Finding"] = wording.bounded_finding(contrast) if contrast else wording.obstacle(result, metric)
    row["Needs"] = wording.needs(contrast)
    for other in findings.without_repeats([findings.likelihood, *findings.further_metrics]):
        row[other.label] = wording.effect(result.headlines.get(other.name))
        row[other.label] += wording.own_seeds(_seed_count(result, other), _seed_count(result, metric))
    if contrast and findings.samples_in_several_ways and not comparison.factors:
        sides = contrast.sides.values()
        row["Calls"] = " vs ".join(formatting.calls(side.mean["denoiser_calls"]) for side in sides)
        row["Sampling FLOPs"] = " vs ".join(formatting.flops(side.mean["sampling_flops"]) for side in sides)
    row["Flag"] = wording.flag(contrast) if contrast else ""
    return row


def family_tables(findings: Findings) -> Iterator[Table]:
    """A table for each family of comparisons other than the ladder's."""
    for family, (name, title) in FAMILY_TABLES.items():
        members = [result for result in findings.comparisons if result.comparison.family == family]
        remarks = []
        if family == "control":
            controls = [findings.variants[each] for each in dict.fromkeys(each.comparison.variant for each in members)]
            remarks += [f"{control.label} is {control.settings['change']}." for control in controls]
        remarks += notes.on_sampling_cost(findings)
        remarks += notes.on_findings(findings, [each.headlines.get(findings.metric.name) for each in members])
        yield Table(name, title, [_family_row(findings, member) for member in members], remarks)


def measures_table(findings: Findings) -> Table:
    """Each comparison under GenPPL and every further metric. It has no rows without one of those."""
    metrics = dict.fromkeys([findings.gen_ppl, *findings.further_metrics])
    rows = []
    contrasts = []
    for result in findings.comparisons:
        for metric in metrics:
            contrast = result.headlines.get(metric.name)
            contrasts.append(contrast)
            rows.append(
                {
                    "Variant": findings.label(result.comparison.variant),
                    "Against": findings.label(result.comparison.baseline),
                    "Measure": metric.label,
                    **_step_and_seeds(findings, result, metric),
                    "Difference": wording.effect(contrast),
                    "Finding": wording.bounded_finding(contrast) if contrast else wording.obstacle(result, metric),
                }
            )
    measurements = [findings.measurements[name] for name in findings.compared]
    remarks = [*notes.on_evaluations(measurements), *notes.on_further_metrics(findings, measurements)]
    remarks += notes.on_findings(findings, contrasts)
    return Table("measures", "The comparisons under each measure", rows if len(metrics) > 1 else [], remarks)


def trend_table(findings: Findings) -> Table:
    """How each comparison changes with size, under the headline metric and the NELBO."""
    rows = [
        {
            "Comparison": wording.series_title(findings, trend.series),
            "Measure": metric.label,
            "Step": "; ".join(wording.series_steps(findings, trend.series)),
            "Seeds": str(trend.slope.n),
            "For each doubling": formatting.change(metric, trend.per_doubling),
            "Finding": trend.finding,
        }
        for metric in dict.fromkeys([findings.metric, findings.likelihood])
        for trend in findings.trends
        if trend.metric == metric
    ]
    note = (
        "The change in a difference for each doubling of its baseline's parameters, fitted per seed, with the paired "
        "95% interval. Falls means that it moves down, as from −2% to −5%. Findings use Holm's correction within "
        "the family. They say nothing outside these sizes."
    )
    return Table("trends", "The trend with size", rows, [note])
