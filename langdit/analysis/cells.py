"""The cells and notes that several tables share."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from langdit.analysis import formatting
from langdit.analysis.study import Reading, Study
from langdit.spec.sweep import Comparison

VERDICTS_NOTE = (
    "Brackets are 95% t intervals over seeds, paired by seed for differences, and not adjusted. Verdicts use Holm's "
    "correction within the family; an unresolved one gives the seeds for 80% power at the observed effect."
)
PUBLISHED_COLUMN = "Published (GenPPL/token)"


def _protocol_line(reading: Reading) -> str:
    if reading.rows.empty:
        return ""
    row = reading.rows.iloc[0]
    weighted = ", weighted self-conditioning" if row["self_cond"] == "weighted" else ""
    scorer = f"a local scorer ({row['scorer'][7:15]})" if row["scorer"].startswith("sha256:") else row["scorer"]
    return (
        f"{row['samples']:,} samples, {row['nfe']} denoising steps, temperature {row['temperature']:g}{weighted}, "
        f"scored by {scorer} under the {row['protocol']} protocol"
    )


def protocol_notes(readings: list[Reading]) -> list[str]:
    """One line, or where variants are evaluated differently, one for each group of them."""
    groups: dict[str, list[str]] = {}
    for reading in readings:
        if line := _protocol_line(reading):
            groups.setdefault(line, []).append(reading.variant)
    return [f"{', '.join(names)}: {line}." if len(groups) > 1 else f"{line}." for line, names in groups.items()]


def seed_count(study: Study, reading: Reading) -> str:
    have, wanted = reading.estimate(study.metric).n, int((study.runs["variant"] == reading.variant).sum())
    return str(have) if have == wanted else f"{have} of {wanted}"


def headline_row(
    study: Study, contrasts: pd.DataFrame, comparison: Comparison, metric: str | None = None
) -> Mapping[Any, Any] | None:
    wanted = {"family": comparison.family, "variant": comparison.variant, "baseline": comparison.baseline}
    found = contrasts[
        (contrasts[list(wanted)] == pd.Series(wanted)).all(axis=1) & (contrasts["metric"] == (metric or study.metric))
    ]
    return next(iter(found[found["headline"].astype(bool)].to_dict("records")), None)


def against_published(reading: Reading, figure: float | None, comparable: bool) -> dict[str, str]:
    ours = reading.estimate("gen_ppl")
    compared = figure and comparable and ours.n
    return {
        PUBLISHED_COLUMN: f"{figure:.2f}" if figure else "",
        "Ours vs published": f"{math.exp(ours.mean) / figure - 1:+.1%}" if figure and compared else "",
    }


def distinct(study: Study, column: str) -> list[str]:
    found = pd.concat([frame[column] for frame in (study.runs, study.evaluations) if column in frame] or [pd.Series()])
    return sorted({part for value in found.dropna() for part in formatting.setting(value).split(",") if part})
