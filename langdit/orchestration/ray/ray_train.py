"""Starts a run's workers with Ray Train."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray
from ray import train
from ray.exceptions import RayError, RayTaskError
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _set_torch_distributed_env_vars, _TorchBackend
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.exceptions import RayTrainError
from torch import distributed

from langdit.orchestration.capacity import worker_bundle
from langdit.orchestration.messages import Outcome
from langdit.orchestration.ray.kv_store import KVStore
from langdit.orchestration.ray.trial_worker import TrialConfig, run_worker
from langdit.orchestration.worker.failures import outcome_of
from langdit.training.distributed import backend_for

_TRAIN_ENVIRONMENT = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25", "RAY_TRAIN_METRICS_ENABLED": "0"}
_COLLECTIVE_TIMEOUT_SECONDS = 2 * 3600
"""Workers wait this long for each other, as they do while one copies the token files to its node."""


@dataclass
class _FileRendezvous(TorchConfig):
    """Joins workers on one machine through a file. torch's usual rendezvous would listen on every interface."""

    path: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


def _join_group(config: _FileRendezvous, rank: int, size: int) -> None:
    timeout = timedelta(seconds=config.timeout_s)
    distributed.init_process_group(config.backend, f"file://{config.path}", timeout, world_size=size, rank=rank)


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        worker_group.execute(_set_torch_distributed_env_vars)
        ray.get(
            [worker_group.execute_single_async(rank, _join_group, backend_config, rank, size) for rank in range(size)]
        )


@dataclass
class _ClusterRendezvous(TorchConfig):
    """Joins workers on several nodes, over the network interface that Ray uses."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _ClusterBackend


def _use_rays_interface() -> None:
    """Gloo would bind to whatever the host's name resolves to, which on Debian and Ubuntu is loopback."""
    address = ray.util.get_node_ip_address()
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


class _ClusterBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_use_rays_interface)
        super().on_start(worker_group, backend_config)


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


def run_workers(config: TrialConfig) -> None:
    """Makes the attempt on Ray Train's workers. Train neither retries nor keeps checkpoints: we do both."""
    trial_id, setup, job = config
    resources = job.run.resources
    kv_store = KVStore(setup.session_id)
    if kv_store.stop_ordered():
        kv_store.post_outcome(trial_id, Outcome(status="partial"))
        return
    os.environ.update(_TRAIN_ENVIRONMENT)
    options: dict[str, Any] = {"backend": backend_for(resources.device), "timeout_s": _COLLECTIVE_TIMEOUT_SECONDS}
    rendezvous: TorchConfig
    if setup.address:
        rendezvous = _ClusterRendezvous(**options)
    else:
        rendezvous = _FileRendezvous(path=f"{setup.scratch}/rendezvous-{trial_id}", **options)
    scaling = train.ScalingConfig(
        num_workers=resources.workers, use_gpu=resources.device == "cuda", resources_per_worker=worker_bundle(resources)
    )
    trainer = _Trainer(
        _train_loop,
        train_loop_config=config.to_dict(),
        torch_config=rendezvous,
        scaling_config=scaling,
        run_config=train.RunConfig(name=f"train-{trial_id}", storage_path=setup.scratch),
    )
    try:
        trainer.fit()
    except train.TrainingFailedError as error:
        cause = raised_in_worker(error)
        if cause is not None:  # If `run_worker` had begun, it has posted already.
            kv_store.post_outcome(trial_id, outcome_of(cause, job))
        raise
