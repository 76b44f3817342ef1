"""A Tune trial: one attempt at one run, in the trial's own actor or on Ray Train's workers."""

from typing import Any

import ray
from ray import tune

from langdit.orchestration.capacity import worker_bundle
from langdit.orchestration.ray.attempt import unpacked, work
from langdit.orchestration.ray.cluster import HEAD


class _ForPlugins(tune.PlacementGroupFactory):
    """Tune reuses an actor for an equal request. A plugin cannot be unloaded, so those for other plugins differ."""

    plugin_ids: tuple[str, ...] = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ForPlugins) and super().__eq__(other) and self.plugin_ids == other.plugin_ids

    def __hash__(self) -> int:
        return hash(self.plugin_ids)


def trial_resources(config: dict[str, Any]) -> tune.PlacementGroupFactory:
    plan = unpacked(config)[2]
    if plan.runs[0].resources.uses_ray_train:
        # A driver that held a core could starve its own workers. It stays on the head, which is never a spot machine.
        # It loads no plugin, and its workers are always new processes.
        return _ForPlugins([{HEAD: 0.001} if HEAD in ray.cluster_resources() else {"memory": 2**20}])
    request = _ForPlugins([worker_bundle(plan.runs[0].resources)])
    request.plugin_ids = plan.plugin_ids
    return request


def run_trial(config: dict[str, Any]) -> None:
    if not unpacked(config)[2].runs[0].resources.uses_ray_train:
        work(config)
        return
    from langdit.orchestration.ray.ray_train import fit

    fit(config)
