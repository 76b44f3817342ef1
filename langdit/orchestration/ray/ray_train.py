"""Starts a run's workers with Ray Train."""

import os
from typing import Any

from ray import train
from ray.exceptions import RayError, RayTaskError
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.exceptions import (
    RayTrainError,
    WorkerGroupStartupFailedError,
    WorkerGroupStartupTimeoutError,
)
from ray.train.v2.api.config import FailureConfig

from langdit.orchestration.capacity import worker_bundle
from langdit.orchestration.messages import Job, Outcome
from langdit.orchestration.ray.kv_store import KVStore
from langdit.orchestration.ray.rendezvous import Rendezvous
from langdit.orchestration.ray.trial_worker import TrialConfig, run_worker
from langdit.orchestration.worker.failures import outcome_of

_TRAIN_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    # Other sweeps may hold the GPUs for long. The watchdog ends a wait for GPUs that are not there.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "3600",
}
_NOT_STARTED = "a worker died or hung as it started. Check the nodes' memory, driver, file systems and installation."


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # The scheduler frees orphaned reservations itself, which also saves a process for every trial.
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [callback for callback in callbacks if not isinstance(callback, PlacementGroupCleanerCallback)]


def _train_loop(config: dict[str, Any]) -> None:
    context = train.get_context()
    run_worker(TrialConfig.from_dict(config), context.get_world_rank(), context.get_world_size())


def raised_in_worker(error: Exception) -> Exception | None:
    """The error behind a failure of Train's, such as an old driver's. None if a process died without one."""
    failures: list[BaseException] = []
    if isinstance(error, train.ControllerError):
        failures.append(error.controller_failure)
    if isinstance(error, train.WorkerGroupError):
        failures.extend(error.worker_failures.values())
    for failure in failures:
        cause = failure.cause if isinstance(failure, RayTaskError) else failure
        if isinstance(cause, Exception) and not isinstance(cause, RayError | RayTrainError):
            return cause
    return None


def _outcome_of_failure(error: Exception, job: Job) -> Outcome | None:
    """What a failure of Train's says about the attempt. None if a worker died at its work."""
    if cause := raised_in_worker(error):
        return outcome_of(cause, job)
    failure = error.controller_failure if isinstance(error, train.ControllerError) else None
    if isinstance(failure, WorkerGroupStartupTimeoutError):
        return Outcome(status="partial", cause="it is still waiting for free cores or GPUs.", retry=True)
    if isinstance(failure, WorkerGroupStartupFailedError):
        return Outcome(status="failed", cause=_NOT_STARTED, trace=str(failure), retry=True)
    return None


def run_workers(config: TrialConfig) -> None:
    """Makes the attempt on Ray Train's workers. Train neither retries nor keeps checkpoints: we do both."""
    trial_id, setup, job = config
    resources = job.run.resources
    kv_store = KVStore(setup.session_id)
    if kv_store.stop_ordered():
        kv_store.post_outcome(trial_id, Outcome(status="partial"))
        return
    os.environ.update(_TRAIN_ENVIRONMENT)
    scaling = train.ScalingConfig(
        num_workers=resources.workers, use_gpu=resources.device == "cuda", resources_per_worker=worker_bundle(resources)
    )
    # By default Train would try a failed start again for ever, and restart workers whose node was taken away.
    no_retries = FailureConfig(controller_failure_limit=0, max_preemption_failures=0)
    trainer = _Trainer(
        _train_loop,
        train_loop_config=config.to_dict(),
        torch_config=Rendezvous.of(config),
        scaling_config=scaling,
        run_config=train.RunConfig(name=f"train-{trial_id}", storage_path=setup.scratch, failure_config=no_retries),
    )
    try:
        trainer.fit()
    except train.TrainingFailedError as error:
        if outcome := _outcome_of_failure(error, job):  # If `run_worker` had begun, it has posted already.
            kv_store.post_outcome(trial_id, outcome)
        raise
