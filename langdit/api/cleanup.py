"""`rm` and `prune`: what would go, and removing it while no sweep can come to rely on it."""

import shlex
from collections.abc import Callable, Collection, Sequence

from langdit.api.progress import ProgressView
from langdit.console import say
from langdit.errors import InputError, first_line
from langdit.orchestration.preparation import STARTING, sole_writer
from langdit.workspace.cleanup import Disk, Removal, remove
from langdit.workspace.studies import find_study, store_earlier_studies
from langdit.workspace.workspace import Workspace

Choose = Callable[[], list[Removal]]


def _running(workspace: Workspace, disk: Disk) -> set[str]:
    return {study.id for study in disk.studies if workspace.anyone_present(study.id)}


def to_forget(workspace: Workspace, name: str) -> list[Removal]:
    study, disk = find_study(workspace, name), Disk(workspace)
    if study.id in _running(workspace, disk):
        raise InputError(f"the study {shlex.quote(name)} is running. Stop it first.")
    return disk.to_forget(study)


def to_prune(workspace: Workspace, optimizer_state: bool, earlier_checkpoints: bool) -> list[Removal]:
    disk = Disk(workspace)
    return disk.to_prune(_running(workspace, disk), optimizer_state, earlier_checkpoints)


def free(workspace: Workspace, choose: Choose, agreed: Collection[Removal]) -> Sequence[Removal]:
    """A sweep may have started while the user read the list, so it is made again, and nothing new is added to it."""
    with sole_writer(workspace, ProgressView()), workspace.without_newcomers():
        if workspace.anyone_present(STARTING):
            raise InputError(
                "a sweep is preparing its runs, so what it needs is not known yet. Try again once it trains."
            )
        paths, before = {each.path for each in agreed}, workspace.recorded_runs()
        removals = [each for each in choose() if each.path in paths]
        store_earlier_studies(workspace, [each.path for each in removals])
        for removal in removals:
            remove(workspace, removal)
        left = {run.address for run in workspace.recorded_runs()}
    if forgotten := [run for run in before if run.address not in left]:
        from langdit.tracking.mirror import Mirror  # Seconds of imports.

        try:
            Mirror(workspace).forget(forgotten)
        except Exception as error:  # MLflow, its HTTP client and its database each raise their own.
            say(f"Warning: MLflow still lists the runs: {first_line(error)[:300]}", "yellow")
    return removals
