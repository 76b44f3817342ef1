"""Joins a run's workers into torch's process group, in a bounded time."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil
import ray
import torch
from ray.train._internal.utils import get_address_and_port
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, get_device
from ray.train.torch.config import _set_torch_distributed_env_vars, _TorchBackend
from torch import distributed

from langdit.orchestration.ray.stalls import start_limit
from langdit.orchestration.ray.trial_worker import TrialConfig
from langdit.text import duration, listed
from langdit.training.distributed import backend_for

_COLLECTIVE_TIMEOUT_SECONDS = 2 * 3600
"""Workers wait this long for each other, as they do while one copies the token files to its node."""


@dataclass
class Rendezvous(TorchConfig):
    """How a run's workers find each other."""

    file: str = ""
    """Workers on the command's machine meet in this file. torch's TCP store would listen on every interface."""
    environment: Mapping[str, str] = field(default_factory=dict)
    start_seconds: float = 0

    @classmethod
    def of(cls, config: TrialConfig) -> Self:
        """The rendezvous of one attempt."""
        resources = config.job.run.resources
        return cls(
            backend=backend_for(resources.device),
            timeout_s=_COLLECTIVE_TIMEOUT_SECONDS,
            file=f"{config.setup.scratch}/rendezvous-{config.trial_id}",
            environment=config.setup.network_settings,
            start_seconds=start_limit(resources),
        )

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Place(NamedTuple):
    node: str
    address: str
    free_port: int
    sees_the_file: bool


def use_interface_of(address: str) -> None:
    """Makes the network interface with this address the default of Gloo and NCCL.

    Gloo would bind to the host's name, which on Debian and Ubuntu is loopback, and NCCL may choose a bridge.
    A site's own file for NCCL stands, and so does its preference for InfiniBand.
    """
    interfaces = psutil.net_if_addrs()
    files = [os.environ.get("NCCL_CONF_FILE", "~/.nccl.conf"), "/etc/nccl.conf"]
    is_configured = any(Path(file).expanduser().is_file() for file in files)
    for name, entries in interfaces.items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if not is_configured and not any(each.startswith("ib") for each in interfaces):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def _prepare(config: Rendezvous) -> _Place:
    """Sets a worker's environment, and says where the worker is."""
    os.environ.update(config.environment)
    _set_torch_distributed_env_vars()
    address, port = get_address_and_port()
    use_interface_of(address)
    return _Place(ray.get_runtime_context().get_node_id(), address, port, Path(config.file).parent.is_dir())


def _join(config: Rendezvous, places: list[_Place]) -> None:
    first = places[0]
    os.environ.update(MASTER_ADDR=first.address, MASTER_PORT=str(first.free_port))
    shares_the_file = all(place.node == first.node and place.sees_the_file for place in places)
    distributed.init_process_group(
        config.backend,
        f"file://{config.file}" if shares_the_file else "env://",
        timedelta(seconds=config.timeout_s),
        world_size=len(places),
        rank=int(os.environ["RANK"]),
    )
    if len(places) > 1:  # NCCL connects only at its first exchange.
        probe = torch.ones(1, device=get_device())
        distributed.all_reduce(probe)
        probe.item()


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        deadline = time.monotonic() + backend_config.start_seconds

        def on_each_worker(function: Callable[..., Any], *arguments: object, failure: str) -> list[Any]:
            answers = worker_group.execute_async(function, backend_config, *arguments)
            try:
                return list(ray.get(answers, timeout=max(deadline - time.monotonic(), 0)))
            except ray.exceptions.GetTimeoutError:
                nodes = listed(sorted({worker.metadata.node_ip for worker in worker_group.get_workers()}))
                waited = duration(backend_config.start_seconds)
                raise TimeoutError(f"after {waited}, its workers on {nodes} {failure}") from None

        places = on_each_worker(_prepare, failure="had not found their devices. Check the driver there.")
        advice = "Check the firewall, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO says more."
        on_each_worker(_join, places, failure=f"had not connected. {advice}")
