"""A Tune trial: one attempt at one job, in the trial's own actor or on Ray Train's workers."""

import traceback
from typing import Any

import ray
from ray import tune

from langdit.errors import InputError, first_line, is_disk_full
from langdit.orchestration.board import Board
from langdit.orchestration.capacity import worker_bundle
from langdit.orchestration.cluster import HEAD
from langdit.orchestration.jobs import Assignment, Outcome
from langdit.workspace.store import DamagedFileError


def trial_resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    resources = Assignment.model_validate_json(config["assignment"]).job.resources
    if not resources.uses_ray_train:
        return tune.PlacementGroupFactory([worker_bundle(resources)])
    # A driver that held a core could starve its own workers. It stays on the head, which is never a spot machine.
    return tune.PlacementGroupFactory([{HEAD: 0.001} if HEAD in ray.cluster_resources() else {"memory": 2**20}])


def outcome_of(error: Exception) -> Outcome:
    from langdit.training.memory import is_out_of_memory

    trace = "".join(traceback.format_exception(error))
    if isinstance(error, DamagedFileError):
        return Outcome(status="failed", cause=f"{error} Restore it, or redo its run with --retrain.")
    if isinstance(error, InputError):
        return Outcome(status="failed", cause=str(error))
    if is_disk_full(error):
        cause = "the disk is full. Nothing already written is harmed: free some space and run the same command."
        return Outcome(status="failed", cause=cause, trace=trace)
    if is_out_of_memory(error):
        cause = "it ran out of memory. Lower resources.micro_batch, which leaves the experiment as it is."
        return Outcome(status="failed", cause=cause, trace=trace)
    return Outcome(status="crashed", cause=f"{type(error).__name__}: {first_line(error)}", trace=trace)


def work(assignment: Assignment, rank: int = 0, size: int = 1) -> None:
    """One worker's part of the job."""
    from langdit.orchestration.worker import run_job  # The scheduler imports this module, and needs no torch.

    board = Board(assignment.setup.token)
    try:
        with board.watching_for_stop() as should_stop:
            outcome = run_job(assignment, rank, size, should_stop)
    except Exception as error:
        board.post(assignment.ticket, outcome_of(error))
        if size > 1:
            raise  # So that Train ends the other workers, which are waiting for this one.
    else:
        if rank == 0:
            board.post(assignment.ticket, outcome)


def run_trial(config: dict[str, Any]) -> None:
    assignment = Assignment.model_validate_json(config["assignment"])
    if not assignment.job.resources.uses_ray_train:
        work(assignment)
        return
    from langdit.orchestration.ray_train import fit

    fit(assignment)
