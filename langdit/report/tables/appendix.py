"""The tables of what the results rest on: corpora, missing runs, samples, settings, cost and provenance."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from langdit.config.identity import is_held_out_setting, is_training_setting
from langdit.report import formatting, wording
from langdit.report.tables.table import Table
from langdit.stats.findings import Findings
from langdit.sweep.mixtures import variants_by_corpora
from langdit.sweep.plan import SweepPlan
from langdit.text import MISSING, duration, listed

_SAMPLES_SHOWN = 3
_SAMPLE_CHARACTERS = 240
_PROMPT_CHARACTERS = 60
_PROVENANCE = (
    *("data_pin", "data_checksum", "scorer_revision", "code_version", "code_revision", "code_digest"),
    *("torch_version", "device_name", "workers", "micro_batch"),
)


def corpora_table(plan: SweepPlan, findings: Findings) -> Table:
    """Each source's share of the rows, and the held-out corpus, if a variant has a mixture or names that corpus."""
    rows = []
    groups = variants_by_corpora(plan)
    for corpora, alike in groups.items():
        names = listed([findings.label(name) for name in alike]) if len(groups) > 1 else "All"
        for share, source in corpora.shares:
            rows.append({"Variant": names, "Source": source, "Share of rows": share, "Evaluated on": corpora.held_out})
    return Table("corpora", "What each variant trains on", rows)


def missing_table(findings: Findings) -> Table:
    """The runs that are unfinished or have no usable result, each with its cause."""
    rows = []
    for run in findings.shown_runs.to_dict("records"):
        measurement = findings.measurements[run["variant"]]
        if run["seed"] not in measurement.seeds:
            cause = f"no evaluation at step {measurement.step:,}"
        elif run["seed"] not in measurement.values[findings.metric.name].index:
            cause = f"its {findings.metric.label} is not finite"
        elif run["status"] != "done":
            cause = f"its step {measurement.step:,} is in the tables"
        else:
            continue
        row = {"Variant": measurement.variant.label, "Seed": str(run["seed"]), "Status": run["status"]}
        rows.append(row | {"Checkpoint": f"{run['step']:,}", "Cause": run["cause"] or cause})
    note = "Nothing is imputed. A contrast uses the seeds that all its sides have."
    return Table("missing", "Runs that are missing or unfinished", rows, [note])


def _excerpt(sample: Mapping[str, Any]) -> str:
    text = f"[{sample['prompt'][-_PROMPT_CHARACTERS:]}]{sample['text']}" if "prompt" in sample else str(sample["text"])
    return f"{text[:_SAMPLE_CHARACTERS]}..." if len(text) > _SAMPLE_CHARACTERS else text


def samples_table(findings: Findings, seed: int, samples: Mapping[str, Sequence[Mapping[str, Any]]]) -> Table:
    """The first few of each variant's samples at one seed. They are never picked."""
    rows = []
    for name, own in samples.items():
        row = {"Variant": findings.label(name), "Step": f"{findings.measurements[name].step:,}"}
        rows.append(row | {f"Sample {each['sample_id']}": _excerpt(each) for each in own[:_SAMPLES_SHOWN]})
    remarks = ["A sample's id fixes its noise, so a column starts from the same state."]
    if any(findings.measurements[name].settings["prompt_tokens"] for name in samples):
        remarks.append("The end of a prompt is in brackets.")
    return Table("samples", f"Samples by fixed id, at seed {seed}", rows, remarks)


def _settings(findings: Findings) -> dict[str, list[str]]:
    """Each setting of training and evaluation, with its value for each variant."""
    settings = [key for key in map(str, findings.runs) if "." in key]
    keys = [key for key in settings if is_training_setting(key) or is_held_out_setting(key) or key.startswith("eval.")]
    return {key: [formatting.setting(findings.variants[name].settings[key]) for name in findings.shown] for key in keys}


def matrix_table(findings: Findings) -> Table:
    """The settings in which the variants differ."""
    varying = {key: values for key, values in _settings(findings).items() if len(set(values)) > 1}
    rows = [
        {"Variant": findings.label(name)} | {key: values[index] for key, values in varying.items()}
        for index, name in enumerate(findings.shown)
    ]
    return Table("matrix", "The settings that differ", rows if varying else [])


def cost_table(findings: Findings) -> Table:
    """What a run of each variant costs."""
    measurements = [findings.measurements[name] for name in findings.shown]
    rows = [
        {
            "Variant": each.variant.label,
            "Parameters": f"{each.variant.settings['parameters']:,}",
            "Step": f"{each.step:,}",
            "Training FLOPs": MISSING if math.isnan(each.mean["flops"]) else f"{each.mean['flops']:.3e}",
            "Training time": duration(each.mean["train_seconds"]),
            "One evaluation": duration(each.mean["eval_seconds"]),
            "Device": ", ".join(dict.fromkeys(each.rows.get("device_name", ()))),
        }
        for each in measurements
    ]
    note = "Means a run; times are wall time. FLOPs count the matrix products that training needs, in both passes."
    return Table("cost", "Cost", rows, [note])


def provenance_table(findings: Findings) -> Table:
    """The data, code and devices that the results came from, and the settings that all variants share."""
    items = {"scale": [findings.runs["scale"].iloc[0]], "seeds": list(map(str, findings.runs["seed"].unique()))}
    items |= {column.replace("_", " "): wording.distinct_values(findings, column) for column in _PROVENANCE}
    for key, values in _settings(findings).items():
        if len(set(values)) == 1 and values[0] != MISSING:
            group, _, name = key.partition(".")
            items.setdefault(group, []).append(f"{name}: {values[0]}")
    rows = [{"Item": item, "Value": ", ".join(values)} for item, values in items.items() if values]
    return Table("provenance", "Protocol and provenance", rows)
