"""The notes that several tables have under them."""

import math
from collections.abc import Iterable, Iterator, Sequence

from langdit.config.evaluations import own_sampler_name
from langdit.config.settings import TRUTH
from langdit.registry.metrics import (
    AT_MATCHED_ENTROPY,
    EXCESS_NELBO,
    FEW_FOR_MAUVE,
    LIKELIHOOD,
    MAUVE,
    TRANSITION_KL,
    TRUE_NLL,
)
from langdit.report import formatting, tuning, wording
from langdit.stats.contrasts import Contrast
from langdit.stats.findings import Findings
from langdit.stats.matched_entropy import TARGET_ENTROPY
from langdit.stats.results import Measurement
from langdit.text import listed

_INTERVALS = {
    "pooled": "paired by seed, and pooled: they allow for the family's typical spread and for sampling error",
    "paired": "paired by seed",
}
_SAMPLING_COST = (
    "Each formulation samples at its own budget. Calls are the network's, and sampling FLOPs are for one sample."
)


def _evaluation_note(measurement: Measurement) -> str:
    row = measurement.settings
    weighted = ", weighted self-conditioning" if row["self_cond"] == "weighted" else ""
    scorer = f"a local scorer ({row['scorer'][7:15]})" if row["scorer"].startswith("sha256:") else row["scorer"]
    scoring = "the chain itself" if scorer == TRUTH else f"{scorer} under the {row['protocol']} protocol"
    own = own_sampler_name(measurement.variant.settings["formulation.name"])
    sampler = "" if row["sampler"] == own else f" of the {row['sampler']} sampler"
    budget = f"{row['nfe']} denoising steps" if measurement.variant.uses_nfe else "one token a call"
    prompt = f" that continue {row['prompt_tokens']:,} held-out tokens" if row["prompt_tokens"] else ""
    return (
        f"{row['samples']:,} samples{prompt}, {budget}{sampler}, temperature {row['temperature']:g}{weighted}, "
        f"scored by {scoring}."
    )


def on_evaluations(measurements: Iterable[Measurement]) -> Iterator[str]:
    """Says how the samples were drawn and scored: once, or for each group of variants that are evaluated alike."""
    groups: dict[str, list[str]] = {}
    for measurement in measurements:
        if measurement.seeds:
            groups.setdefault(_evaluation_note(measurement), []).append(measurement.variant.label)
    for line, names in groups.items():
        yield f"{', '.join(dict.fromkeys(names))}: {line}" if len(groups) > 1 else line


def on_sampling_cost(findings: Findings) -> Iterator[str]:
    """Explains the columns of sampling cost, where tables have them."""
    if findings.samples_in_several_ways:
        yield _SAMPLING_COST


def on_flags(findings: Findings, contrasts: Iterable[Contrast | None]) -> Iterator[str]:
    """Names the gains that come with a loss of diversity."""
    notes = []
    for contrast in contrasts:
        if contrast and contrast.diversity_losses:
            names = [
                findings.label(name) for name in (contrast.comparison.variant, contrast.comparison.baseline) if name
            ]
            notes.append(f"Flag: the gain of {' over '.join(names)} comes with {wording.flag(contrast)}.")
    yield from dict.fromkeys(notes)


def on_unusual_runs(findings: Findings, contrasts: Iterable[Contrast | None]) -> Iterator[str]:
    """Gives each contrast that an unusual run enters seed by seed."""
    for contrast in filter(None, contrasts):
        if runs := [f"{side.variant.label} seed {seed}" for side, seed in findings.unusual_in(contrast)]:
            what = "an unusual run" if len(runs) == 1 else "unusual runs"
            yield (
                f"{wording.title(findings, contrast.comparison)} includes {what}, {listed(runs)}. "
                f"{contrast.metric.label} is {wording.seed_by_seed(contrast)}."
            )


def on_findings(findings: Findings, contrasts: Sequence[Contrast | None]) -> Iterator[str]:
    """Explains the intervals and findings of a table that shows these contrasts."""
    yield from tuning.on_tuned_values(findings)
    yield from on_unusual_runs(findings, contrasts)
    if any(contrast and contrast.open_by_correction for contrast in contrasts):
        yield (
            "* Open, though its interval alone would settle it. Of several intervals one can miss by chance, so "
            "findings are corrected for their number, and intervals are not."
        )
    yield (
        f"Brackets are 95% t intervals over seeds; those of differences are {_INTERVALS[findings.interval]}. Findings "
        f"use Holm's correction within the family. Negligible means within {wording.margin(findings)} of "
        f"{findings.metric.label}, and open that the seeds do not settle it."
    )
    if any(contrast and contrast.finding != "open" for contrast in contrasts):
        yield "No interval allows for a rare bad run that its seeds did not meet, so a settled finding can miss one."


def on_further_metrics(findings: Findings, measurements: Sequence[Measurement]) -> Iterator[str]:
    """Explains the metrics that not every evaluation has."""
    targets = [f"{each.mean[TARGET_ENTROPY]:.3f}" for each in measurements if not math.isnan(each.mean[TARGET_ENTROPY])]
    labels: dict[str, list[str]] = {}
    for metric in findings.further_metrics:
        if metric not in AT_MATCHED_ENTROPY:
            margin = formatting.amount(metric, findings.margin)
            labels.setdefault(f"{metric.better} is better, and within ±{margin} is negligible.", []).append(
                metric.label
            )
        elif targets:
            entropies = " or ".join(dict.fromkeys(targets))
            yield f"{metric.label} is interpolated between temperatures, at an entropy of {entropies}."
    yield from (f"{listed(own)}: {reading}" for reading, own in labels.items())
    if any(metric.stage == "features" for metric in findings.further_metrics):
        yield (
            "MMD and MAUVE compare the samples with as many held-out rows. The real text's figure is the floor: that "
            "of other held-out rows."
        )
    fewest = min((each.settings["samples"] for each in measurements if each.seeds), default=FEW_FOR_MAUVE)
    if MAUVE in findings.further_metrics and fewest < FEW_FOR_MAUVE:
        yield f"{MAUVE.label} wants thousands of samples, and has {fewest:,}. Compare it only at equal numbers."


def on_chain(measurements: Sequence[Measurement]) -> Iterator[str]:
    """Explains a chain's figures and reference rows, if the corpus is one."""
    known = [each for each in measurements if not math.isnan(each.mean[TRUE_NLL])]
    if not known:
        return
    truths = " or ".join(dict.fromkeys(f"{each.mean[TRUE_NLL]:.3f}" for each in known))
    error = max(each.mean[f"{LIKELIHOOD.name}_se"] for each in known)
    yield (
        f"{EXCESS_NELBO.label} is the held-out bound less the chain's own loss of {truths}. A perfect denoiser's is "
        f"zero but for the NELBO's noise, whose standard error is up to {error:.3f}."
    )
    yield (
        f"Real text's {TRANSITION_KL.label} is the floor for this many samples. A perfect denoiser takes the network's "
        "place, so what it has above that floor is the error of the variant's sampler, schedule and codebook."
    )
