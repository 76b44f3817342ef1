"""Table 4: the ladder, rung by rung."""

from langdit.registry.metrics import ENTROPY
from langdit.report import formatting, wording
from langdit.report.tables import notes, published
from langdit.report.tables.table import Table
from langdit.report.tables.variants import sampling_cost
from langdit.stats.contrasts import Contrast
from langdit.stats.findings import Findings
from langdit.stats.ladders import Ladder, Rung


def _rung_row(findings: Findings, rung: Rung) -> dict[str, str]:
    """Its Seeds and Step are those of its contrast, where it has one."""
    metric = findings.metric
    measurement = rung.measurement
    variant = measurement.variant
    level = measurement.estimates[metric.name]
    entropy = measurement.estimates[ENTROPY.name]
    steps = rung.contrast.steps if rung.contrast else {variant.name: measurement.step}
    seeds = rung.contrast.estimate.n if rung.contrast else level.n
    return {
        "Rung": variant.label.removesuffix(f",{variant.grid}"),
        "Change": variant.settings["change"],
        "Parameters": f"{variant.settings['parameters']:,}",
        "Step": wording.step_text(findings, steps),
        "Seeds": wording.seeds_text(findings, steps, seeds),
        metric.label: formatting.level(metric, level) + wording.own_seeds(level.n, seeds),
        "Vs rung before": "" if rung.is_first else wording.effect(rung.contrast),
        "Finding": "" if rung.is_first else wording.bounded_finding(rung.contrast),
        "Needs": wording.needs(rung.contrast),
        "Total": formatting.change(metric, rung.total) + wording.own_seeds(rung.total.n, seeds) if rung.total else "",
        ENTROPY.label: formatting.level(ENTROPY, entropy, interval=False) + wording.own_seeds(entropy.n, seeds),
        **sampling_cost(findings, measurement),
        **published.published_cells(measurement),
    }


def _contrast_note(findings: Findings, contrast: Contrast, detail: str = "") -> str:
    title = " against ".join(map(findings.label, contrast.sides))
    return f"{title}{detail}: {wording.effect(contrast)}, {wording.bounded_finding(contrast)}."


def table_4(findings: Findings, ladder: Ladder) -> Table:
    """The ladder at one grid value."""
    rows = [_rung_row(findings, rung) for rung in ladder.rungs]
    contrasts = [rung.contrast for rung in ladder.rungs]
    remarks = []
    if any(rung.total for rung in ladder.rungs):
        reference = findings.label(ladder.reference)
        remarks.append(f"Total is against {reference}.")
    if len({frozenset(rung.measurement.seeds) for rung in ladder.rungs if rung.measurement.seeds}) > 1:
        remarks.append("Rungs differ in their seeds. A difference uses those that both have, and a level all its own.")
    if ladder.overall:
        remarks.append(_contrast_note(findings, ladder.overall))
    for final in ladder.finals:
        steps = " and ".join(f"{step:,}" for step in final.steps.values())
        remarks.append(_contrast_note(findings, final, f", each at its end (steps {steps})"))
    remarks += notes.on_flags(findings, [*contrasts, ladder.overall])
    remarks += notes.on_evaluations(findings.measurements[rung.measurement.variant.name] for rung in ladder.rungs)
    remarks += notes.on_sampling_cost(findings)
    remarks += notes.on_unusual_runs(findings, [ladder.overall, *ladder.finals])
    remarks += notes.on_findings(findings, contrasts)
    if any(published.COLUMN in row for row in rows):
        remarks.append(published.NOTE)
    title = f"The ladder at step {ladder.step:,}"
    if ladder.grid:
        return Table(f"table4-{ladder.grid}", f"{title}, {ladder.grid}", rows, remarks)
    return Table("table4", title, rows, remarks)


def joint_table_4(findings: Findings, warnings: list[str]) -> Table:
    """The ladder at all grid values, as one table that stands alone."""
    parts = {ladder.grid: table_4(findings, ladder) for ladder in findings.ladders}
    rows = [{"Grid": grid, **row} for grid, part in parts.items() for row in part.rows]
    remarks = dict.fromkeys(note for part in parts.values() for note in part.notes)
    steps = " and ".join(dict.fromkeys(f"{ladder.step:,}" for ladder in findings.ladders))
    return Table("table4", f"The ladder at step {steps}", rows, list(remarks), warnings)
