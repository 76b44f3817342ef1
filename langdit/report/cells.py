"""The cells and notes that several tables share."""

from collections.abc import Iterable, Mapping

import pandas as pd

from langdit.config.evaluations import own_sampler_name
from langdit.registry.metrics import Metric
from langdit.report import formatting
from langdit.stats.alignment import takes_nfe, why_incomparable
from langdit.stats.contrasts import Row, shown
from langdit.stats.results import Reading, Study
from langdit.sweep.comparison import Comparison
from langdit.text import MISSING

_INTERVALS = {
    "pooled": "paired by seed, with the family's spread where that is wider than a contrast's own",
    "paired": "paired by seed",
}
_CORRECTED = (
    "* Open, though its interval alone would settle it. Of several intervals one can miss by chance, so findings are "
    "corrected for their number, and intervals are not."
)
_SAMPLING_COST = (
    "Each formulation samples at its own budget. Calls are the network's, and sampling FLOPs are for one sample."
)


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
    groups: dict[str, dict[str, None]] = {}
    for reading in readings:
        if line := _protocol_line(study, reading):
            groups.setdefault(line, {})[study.label(reading.variant)] = None
    return [f"{', '.join(names)}: {line}." if len(groups) > 1 else f"{line}." for line, names in groups.items()]


def sampling_cost(study: Study, reading: Reading) -> dict[str, str]:
    if not study.samples_in_several_ways:
        return {}
    calls, flops = reading.mean("denoiser_calls"), reading.mean("sampling_flops")
    return {"Calls": formatting.calls(calls), "Sampling FLOPs": formatting.flops(flops)}


def sampling_cost_notes(study: Study) -> list[str]:
    return [_SAMPLING_COST] if study.samples_in_several_ways else []


def seed_count(study: Study, reading: Reading, metric: Metric | None = None) -> str:
    return seeds_of(study, [reading.variant], reading.estimate(metric or study.metric).n)


def seeds_of(study: Study, names: Iterable[str], have: int) -> str:
    """With the number that all of these variants are to have, if that is more."""
    runs = study.whole.runs
    wanted = len(set.intersection(*(set(runs.loc[runs["variant"] == name, "seed"]) for name in names)))
    return str(have) if have == wanted else f"{have} of {wanted}"


def own_seeds(have: int, stated: int) -> str:
    """To follow a figure that rests on other seeds than its row says."""
    return f" ({have} seed{'s' * (have > 1)})" if have and have != stated else ""


def step_text(study: Study, steps: Mapping[str, int] | None) -> str:
    """Where variants are read. A step is shown with its plan where that is not the length that all have."""
    variants, texts = study.whole.variants, []
    for name, step in (steps or {}).items():
        end, grid = study.whole.end_of(name), variants[name]["grid"]
        ends = {row["train.steps"] for other, row in variants.items() if row["grid"] == grid or other in (steps or ())}
        texts.append(f"{step:,} of {end:,}" if step < end and len(ends) > 1 else f"{step:,}")
    return " vs ".join(dict.fromkeys(texts)) or MISSING


def contrast(metric: Metric, row: Row | None) -> str:
    return formatting.change(metric, shown(row)) if row else MISSING


def open_by_correction(row: Row) -> bool:
    """Whether its interval, read alone, seems to settle it."""
    result = shown(row)
    alone = result.low > 0 or result.high < 0 or max(-result.low, result.high) < row["margin"]
    return bool(row["finding"] == "open" and alone)


def finding(row: Row) -> str:
    return "open*" if open_by_correction(row) else str(row["finding"])


def verdict(metric: Metric, row: Row | None) -> str:
    """The finding, and for an open one how large the effect can still be."""
    if row is None or row["finding"] != "open":
        return finding(row) if row else MISSING
    return f"{finding(row)} (up to {formatting.at_most(metric, shown(row))})" if row["n"] > 1 else "open (one seed)"


def needs(row: Row | None) -> str:
    return str(row["needs"]) if row and row["finding"] == "open" else ""


def flag_notes(study: Study, rows: Iterable[Row | None]) -> list[str]:
    notes = {}
    for row in (row for row in rows if row and row["flag"]):
        gain = " over ".join(study.label(name) for name in (row["variant"], row["baseline"]) if name)
        notes[f"Flag: the gain of {gain} comes with {row['flag']}."] = True
    return list(notes)


def findings_notes(study: Study, rows: Iterable[Row | None]) -> list[str]:
    note = (
        f"Brackets are 95% t intervals over seeds; those of differences are {_INTERVALS[study.interval]}. Findings use "
        f"Holm's correction within the family. Negligible means within ±{formatting.amount(study.metric, study.margin)}"
        f" of {study.metric.label}, and open that the seeds do not settle it."
    )
    return [_CORRECTED, note] if any(row and open_by_correction(row) for row in rows) else [note]


def why_no_contrast(study: Study, comparison: Comparison, metric: Metric) -> str:
    steps = study.steps_for(comparison)
    if steps is None:
        return "no common step"
    if any(step not in study.steps_of(name) for name, step in steps.items()):
        return "a final step is not evaluated"
    evaluated = all(len(study.reading(name, step).rows) for name, step in steps.items())
    return why_incomparable(study, steps, metric) or ("no common protocol or seed" if evaluated else "runs missing")


def distinct(study: Study, column: str) -> list[str]:
    found = pd.concat([frame[column] for frame in (study.runs, study.evaluations) if column in frame] or [pd.Series()])
    return sorted({part for value in found.dropna() for part in formatting.setting(value).split(",") if part})
