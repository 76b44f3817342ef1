"""A Tune trial: one attempt at one job, in the trial's own actor or on Ray Train's workers."""

from typing import Any

import ray
from ray import tune

from langdit.orchestration.capacity import worker_bundle
from langdit.orchestration.jobs import Assignment
from langdit.orchestration.on_ray.attempt import work
from langdit.orchestration.on_ray.cluster import HEAD


def trial_resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    resources = Assignment.model_validate_json(config["assignment"]).job.resources
    if not resources.uses_ray_train:
        return tune.PlacementGroupFactory([worker_bundle(resources)])
    # A driver that held a core could starve its own workers. It stays on the head, which is never a spot machine.
    return tune.PlacementGroupFactory([{HEAD: 0.001} if HEAD in ray.cluster_resources() else {"memory": 2**20}])


def run_trial(config: dict[str, Any]) -> None:
    assignment = Assignment.model_validate_json(config["assignment"])
    if not assignment.job.resources.uses_ray_train:
        work(assignment)
        return
    from langdit.orchestration.on_ray.ray_train import fit

    fit(assignment)
