"""One worker's part of an attempt on Ray, with its outcome posted for the scheduler."""

from typing import Any, NamedTuple

from langdit.orchestration.messages import Job, Outcome, Setup
from langdit.orchestration.ray.kv_store import KVStore
from langdit.orchestration.ray.reporting import Reporter
from langdit.orchestration.worker.failures import outcome_of
from langdit.orchestration.worker.plugin_output import without_terminal
from langdit.workspace.workspace import Workspace

_DRAINED = "Ray is draining its node, so it goes on from its checkpoint on another."
_served_plugins: set[tuple[str, ...]] = set()
"""The plugin ids of the attempts that this process has made."""


class TrialConfig(NamedTuple):
    """The configuration of one Tune trial, which is one attempt at a run."""

    trial_id: str
    setup: Setup
    job: Job

    def to_dict(self) -> dict[str, str]:
        """The configuration as Tune takes it. The run's label is only for Ray's log."""
        return {
            "run": self.job.run.label,
            "trial_id": self.trial_id,
            "setup": self.setup.model_dump_json(),
            "job": self.job.model_dump_json(),
        }

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> "TrialConfig":
        """The inverse of `to_dict`."""
        setup = Setup.model_validate_json(config["setup"])
        return cls(config["trial_id"], setup, Job.model_validate_json(config["job"]))


def run_worker(config: TrialConfig, rank: int = 0, size: int = 1) -> None:
    """Makes the attempt as worker `rank` of `size`, while reporting its heartbeat, and posts the outcome."""
    trial_id, setup, job = config
    _served_plugins.add(job.plugin_ids)
    if len(_served_plugins) > 1:  # Raising ends this process, and the run is tried again in another.
        raise RuntimeError("Ray reused a process that has served other plugins.")
    kv_store = KVStore(setup.session_id)
    reporter = Reporter(setup, trial_id, rank, job.run)
    try:
        with reporter.reporting():
            from langdit.orchestration.worker.attempt import attempt  # Here the watchdog sees an import that hangs.

            log_folder = Workspace(setup.workspace).find_run(job.run) if job.plugins and rank == 0 else None
            with without_terminal(log_folder):
                outcome = attempt(setup, job, rank, size, reporter.should_stop, reporter.heartbeat)
    except Exception as error:
        kv_store.post_outcome(trial_id, outcome_of(error, job))
        if size > 1:
            raise  # So that Train ends the other workers, which are waiting for this one.
        return
    is_drained = outcome.status == "partial" and not outcome.retry and not kv_store.stop_ordered()
    if is_drained:
        outcome = Outcome(status="partial", cause=_DRAINED, retry=True)
    if rank == 0:
        kv_store.post_outcome(trial_id, outcome)
    if is_drained and not job.run.resources.uses_ray_train:
        raise RuntimeError(_DRAINED)  # Or Tune would use this actor again, on the same node.
