"""Links into MLflow's UI: for each study, its runs side by side under the headline metrics."""

from collections.abc import Iterator
from urllib.parse import quote, urlencode

from langdit.spec.metrics import ENTROPY, LIKELIHOOD
from langdit.spec.run import Run
from langdit.tracking.mirror import Mirror
from langdit.workspace.studies import studies_of
from langdit.workspace.workspace import Workspace


def _view(run: Run, tag: str) -> str:
    metrics = dict.fromkeys([run.settings["report.metric"], LIKELIHOOD.name, ENTROPY.name])
    view = {
        "searchFilter": f"tags.`{tag}` = 'true'",
        "selectedColumns": ",".join(f"metrics.`{name}`" for name in metrics),
        "workflowType": "machine_learning",
    }
    return urlencode(view, quote_via=quote)


def study_links(workspace: Workspace, mirror: Mirror) -> Iterator[tuple[str, str]]:
    """(title, what follows the server's address) for each sweep of each study."""
    for study in studies_of(workspace):
        tag = f"langdit.study.{study.id}"
        for layout in study.grown(workspace):
            title = study.name if len(study.layouts) == 1 else f"{study.name}, {layout.name}"
            yield title, f"#/experiments/{mirror.mark(layout.runs, tag)}/runs?{_view(layout.runs[0], tag)}"
