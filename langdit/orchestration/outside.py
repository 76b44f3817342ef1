"""Scores a sweep's outside samples on this machine. Child processes keep plugins from the built-in metrics."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from langdit.data.assets import has_tokens
from langdit.errors import InputError
from langdit.evaluation.metrics import Sample, measure
from langdit.evaluation.textfiles import Entry, read_entries
from langdit.files import file_digest
from langdit.orchestration import preflight
from langdit.orchestration.observer import Observer
from langdit.orchestration.preparation import prepare_data
from langdit.processes import Parent, Subprocess, SubprocessDiedError
from langdit.registry.metrics import Metric
from langdit.registry.plugin import DeclaredFile, Plugin
from langdit.registry.plugin_code import activate
from langdit.sweep.inputs import SCORER, local_inputs
from langdit.sweep.outside import Scoring
from langdit.sweep.plan import SweepPlan
from langdit.workspace.input_files import has_copy, store_input
from langdit.workspace.workspace import Workspace

T = TypeVar("T")
_CHOOSING_A_FIELD = "the name 'text'"


def _is_as_planned(file: DeclaredFile) -> bool:
    return Path(file.path).is_file() and file_digest(Path(file.path)) == file.sha256


def _entries(workspace: Workspace, file: DeclaredFile) -> list[Entry]:
    """Reads the user's file, or if that has changed or is gone, the workspace's copy under the same name."""
    path = Path(file.path)
    if _is_as_planned(file):
        return read_entries(path, None, _CHOOSING_A_FIELD)
    if not has_copy(workspace.store, file):
        raise InputError(
            f"it is yet to be scored in this way, and {path.name} (checksum {file.sha256[:12]}) is not here. "
            "Give any path with the same contents as --input PATH."
        )
    with tempfile.TemporaryDirectory(prefix="langdit-") as folder:
        workspace.store.download(file.stored_at, Path(folder, path.name))
        return read_entries(Path(folder, path.name), None, _CHOOSING_A_FIELD)


def _built_in(
    _: Parent, location: str, scoring: Scoring, scorers: dict[str, Path]
) -> tuple[dict[str, Any], list[Sample]]:
    from langdit.evaluation.outside import measure_outside  # The command's own process does without torch.

    workspace = Workspace(location)
    return measure_outside(workspace, scoring, _entries(workspace, scoring.samples.file), scorers)


def _of_plugin(_: Parent, location: str, plugin: Plugin, metric: Metric, samples: list[Sample]) -> dict[str, float]:
    activate([plugin], Workspace(location).store.download)
    return measure(samples, [metric])


def _in_subprocess(function: Callable[..., T], *arguments: object) -> T:
    with Subprocess(function, *arguments) as child:
        try:
            return child.result()
        except SubprocessDiedError:
            raise InputError("the process that scored it died. Is there memory for the scorer here?") from None


@contextmanager
def _blaming(scoring: Scoring) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"outside: {scoring.samples.name}: {error}") from None


class OutsideScorer:
    """Does what is missing of some plans' outside samples. Making one refuses bad input, and changes nothing."""

    def __init__(self, workspace: Workspace, plans: Sequence[SweepPlan], observer: Observer) -> None:
        self._workspace = workspace
        self._observer = observer
        self._files = [samples.file for plan in plans for samples in plan.outside]
        self._plugins = {plugin.id: plugin for plan in plans for plugin in plan.plugins}
        scorings = {scoring.stored_at: scoring for plan in plans for scoring in plan.scorings}
        self._missing = [each for path, each in scorings.items() if workspace.store.read_json_if_valid(path) is None]
        for scoring in self._missing:
            with _blaming(scoring):
                _entries(workspace, scoring.samples.file)
                inputs = local_inputs(scoring.runs[:1])
                needed = [each for each in inputs if scoring.needs_corpus or each.setting in (SCORER, "data.tokenizer")]
                preflight.require_inputs(workspace, needed)
        scorers = preflight.fetch_scorers([scoring.runs[0] for scoring in self._missing])
        self._scorers = {key: Path(folder) for key, folder in scorers.items()}

    def score(self) -> None:
        """Stores a copy of each file, and the figures that are missing."""
        workspace = self._workspace
        for scoring in self._missing:
            run = scoring.runs[0]
            if scoring.needs_corpus and not all(has_tokens(workspace, key) for key in run.data_keys):
                prepare_data(workspace, [run], self._observer)
            self._observer.note(f"Scoring the outside samples of {scoring.samples.name}.")
            with _blaming(scoring):
                record, samples = _in_subprocess(_built_in, workspace.location, scoring, self._scorers)
                for metric in scoring.metrics:
                    if metric.plugin_id:
                        plugin = self._plugins[metric.plugin_id]
                        record["metrics"] |= _in_subprocess(_of_plugin, workspace.location, plugin, metric, samples)
            workspace.store.create_json(scoring.stored_at, record)
        for file in filter(_is_as_planned, self._files):
            store_input(workspace.store, file, "outside")
