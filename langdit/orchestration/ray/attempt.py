"""One worker's part of an attempt, with its outcome posted for the scheduler."""

from typing import Any

from langdit.orchestration.messages import Job, Outcome, Setup
from langdit.orchestration.ray.kv_store import KVStore
from langdit.orchestration.ray.reporting import Reporter
from langdit.orchestration.worker.failures import outcome_of
from langdit.orchestration.worker.plugin_output import without_terminal
from langdit.workspace.workspace import Workspace

_DRAINED = "Ray is draining its node, so it goes on from its checkpoint on another."
_served: set[tuple[str, ...]] = set()
"""The plugins of the attempts that this process has made."""


def packed(ticket: str, setup: Setup, plan: Job) -> dict[str, str]:
    """An attempt as the configuration of a trial. The ticket names its outcome on the board."""
    return {
        "run": plan.runs[0].label,
        "ticket": ticket,
        "setup": setup.model_dump_json(),
        "plan": plan.model_dump_json(),
    }


def unpacked(config: dict[str, Any]) -> tuple[str, Setup, Job]:
    return config["ticket"], Setup.model_validate_json(config["setup"]), Job.model_validate_json(config["plan"])


def work(config: dict[str, Any], rank: int = 0, size: int = 1) -> None:
    from langdit.orchestration.worker.attempt import attempt  # The scheduler imports this module, and needs no torch.

    ticket, setup, plan = unpacked(config)
    _served.add(plan.plugin_ids)
    if len(_served) > 1:  # Raising ends this process, and the run is tried again in another.
        raise RuntimeError("Ray reused a process that has served other plugins.")
    board, reporter = KVStore(setup.token), Reporter(setup, ticket, rank, plan.runs[0])
    try:
        log = Workspace(setup.workspace).find_run(plan.runs[0]) if plan.plugins and rank == 0 else None
        with reporter.reporting(), without_terminal(log):
            outcome = attempt(setup, plan, rank, size, reporter.should_stop, reporter.heartbeat)
    except Exception as error:
        board.post(ticket, outcome_of(error, plan))
        if size > 1:
            raise  # So that Train ends the other workers, which are waiting for this one.
    else:
        is_drained = outcome.status == "partial" and not outcome.retry and not board.stop_ordered()
        if rank == 0:
            board.post(ticket, Outcome(status="partial", cause=_DRAINED, retry=True) if is_drained else outcome)
        if is_drained and not plan.runs[0].resources.uses_ray_train:
            raise RuntimeError(_DRAINED)  # Or Tune would use this actor again, on the same node.
