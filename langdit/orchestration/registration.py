"""Entering a command's runs in the workspace, after setting aside those that are to be retrained."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack

from filelock import Timeout

from langdit.errors import InputError
from langdit.orchestration.observer import Observer
from langdit.registry.plugin_code import Plugin
from langdit.sweep.run import Run
from langdit.sweep.variants.variant import Sweep
from langdit.workspace.runs.folder import RunFolder
from langdit.workspace.runs.plugin_copies import plugin_files
from langdit.workspace.studies import StudyRecord, record_studies
from langdit.workspace.workspace import Workspace

_LOCK_SECONDS = 1.0


def _set_aside(workspace: Workspace, folders: dict[str, RunFolder], observer: Observer) -> None:
    with ExitStack() as locks:
        for run_id, folder in folders.items():
            try:
                locks.enter_context(workspace.lock(run_id).acquire(timeout=_LOCK_SECONDS))
            except Timeout:
                raise InputError(f"--retrain: another sweep is training {folder.path}. Stop it first.") from None
        # Children first: were this killed halfway, none may be left that continues a parent which is gone.
        for folder in sorted(
            folders.values(),
            key=lambda folder: folder.about()["identity"].get("train.continue_from.step", 0),
            reverse=True,
        ):
            observer.note(f"Set aside: {workspace.set_aside(folder)}")


def _keep_source(folder: RunFolder, run: Run, plugins: Sequence[Plugin]) -> None:
    used = set(run.plugin_ids).union(*map(run.plugins_for, run.required_evals.values()))
    stored = {f"plugins/{name}" for name in folder.store.files(f"{folder.path}/plugins")} if used else set()
    for name, content in plugin_files(plugin for plugin in plugins if plugin.id in used).items():
        if name not in stored:
            folder.store.write(f"{folder.path}/{name}", content)


def register(
    workspace: Workspace,
    sweeps: Sequence[Sweep],
    studies: Sequence[StudyRecord],
    runs: Sequence[Run],
    retrained: Collection[str],
    observer: Observer,
) -> None:
    """Makes the runs' folders and the records. The last of `studies` is this command's own."""
    record_studies(workspace, studies)
    old = {run_id: folder for run_id in retrained if (folder := workspace._index.find(run_id))}
    # Other sweeps may evaluate or continue a retrained run at the steps that the old one kept.
    kept_before = {run_id: folder.protected_steps() for run_id, folder in old.items()}
    _set_aside(workspace, old, observer)
    plugins = [plugin for sweep in sweeps for plugin in sweep.plugins]
    for run in runs:
        folder = workspace.make_run(run, run.run_id in retrained)
        folder.mend_state()
        folder.protect(run.kept_steps | kept_before.get(run.run_id, set()))
        _keep_source(folder, run, plugins)
    for sweep in sweeps:
        workspace.record_sweep(sweep, studies[-1].id)
