"""What the results rest on: settings, cost, provenance, the runs that are missing, and reasons for doubt."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from langdit.analysis import formatting, published
from langdit.analysis.study import LOGARITHMIC, METRIC_NAMES, Study
from langdit.analysis.table import Table
from langdit.spec.dotted import show
from langdit.spec.identity import is_training_setting
from langdit.text import MISSING, duration

SAMPLE_IDS = (0, 1, 2)
_SAMPLE_CHARACTERS = 240
SampleReader = Callable[[str, int, str], list[dict[str, Any]]]
"""Gives the samples of (run id, step, evaluation id)."""


def _shown(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return MISSING if pd.isna(value) else f"{value:.10g}"
    return MISSING if value is None else show(value)


def _settings(study: Study) -> dict[str, list[str]]:
    keys = [
        str(key)
        for key in study.runs
        if "." in str(key) and (is_training_setting(str(key)) or str(key).startswith("eval."))
    ]
    return {key: [_shown(variant[key]) for variant in study.variants.values()] for key in keys}


def matrix_table(study: Study) -> Table:
    varying = {key: values for key, values in _settings(study).items() if len(set(values)) > 1}
    rows = [
        {"Variant": name} | {key: values[index] for key, values in varying.items()}
        for index, name in enumerate(study.variants)
    ]
    return Table("matrix", "The settings that differ", rows if varying else [])


def cost_table(study: Study) -> Table:
    rows = []
    for name, variant in study.variants.items():
        reading = study.reading(name)
        flops = reading.mean("flops")
        rows.append(
            {
                "Variant": name,
                "Parameters": f"{variant['parameters']:,}",
                "Step": f"{reading.step:,}",
                "Training FLOPs": MISSING if pd.isna(flops) else f"{flops:.3e}",
                "Training time": duration(reading.mean("train_seconds")),
                "One evaluation": duration(reading.mean("eval_seconds")),
                "Device": ", ".join(reading.rows.get("device_name", pd.Series()).unique()),
            }
        )
    note = "Means a run; times are wall time. FLOPs count the matrix products that training needs, in both passes."
    return Table("cost", "Cost", rows, [note])


def missing_table(study: Study) -> Table:
    rows = []
    for run in study.runs.to_dict("records"):
        reading = study.reading(run["variant"])
        usable = run["seed"] in reading.values(study.metric).index
        if run["status"] != "done" or not usable:
            evaluated = run["seed"] in set(reading.rows["seed"])
            absent = (
                f"its {METRIC_NAMES[study.metric]} is not finite"
                if evaluated
                else f"no evaluation at step {reading.step:,}"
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


def _distinct(study: Study, column: str) -> list[str]:
    found = pd.concat([frame[column] for frame in (study.runs, study.evaluations) if column in frame] or [pd.Series()])
    return sorted({part for value in found.dropna() for part in _shown(value).split(",") if part})


def provenance_table(study: Study) -> Table:
    recorded = ["data_pin", "data_checksum", "scorer_revision", "code_version", "code_revision", "code_digest"]
    recorded += ["torch_version", "device_name", "workers", "micro_batch"]
    items = {"scale": study.scale, "seeds": ", ".join(map(str, study.seeds))}
    items |= {column.replace("_", " "): ", ".join(_distinct(study, column)) for column in recorded}
    groups: dict[str, list[str]] = {}
    for key, values in _settings(study).items():
        if len(set(values)) == 1 and values[0] != MISSING:
            group, _, name = key.partition(".")
            groups.setdefault(group, []).append(f"{name}: {values[0]}")
    items |= {group: ", ".join(members) for group, members in groups.items()}
    return Table(
        "provenance",
        "Protocol and provenance",
        [{"Item": item, "Value": value} for item, value in items.items() if value],
    )


def samples_table(study: Study, read_samples: SampleReader) -> Table:
    """The same ids at the same seed for every variant. They are never picked."""
    rows, seed = [], study.seeds[0]
    for name in study.variants:
        reading = study.reading(name)
        for row in reading.rows[reading.rows["seed"] == seed].to_dict("records"):
            texts = [
                sample["text"]
                for sample in read_samples(row["run_id"], reading.step, row["evaluation_id"])
                if sample["sample_id"] in SAMPLE_IDS
            ]
            cut = [text[:_SAMPLE_CHARACTERS] + "..." * (len(text) > _SAMPLE_CHARACTERS) for text in texts]
            rows.append(
                {"Variant": name} | {f"Sample {index}": text for index, text in zip(SAMPLE_IDS, cut, strict=False)}
            )
    return Table(
        "samples",
        f"Samples by fixed id, at seed {seed}",
        rows,
        ["A sample's id fixes its noise, so a column starts from the same state."],
    )


def _outside_the_references(study: Study) -> Iterator[str]:
    for name in study.variants if study.metric in LOGARITHMIC else ():
        reading = study.reading(name)
        ours = formatting.natural(study.metric, reading.estimate(study.metric).mean)
        real, shuffled = (reading.mean(f"{kind}_{study.metric}") for kind in ("real", "shuffled"))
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
            f"The {METRIC_NAMES[study.metric]} of {', '.join(outside)} is not between real and shuffled text, "
            "so it may not measure quality there. Go by NELBO and entropy too."
        )
    if len(digests := _distinct(study, "code_digest")) > 1:
        found.append(
            f"These results come from {len(digests)} versions of the code. If a change bears on them, use --retrain."
        )
    started = study.runs.reindex(
        columns=[*dict.fromkeys([*study.runs.columns, "data_checksum", "micro_batch", "device_name"])]
    )
    corpus = [column for column in started if str(column).startswith("data.")]
    if (started.groupby([started[column].map(_shown) for column in corpus])["data_checksum"].nunique() > 1).any():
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
