"""Links into MLflow's UI: for each study, its runs side by side under the headline metrics."""

import json
from collections.abc import Iterator
from typing import Any

from langdit.registry.metrics import ENTROPY, LIKELIHOOD
from langdit.sweep.run import Run
from langdit.tracking.client import EVALUATION_PREFIX
from langdit.tracking.mirror import Mirror
from langdit.workspace.studies import studies_of
from langdit.workspace.workspace import Workspace


def _charts(metrics: list[str]) -> dict[str, Any]:
    """One a row, so that their titles fit, and above the sections that the UI adds for the other metrics."""
    section = {"uuid": "headline", "name": "Headline", "display": True, "isReordered": True, "columns": 1}
    charts = [
        {"uuid": name, "type": "LINE", "metricKey": name, "metricSectionId": section["uuid"], "xAxisKey": "step"}
        for name in metrics
    ]
    return {"compareRunSections": [section], "compareRunCharts": charts, "isAccordionReordered": True}


def _view(run: Run, tag: str) -> str:
    """As the UI's own Share button stores one. An address alone cannot choose columns."""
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
    """(title, what follows the server's address) for each sweep of each study."""
    for study in studies_of(workspace):
        tag = f"langdit.study.{study.id}"
        for layout in study.layouts:
            title = study.name if len(study.layouts) == 1 else f"{study.name}, {layout.name}"
            view = {f"mlflow.sharedViewState.{study.id}": _view(layout.runs[0], tag)}
            experiment = mirror.mark(layout.runs, tag, view)
            yield title, f"#/experiments/{experiment}/runs?workflowType=machine_learning&viewStateShareKey={study.id}"
