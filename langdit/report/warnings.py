"""Reasons to doubt a sweep's results: the runs that are missing, and warnings."""

from collections.abc import Iterator

from langdit.registry.metrics import FEWEST_COMPARED, REFERENCES
from langdit.report import formatting, published
from langdit.report.cells import distinct, step_text
from langdit.report.overview import title_of
from langdit.report.table import Table
from langdit.stats.comparisons import all_comparisons
from langdit.stats.matched import MISS
from langdit.stats.results import Study
from langdit.text import listed

_MOST_NAMED = 6


def missing_table(study: Study) -> Table:
    rows = []
    for run in study.runs.to_dict("records"):
        reading = study.reading(run["variant"])
        usable = run["seed"] in reading.values(study.metric).index
        if run["status"] != "done" or not usable:
            evaluated = run["seed"] in set(reading.rows["seed"])
            absent = (
                f"its {study.metric.label} is not finite" if evaluated else f"no evaluation at step {reading.step:,}"
            )
            cause = run["cause"] or (f"its step {reading.step:,} is in the tables" if usable else absent)
            rows.append(
                {
                    "Variant": study.label(run["variant"]),
                    "Seed": str(run["seed"]),
                    "Status": run["status"],
                    "Checkpoint": f"{run['step']:,}",
                    "Cause": cause,
                }
            )
    return Table(
        "missing",
        "Runs that are missing or unfinished",
        rows,
        ["Nothing is imputed. A contrast uses the seeds that all its sides have."],
    )


def _outside_the_references(study: Study) -> Iterator[str]:
    for name in study.variants if study.metric.rewards_repetition else ():
        reading = study.reading(name)
        ours = formatting.natural(study.metric, reading.estimate(study.metric).mean)
        real, shuffled = (reading.mean(f"{kind}_{study.metric.name}") for kind in REFERENCES)
        if ours < min(real, shuffled) or ours > max(real, shuffled):
            yield study.label(name)


def _unmatched(study: Study) -> Iterator[str]:
    readings = (each for name in study.variants for each in study.readings(name, study.step_of(name)))
    rows = [row for reading in readings for row in reading.rows.to_dict("records")]
    for way, side in (("higher", "below"), ("lower", "above")):
        if runs := dict.fromkeys(f"{row['variant']} seed {row['seed']}" for row in rows if row.get(MISS) == way):
            yield (
                f"No GenPPL at matched entropy for {', '.join(runs)}: the entropy is {side} the target at every "
                f"temperature. Add a {way} one to eval.temperature."
            )


def _without_distance(study: Study) -> Iterator[str]:
    readings = [reading for name in study.variants if len((reading := study.reading(name)).rows)]
    for metric in (each for each in study.further_metrics if each.stage == "features"):
        asking = [each for each in readings if metric.name in study.variants[each.variant]["eval.metrics"]]
        if lacking := [each.variant for each in asking if not each.estimate(metric).n]:
            yield (
                f"{metric.label} has no value for {', '.join(lacking)}. It needs {FEWEST_COMPARED} samples or more, "
                "twice as many held-out rows as samples, and a step with all of eval.samples."
            )


def _faults(study: Study) -> Iterator[str]:
    for status in ("diverged", "failed"):
        runs = study.runs[study.runs["status"] == status]
        if names := [f"{study.label(run['variant'])} seed {run['seed']}" for run in runs.to_dict("records")]:
            yield f"{listed(names, _MOST_NAMED)} {status}. A contrast leaves out the seeds that one of its sides lacks."


def _other_steps(study: Study) -> Iterator[str]:
    """The comparisons that are not read where a reader would think."""
    unmoved, unequal = [], []
    for comparison in all_comparisons(study):
        steps = study.steps_for(comparison) or {}
        if study.asked_step and steps and study.asked_step not in steps.values():
            unmoved.append(f"{title_of(study, comparison)} (at {step_text(study, steps)})")
        ends = {study.end_of(name) for name in steps}
        unequal += [study.label(name) for name, step in steps.items() if len(ends) > 1 and step < study.end_of(name)]
    if unmoved:
        yield f"Step {study.asked_step:,} cannot be read for {listed(unmoved, _MOST_NAMED)}."
    if names := list(dict.fromkeys(unequal)):
        yield (
            f"Variants differ in length, so at a common step {listed(names, _MOST_NAMED)} "
            f"{'has' if len(names) == 1 else 'have'} not finished training. They are also compared each at its own end."
        )


def warnings(study: Study) -> list[str]:
    """They are the whole study's, since its findings are."""
    study = study.whole
    found = [*study.step_notes, *_faults(study), *_other_steps(study)]
    if study.evaluations.empty:
        found.append(
            "Nothing has been evaluated under these settings. Give the --scale and --set that the sweep ran with."
        )
    if outside := list(_outside_the_references(study)):
        found.append(
            f"The {study.metric.label} of {', '.join(outside)} is not between real and shuffled text, "
            "so it may not measure quality there. Go by NELBO and entropy too."
        )
    if len(digests := distinct(study, "code_digest")) > 1:
        found.append(
            f"These results come from {len(digests)} versions of the code. If a change bears on them, use --retrain."
        )
    started = study.runs.reindex(
        columns=[*dict.fromkeys([*study.runs.columns, "data_checksum", "micro_batch", "device_name"])]
    )
    corpus = [column for column in started if str(column).startswith("data.")]
    if (
        started.groupby([started[column].map(formatting.setting) for column in corpus])["data_checksum"].nunique() > 1
    ).any():
        found.append("Runs on the same data set saw different tokens: it changed under its name. Pin data.revision.")
    shown = study.shown()
    if "scorer_revision" in shown and (shown.groupby("scorer")["scorer_revision"].nunique() > 1).any():
        found.append("The scorer's files differ between evaluations, so their GenPPLs may not be comparable.")
    if shown["scorer"].nunique() > 1 or shown["protocol"].nunique() > 1:
        found.append("Variants have different scorers or protocols. Their GenPPLs cannot be compared across those.")
    if started["micro_batch"].nunique() > 1 and (started["model.dropout"] > 0).any():
        found.append("Runs used different micro-batches, so they do not share their dropout masks.")
    if (started["device_name"].dropna() == "cpu").nunique() > 1:
        found.append("Some runs trained on a CPU and some on a GPU, so they do not share their noise.")
    if (shown["nelbo_estimator"] == 1).any():
        found.append(
            "The NELBO is from the first estimator, whose noise can be larger than the differences in it. "
            "A scorer that wants a BOS, as Llama's does, got none."
        )
    return [*found, *_unmatched(study), *_without_distance(study)]


def scale_note(study: Study) -> str:
    if any(published.is_paper_scale(variant, extended=True) for variant in study.variants.values()):
        return ""
    largest = int(study.runs["parameters"].max())
    return (
        f"These models have up to {largest:,} parameters and differ from the paper's setting. "
        "They say little about its 334M model."
    )
