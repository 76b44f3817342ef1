"""Tables that were exported or mirrored to MLflow by an earlier release."""

from typing import Any

import pandas as pd

from langdit.config.evaluations import Evaluation, own_sampler_name
from langdit.config.settings import ReportSettings
from langdit.registry.kinds import KINDS


def with_current_columns(runs: pd.DataFrame, evaluations: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Results of an earlier format lack the columns that came after it."""
    defaults: dict[str, Any] = {kind.chosen_by: kind.default for kind in KINDS.values() if kind.shapes_the_run}
    defaults |= {"further_metrics": "[]", "size": "", "variant_label": ""}
    defaults |= {f"report.{name}": ReportSettings.model_fields[name].default for name in ("interval", "margin")}
    runs = runs.assign(**{key: runs[key].fillna(value) if key in runs else value for key, value in defaults.items()})
    for column, default in (
        ("evaluation_ids_early", runs["evaluation_ids"]),
        ("compared_steps", runs["evaluated_steps"]),
    ):
        runs[column] = runs[column].fillna(default) if column in runs else default
    for column in ("nelbo_estimator", "prompt_tokens"):
        if column not in evaluations:
            evaluations = evaluations.assign(**{column: Evaluation.model_fields[column].default})
    if "sampler" not in evaluations:
        own = dict(zip(runs["variant"], runs["formulation.name"].map(own_sampler_name), strict=True))
        evaluations = evaluations.assign(
            sampler=evaluations["variant"].map(own), sampler_options="{}", sampler_plugin=None
        )
    return runs, evaluations
