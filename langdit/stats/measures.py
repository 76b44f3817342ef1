"""The tables of further measures, and of the ways in which a run was sampled."""

from collections.abc import Iterator

import pandas as pd

from langdit.registry.metrics import ENTROPY, FEW_FOR_MAUVE, GEN_PPL, MATCHED, MAUVE, Metric
from langdit.report import cells, formatting
from langdit.report.table import Table
from langdit.stats.comparisons import all_comparisons
from langdit.stats.contrasts import headline_row, paired
from langdit.stats.matched import TARGET
from langdit.stats.results import Reading, Study

_DISTANCES = (
    "MMD and MAUVE compare the samples with as many held-out rows. The real text's figure is the floor: that of "
    "other held-out rows."
)


def gen_ppl_of(study: Study) -> Metric:
    """Per token or per byte, as the headline is."""
    return study.metric if study.metric.rewards_repetition else MATCHED.get(study.metric, GEN_PPL)


def shown_further(study: Study) -> list[Metric]:
    """Of the two GenPPLs at matched entropy, only the headline's kind."""
    return [metric for metric in study.further_metrics if MATCHED.get(metric, gen_ppl_of(study)) == gen_ppl_of(study)]


def further_notes(study: Study, readings: list[Reading]) -> Iterator[str]:
    for metric in shown_further(study):
        unit = f", in {metric.unit}" if metric.unit else ""
        if metric not in MATCHED:
            margin = formatting.amount(metric, study.margin)
            yield f"{metric.label}{unit}: {metric.better} is better, and within ±{margin} is negligible."
        elif targets := {f"{target:.3f}": None for each in readings if pd.notna(target := each.mean(TARGET))}:
            yield f"{metric.label} is interpolated between temperatures, at an entropy of {' or '.join(targets)}."
    if any(metric.stage == "features" for metric in study.further_metrics):
        yield _DISTANCES
    fewest = min((each.setting("samples") for each in readings if len(each.rows)), default=FEW_FOR_MAUVE)
    if MAUVE in study.further_metrics and fewest < FEW_FOR_MAUVE:
        yield f"{MAUVE.label} wants thousands of samples, and has {fewest:,}. Compare it only at equal numbers."


def measures_table(study: Study, contrasts: pd.DataFrame) -> Table:
    """Each comparison under every further measure, with the verdicts that the other tables give the headline alone."""
    metrics, rows, judged = dict.fromkeys([gen_ppl_of(study), *shown_further(study)]), [], []
    comparisons = all_comparisons(study) if len(metrics) > 1 else []
    for comparison in sorted(comparisons, key=lambda each: each.family != "total"):
        for metric in metrics:
            row = headline_row(study, contrasts, comparison, metric)
            judged.append(row)
            rows.append(
                {
                    "Variant": study.label(comparison.variant),
                    "Against": study.label(comparison.baseline),
                    "Measure": metric.label,
                    "Step": cells.step_text(study, study.steps_for(comparison)),
                    "Seeds": cells.seeds_of(study, comparison.weights, row["n"] if row else 0),
                    "Difference": cells.contrast(metric, row),
                    "Verdict": cells.verdict(metric, row) if row else cells.why_no_contrast(study, comparison, metric),
                }
            )
    readings = [study.reading(name) for name in study.matched]
    notes = [*cells.protocol_notes(study, readings), *further_notes(study, readings)]
    notes += cells.findings_notes(study, judged)
    return Table("measures", "The comparisons under each measure", rows, notes)


def by_calls(study: Study, variant: str) -> list[Reading]:
    """Its readings at the compared step, with those at equal calls together."""
    readings = study.readings(variant, study.step_of(variant))
    return sorted(readings, key=lambda each: (each.mean("denoiser_calls"), each.setting("temperature")))


def _against_first_sampler(study: Study, reading: Reading, readings: list[Reading]) -> str:
    def budget(each: Reading) -> tuple[float, float]:
        return each.mean("denoiser_calls"), each.setting("temperature")

    first = readings[0].setting("sampler")
    if reading.setting("sampler") == first:
        return ""
    for other in readings:
        if other.setting("sampler") == first and budget(other) == budget(reading):
            difference = paired({"this": 1, "first": -1}, {"this": reading, "first": other}, gen_ppl_of(study))
            seeds = cells.own_seeds(difference.n, reading.estimate(gen_ppl_of(study)).n)
            return formatting.change(gen_ppl_of(study), difference) + seeds
    return "none at equal calls"


def sampling_table(study: Study) -> Table:
    """For variants that are sampled in several ways."""
    metric, rows = gen_ppl_of(study), []
    beside = [ENTROPY, *(each for each in study.further_metrics if each not in MATCHED)]
    for name in study.matched:
        asked = study.readings(name, study.step_of(name))
        for reading in by_calls(study, name) if len(asked) > 1 else ():
            rows.append(
                {
                    "Variant": study.label(name),
                    "Step": cells.step_text(study, {name: reading.step}),
                    "Calls": formatting.calls(reading.mean("denoiser_calls")),
                    "Temperature": f"{reading.setting('temperature'):g}",
                    "Sampler": reading.setting("sampler"),
                    "Seeds": cells.seed_count(study, reading, metric),
                    metric.label: formatting.level(metric, reading.estimate(metric)),
                    "Vs first sampler": _against_first_sampler(study, reading, asked),
                    **{each.label: formatting.level(each, reading.estimate(each), interval=False) for each in beside},
                }
            )
    note = "Calls are the denoiser's. Samplers are compared at equal calls, by seed, and without a correction."
    return Table("sampling", "Samplers, calls and temperatures", rows, [note])
