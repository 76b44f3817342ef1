"""One worker's part of an attempt, with its outcome posted for the scheduler."""

from langdit.orchestration.failures import outcome_of
from langdit.orchestration.jobs import Assignment
from langdit.orchestration.on_ray.board import Board


def work(assignment: Assignment, rank: int = 0, size: int = 1) -> None:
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
