"""A Tune trial: one attempt at one run, in the trial's own actor or on Ray Train's workers."""

from typing import Any

import ray
from ray import tune

from langdit.orchestration.capacity import worker_bundle
from langdit.orchestration.ray.cluster import HEAD
from langdit.orchestration.ray.trial_worker import TrialConfig, run_worker


class _ResourceRequest(tune.PlacementGroupFactory):
    """A request that equals only those for the same plugins. Tune reuses an actor for an equal request."""

    plugin_ids: tuple[str, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ResourceRequest) and super().__eq__(other) and self.plugin_ids == other.plugin_ids

    def __hash__(self) -> int:
        return hash(self.plugin_ids)


def trial_resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    """The resources that a trial's own actor asks for."""
    job = TrialConfig.from_dict(config).job
    if job.run.resources.uses_ray_train:
        # A driver that held a core could starve its own workers. It stays on the head, which is never a spot machine.
        # It loads no plugin, and its workers are always new processes.
        return _ResourceRequest([{HEAD: 0.001} if HEAD in ray.cluster_resources() else {"memory": 2**20}])
    request = _ResourceRequest([worker_bundle(job.run.resources)])
    request.plugin_ids = job.plugin_ids  # A plugin cannot be unloaded.
    return request


def run_trial(config: dict[str, Any]) -> None:
    """Makes the trial's attempt. This is the function that Tune runs."""
    trial = TrialConfig.from_dict(config)
    if trial.job.run.resources.uses_ray_train:
        from langdit.orchestration.ray.ray_train import run_workers

        run_workers(trial)
    else:
        run_worker(trial)
