"""What outputs call other systems' samples, and how they say that those are unlike the variants'."""

from collections.abc import Iterator, Sequence

from langdit.stats.findings import Findings
from langdit.stats.outside import OutsideRow


def scored(findings: Findings) -> list[OutsideRow]:
    """The outside rows that have figures."""
    return [row for row in findings.outside if row.samples]


def label(findings: Findings, row: OutsideRow) -> str:
    """What tables and figures call the row. If the variants are scored in several ways, it has one for each."""
    is_one_of_several = sum(other.name == row.name for other in findings.outside) > 1
    return f"{row.name} (outside{f', as for {findings.label(row.variants[0])}' if is_one_of_several else ''})"


def _numbers(numbers: Sequence[int]) -> str:
    return " or ".join(f"{number:,}" for number in numbers)


def differences(row: OutsideRow) -> list[str]:
    """How the row is unlike the variants, as clauses. Any figures stand after a colon."""
    found = []
    if row.our_lengths:
        found.append(f"its length differs: {row.lengths[0]:,.0f} tokens, against {_numbers(row.our_lengths)}")
    if row.our_samples:
        found.append(f"its count differs: {row.samples:,} samples, against {_numbers(row.our_samples)}")
    if row.has_no_prompts:
        found.append("it is scored without the prompts that the variants continue")
    if row.has_other_scorer_files:
        found.append("the scorer's files have changed between its scores and the variants'")
    return found


def warnings(findings: Findings) -> Iterator[str]:
    """Says how an outside row is unlike the variants', or that it is missing."""
    for row in findings.outside:
        if not row.samples:
            yield f"{label(findings, row)} has not been scored, so it is left out. `langdit sweep run` scores it."
        elif found := differences(row):
            yield f"{label(findings, row)} is not measured quite as the variants are: {'; '.join(found)}."
