"""The rows of other systems' samples: in a table of their own, and beside the variants in others."""

import math
from collections.abc import Sequence

from langdit.registry.metrics import ENTROPY, TRANSITION_KL, Metric
from langdit.report import formatting
from langdit.report.outside import differences, label, scored
from langdit.report.tables.table import Table
from langdit.stats.findings import Findings
from langdit.stats.outside import OutsideRow
from langdit.text import MISSING, listed

_NOTE = (
    "An outside row is another system's samples, under the same scorer, protocol and tokenizer. It has no seeds, so it "
    "has no interval and no finding. Its sampling error is one standard error."
)


def _cells(findings: Findings, row: OutsideRow, metrics: Sequence[Metric]) -> dict[str, str]:
    cells = {each.label: formatting.number(each, row.values[each.name]) for each in metrics if each.name in row.values}
    error = row.values.get(f"{findings.gen_ppl.name}_se", math.nan)
    kl_error = row.values.get(f"{TRANSITION_KL.name}_se", math.nan)
    cells["Sampling error"] = MISSING if math.isnan(error) else f"±{error:.1%}"
    cells["KL error"] = "" if math.isnan(kl_error) else f"±{kl_error:.3f}"
    return cells


def rows(findings: Findings, metrics: Sequence[Metric]) -> list[dict[str, str]]:
    """The rows for a table of variants that has these metrics."""
    return [{"Variant": label(findings, row)} | _cells(findings, row, metrics) for row in scored(findings)]


def notes(findings: Findings) -> list[str]:
    """The note under a table that has outside rows."""
    return [_NOTE] if scored(findings) else []


def outside_table(findings: Findings) -> Table:
    """Each outside row with its count and length, and how those differ from the variants'."""
    metrics = dict.fromkeys([findings.metric, findings.gen_ppl, ENTROPY, *findings.further_metrics])
    table = []
    for row in scored(findings):
        mean, least, most = row.lengths
        table.append(
            {
                "Variant": label(findings, row),
                "Samples": f"{row.samples:,}",
                "Tokens": f"{mean:,.0f}" + (f" ({least:,} to {most:,})" if least < most else ""),
                **_cells(findings, row, list(metrics)),
                "Remark": listed([text.partition(":")[0] for text in differences(row)] or [""]),
            }
        )
    return Table("outside", "Other systems' samples", table, notes(findings))
