"""The cells and notes that several tables share."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from langdit.analysis import formatting
from langdit.analysis.alignment import takes_nfe
from langdit.analysis.study import Reading, Study
from langdit.spec.evaluations import own_sampler_name
from langdit.spec.metrics import GEN_PPL, Metric
from langdit.spec.sweep import Comparison

VERDICTS_NOTE = (
    "Brackets are 95% t intervals over seeds, paired by seed for differences, and not adjusted. Verdicts use Holm's "
    "correction within the family; an unresolved one gives the seeds for 80% power at the observed effect."
)
_SAMPLING_COST = (
    "Each formulation samples at its own budget. Calls are the network's, and sampling FLOPs are for one sample."
)
PUBLISHED_COLUMN = "Published (GenPPL/token)"


def _protocol_line(study: Study, reading: Reading) -> str:
    if reading.rows.empty:
        return ""
    row = reading.rows.iloc[0]
    weighted = ", weighted self-conditioning" if row["self_cond"] == "weighted" else ""
    scorer = f"a local scorer ({row['scorer'][7:15]})" if row["scorer"].startswith("sha256:") else row["scorer"]
    own = own_sampler_name(study.variants[reading.variant]["formulation.name"])
    sampler = "" if row["sampler"] == own else f" of the {row['sampler']} sampler"
    budget = f"{row['nfe']} denoising steps" if takes_nfe(study, reading.variant) else "one token a call"
    prompt = f" that continue {row['prompt_tokens']:,} held-out tokens" if row["prompt_tokens"] else ""
    return (
        f"{row['samples']:,} samples{prompt}, {budget}{sampler}, temperature {row['temperature']:g}{weighted}, "
        f"scored by {scorer} under the {row['protocol']} protocol"
    )


def protocol_notes(study: Study, readings: list[Reading]) -> list[str]:
    """One line, or where variants are evaluated differently, one for each group of them."""
    groups: dict[str, list[str]] = {}
    for reading in readings:
        if line := _protocol_line(study, reading):
            groups.setdefault(line, []).append(reading.variant)
    return [f"{', '.join(names)}: {line}." if len(groups) > 1 else f"{line}." for line, names in groups.items()]


def sampling_cost(study: Study, reading: Reading) -> dict[str, str]:
    if not study.samples_in_several_ways:
        return {}
    calls, flops = reading.mean("denoiser_calls"), reading.mean("sampling_flops")
    return {"Calls": formatting.calls(calls), "Sampling FLOPs": formatting.flops(flops)}


def sampling_cost_notes(study: Study) -> list[str]:
    return [_SAMPLING_COST] if study.samples_in_several_ways else []


def seed_count(study: Study, reading: Reading, metric: Metric | None = None) -> str:
    have, wanted = reading.estimate(metric or study.metric).n, int((study.runs["variant"] == reading.variant).sum())
    return str(have) if have == wanted else f"{have} of {wanted}"


def headline_row(
    study: Study, contrasts: pd.DataFrame, comparison: Comparison, metric: Metric | None = None
) -> Mapping[Any, Any] | None:
    wanted = {"family": comparison.family, "variant": comparison.variant, "baseline": comparison.baseline}
    found = contrasts[
        (contrasts[list(wanted)] == pd.Series(wanted)).all(axis=1)
        & (contrasts["metric"] == (metric or study.metric).name)
    ]
    return next(iter(found[found["headline"].astype(bool)].to_dict("records")), None)


def against_published(reading: Reading, figure: float | None, comparable: bool) -> dict[str, str]:
    ours = reading.estimate(GEN_PPL)
    compared = figure and comparable and ours.n
    return {
        PUBLISHED_COLUMN: f"{figure:.2f}" if figure else "",
        "Ours vs published": f"{math.exp(ours.mean) / figure - 1:+.1%}" if figure and compared else "",
    }


def distinct(study: Study, column: str) -> list[str]:
    found = pd.concat([frame[column] for frame in (study.runs, study.evaluations) if column in frame] or [pd.Series()])
    return sorted({part for value in found.dropna() for part in formatting.setting(value).split(",") if part})
