"""`rm` and `prune`: listing what would go, and removing it while no sweep can come to rely on it."""

import shlex
from collections.abc import Callable, Collection, Sequence

from langdit.api.study_lookup import require_study
from langdit.console import say
from langdit.errors import InputError, first_line
from langdit.workspace.cleanup.removals import Removal, remove, to_remove
from langdit.workspace.locks import STARTING
from langdit.workspace.workspace import Workspace

ListRemovals = Callable[[], list[Removal]]


def study_removals(workspace: Workspace, name: str) -> list[Removal]:
    """What `rm` would remove for the study of this name. It refuses one that is running."""
    study = require_study(workspace, name)
    if workspace.locks.is_shared(study.id):
        raise InputError(f"the study {shlex.quote(name)} is running. Stop it first.")
    return to_remove(workspace, study)


def free(workspace: Workspace, list_removals: ListRemovals, agreed: Collection[Removal]) -> Sequence[Removal]:
    """Carries out the removals that the user agreed to, and gives those that were made.

    A sweep may have started while the user read the list. So it is made again, and nothing new is added to it.
    """
    with workspace.writable(say), workspace.locks.gate():
        if workspace.locks.is_shared(STARTING):
            raise InputError("a sweep is preparing its runs, so its needs are not known yet. Try again once it trains.")
        paths = {each.path for each in agreed}
        before = workspace.recorded_runs().all
        removals = [each for each in list_removals() if each.path in paths]
        for removal in removals:
            remove(workspace, removal)
        left = {(run.address, run.generation) for run in workspace.recorded_runs().all}
    if forgotten := [run for run in before if (run.address, run.generation) not in left]:
        from langdit.tracking.mirror import Mirror  # It takes seconds to import.

        try:
            Mirror(workspace).forget(forgotten)
        except Exception as error:  # MLflow, its HTTP client and its database each raise their own.
            say(f"Warning: MLflow still lists the runs: {first_line(error)[:300]}", "yellow")
    return removals
