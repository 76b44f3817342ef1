"""Tables that an earlier release exported, or mirrored to MLflow. They are never rewritten."""

from typing import Any

import pandas as pd

from langdit.config.evaluations import Evaluation, own_sampler_name
from langdit.workspace.migrations.studies import LATER_SETTINGS


def with_current_columns(runs: pd.DataFrame, evaluations: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The two tables with the columns that earlier formats did not have."""
    defaults: dict[str, Any] = {
        **LATER_SETTINGS,
        "further_metrics": "[]",
        "size": "",
        "tokenizer_pin": runs["data.tokenizer"],
        "variant_label": "",
        "tuning_for": "",
        "tuned_setting": "",
        "evaluation_ids_early": runs["evaluation_ids"],
        "compared_steps": runs["evaluated_steps"],
    }
    runs = runs.assign(**{key: runs[key].fillna(value) if key in runs else value for key, value in defaults.items()})
    for column in ("nelbo_estimator", "prompt_tokens"):
        if column not in evaluations:
            evaluations = evaluations.assign(**{column: Evaluation.model_fields[column].default})
    if "sampler" not in evaluations:
        own = dict(zip(runs["variant"], runs["formulation.name"].map(own_sampler_name), strict=True))
        evaluations = evaluations.assign(
            sampler=evaluations["variant"].map(own), sampler_options="{}", sampler_plugin=None
        )
    return runs, evaluations
