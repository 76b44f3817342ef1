"""Links into MLflow's UI: for each study, its runs side by side under the headline metrics."""

import json
from collections.abc import Iterator
from typing import Any

from langdit.registry.metrics import ENTROPY, LIKELIHOOD
from langdit.sweep.run import Run
from langdit.tracking.client import EVALUATION_PREFIX
from langdit.tracking.mirror import Mirror
from langdit.workspace.workspace import Workspace


def _charts(metrics: list[str]) -> dict[str, Any]:
    """The headline charts. They stand one to a row, so that their titles fit, above the UI's own sections."""
    section = {"uuid": "headline", "name": "Headline", "display": True, "isReordered": True, "columns": 1}
    charts = [
        {"uuid": name, "type": "LINE", "metricKey": name, "metricSectionId": section["uuid"], "xAxisKey": "step"}
        for name in metrics
    ]
    return {"compareRunSections": [section], "compareRunCharts": charts, "isAccordionReordered": True}


def _view(run: Run, tag: str) -> str:
    """A view as the UI's own Share button stores one, since an address alone cannot choose columns."""
    metrics = list(dict.fromkeys([run.settings["report.metric"], "gen_ppl_byte", LIKELIHOOD.name, ENTROPY.name]))
    columns = [f"metrics.`{name}`" for name in metrics]
    view = {
        "searchFilter": f"tags.`{tag}` = 'true'",
        "selectedColumns": columns,
        "orderByKey": columns[0],
        "orderByAsc": True,
        "runsHiddenMode": "SHOW_ALL",
        "chartsSearchFilter": f"^(?!{EVALUATION_PREFIX})",
    }
    return json.dumps(view | _charts(metrics))


def study_links(workspace: Workspace, mirror: Mirror) -> Iterator[tuple[str, str]]:
    """A title and a link for each sweep of each study. The link is what follows the server's address."""
    for study in workspace.studies.all():
        for number, plan in enumerate(study.plans):
            key = f"{study.id}_{number}" if number else study.id  # A study's sweeps may share one experiment.
            tag = f"langdit.study.{key}"
            title = study.name if len(study.plans) == 1 else f"{study.name}, {plan.name}"
            view = {f"mlflow.sharedViewState.{key}": _view(plan.runs[0], tag)}
            experiment = mirror.tag(plan.runs, tag, view)
            yield title, f"#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={key}"
