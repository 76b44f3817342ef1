"""What the results rest on: their settings, cost and provenance."""

import pandas as pd

from langdit.config.identity import is_training_setting
from langdit.report import formatting
from langdit.report.cells import distinct
from langdit.report.table import Table
from langdit.stats.results import Study
from langdit.text import MISSING, duration


def _settings(study: Study) -> dict[str, list[str]]:
    keys = [
        str(key)
        for key in study.runs
        if "." in str(key) and (is_training_setting(str(key)) or str(key).startswith("eval."))
    ]
    return {key: [formatting.setting(variant[key]) for variant in study.variants.values()] for key in keys}


def matrix_table(study: Study) -> Table:
    varying = {key: values for key, values in _settings(study).items() if len(set(values)) > 1}
    rows = [
        {"Variant": study.label(name)} | {key: values[index] for key, values in varying.items()}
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
                "Variant": study.label(name),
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


def provenance_table(study: Study) -> Table:
    recorded = ["data_pin", "data_checksum", "scorer_revision", "code_version", "code_revision", "code_digest"]
    recorded += ["torch_version", "device_name", "workers", "micro_batch"]
    items = {"scale": study.scale, "seeds": ", ".join(map(str, study.seeds))}
    items |= {column.replace("_", " "): ", ".join(distinct(study, column)) for column in recorded}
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
