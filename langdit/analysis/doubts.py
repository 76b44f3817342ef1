"""Reasons to doubt a sweep's results: the runs that are missing, and warnings."""

from collections.abc import Iterator

from langdit.analysis import formatting, published
from langdit.analysis.cells import distinct
from langdit.analysis.study import Study
from langdit.analysis.table import Table
from langdit.spec.metrics import REFERENCES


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
                    "Variant": run["variant"],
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
            yield name


def warnings(study: Study) -> list[str]:
    found = list(study.step_notes)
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
    if (
        "scorer_revision" in study.evaluations
        and (study.evaluations.groupby("scorer")["scorer_revision"].nunique() > 1).any()
    ):
        found.append("The scorer's files differ between evaluations, so their GenPPLs may not be comparable.")
    if started["micro_batch"].nunique() > 1 and (started["model.dropout"] > 0).any():
        found.append("Runs used different micro-batches, so they do not share their dropout masks.")
    if (started["device_name"].dropna() == "cpu").nunique() > 1:
        found.append("Some runs trained on a CPU and some on a GPU, so they do not share their noise.")
    return found


def scale_note(study: Study) -> str:
    if any(published.is_paper_scale(variant, extended=True) for variant in study.variants.values()):
        return ""
    largest = int(study.runs["parameters"].max())
    return (
        f"These models have up to {largest:,} parameters and differ from the paper's setting. "
        "They say little about its 334M model."
    )
