"""Starts the embedded cluster or joins another, and finds out what it can do."""

import os
import site
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
import yaml
from ray._private import node, state, utils
from ray.core.generated.gcs_pb2 import ActorTableData, PlacementGroupTableData
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from langdit.config.settings import ResourceSettings
from langdit.errors import InputError, first_line
from langdit.orchestration.capacity import (
    NodeGroup,
    allowed_cores,
    check_this_device,
    configured_groups,
    total,
    worker_bundle,
    workers_in,
    workers_on,
)
from langdit.orchestration.messages import Setup
from langdit.orchestration.ray.stalls import start_limit
from langdit.text import duration

HEAD = "node:__internal_head__"
_OBJECT_STORE_BYTES = 100 * 2**20
_CONNECT_SECONDS = 5
_FIRST_NODE_SECONDS = 1800


def start_embedded(scratch: Path) -> None:
    """Starts a cluster on this machine that listens only on loopback, and calls nothing outside."""
    # Ray's API server asks three clouds for their metadata unless its home holds a cluster file. No flag stops it.
    home = scratch / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    start_api_server = node.Node.start_api_server

    def start_quietly(*arguments: Any, **options: Any) -> None:
        # The user's own site-packages are found through the real home.
        private = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
        with patch.dict(os.environ, private):
            start_api_server(*arguments, **options)

    with patch.object(node.Node, "start_api_server", start_quietly):
        ray.init(
            address="local",
            num_cpus=min(allowed_cores(), int(utils.get_num_cpus())),  # Ray knows only a container's limit.
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address="127.0.0.1",
            _temp_dir=str(scratch),
        )


def join(address: str) -> None:
    """Connects to a running cluster, or raises InputError within seconds."""
    advice = "Run this on a node of the cluster, with --address auto or its head's host:port, or use `ray job submit`."
    if "://" in address:
        raise InputError(f"--address {address}: a dashboard or client address cannot run a sweep. {advice}")
    try:
        if address != "auto":
            host, _, port = address.rpartition(":")
            # Ray itself would keep trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address=address)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"--address {address}: no Ray cluster answers ({first_line(error)}). {advice}") from None


def _live_nodes() -> list[dict[str, Any]]:
    return [entry for entry in ray.nodes() if entry["Alive"]]


def _live_groups() -> list[NodeGroup]:
    return [NodeGroup(entry["Resources"], 1) for entry in _live_nodes()]


def _autoscaler_config(gcs_address: str) -> Any:
    """Reads, on the head, the file that the autoscaler was started with. Ray publishes no maximum size."""
    port = gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        flags = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)
        if "--autoscaling-config" in flags and flags.get("--gcs-address", "").endswith(f":{port}"):
            return yaml.safe_load(Path(flags["--autoscaling-config"]).expanduser().read_text())
    return None


def _answer(task: Any, seconds: float, node: str) -> Any:
    """A task's result. Raises InputError, which names the node, if the task fails or takes too long."""
    try:
        return ray.get(task, timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        raise InputError(
            f"{node} did not answer in {duration(seconds)}. `ray status` says whether it is up, or why it cannot be "
            "started. If it is up, check its driver and file systems. To wait longer, raise resources.stall_after."
        ) from None
    except ray.exceptions.RayError as error:
        last_line = str(error).strip().splitlines()[-1]
        raise InputError(f"{node} cannot run langdit; is it installed there? {last_line}") from None


def autoscaler_groups(setup: Setup) -> list[NodeGroup]:
    """The largest cluster that the autoscaler's file allows. It is empty without such a file."""
    if setup.address is None or HEAD not in ray.cluster_resources():
        return []
    read: Any = ray.remote(_autoscaler_config)
    on_head = read.options(num_cpus=0, resources={HEAD: 0.001}).remote(ray.get_runtime_context().gcs_address)
    return configured_groups(_answer(on_head, start_limit(setup.demands[0]), "the head node") or {})


def node_groups(of_autoscaler: list[NodeGroup]) -> list[NodeGroup]:
    """The most that the cluster can ever give: the autoscaler's maximum where there is one, else what is up."""
    live = _live_groups()
    # A list of one's own machines states no resources, so there the live nodes say more.
    return max(of_autoscaler, live, key=lambda groups: (total(groups, "GPU"), total(groups, "CPU")))


def _node_problem(setup: Setup, demand: ResourceSettings) -> str | None:
    """Why this node cannot take a worker, if it cannot."""
    try:
        from langdit.workspace.stores.locations import open_store

        open_store(setup.workspace).read(setup.marker_path)
    except Exception as error:  # Reported to the user, whatever it is.
        cause = first_line(error)
        if isinstance(error, FileNotFoundError):
            cause = "the files that the head wrote are not there"
        return (
            f"cannot see the workspace {setup.workspace}: {cause}. "
            "Use an s3:// workspace, or a folder that every node mounts at the same path."
        )
    # Asking Ray for a GPU would wait for other sweeps, and Ray may hide them from a task that asks for none.
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        del os.environ["CUDA_VISIBLE_DEVICES"]
    try:
        check_this_device(demand, setup.bfloat16)
    except InputError as error:
        return f"cannot run this sweep: {error}"
    return None


def check_nodes(setup: Setup) -> None:
    """Checks every node that could take a worker. If none is up, the check itself makes the autoscaler start one."""
    probe: Any = ray.remote(max_calls=1)(_node_problem)  # Its process may have started CUDA, so no run gets it.
    answers = []
    for demand in setup.demands:
        able = [entry for entry in _live_nodes() if workers_on(entry["Resources"], demand)]
        for entry in able:
            name = f"the node {entry['NodeManagerAddress']} ({entry['NodeID'][:8]})"
            strategy = NodeAffinitySchedulingStrategy(entry["NodeID"], soft=True)
            on_node = probe.options(num_cpus=0, scheduling_strategy=strategy)
            answers.append((on_node.remote(setup, demand), start_limit(demand), name))
        if not able:
            bundle = worker_bundle(demand)
            on_new_node = probe.options(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0))
            seconds = max(start_limit(demand), _FIRST_NODE_SECONDS)
            answers.append((on_new_node.remote(setup, demand), seconds, "a new worker node"))
    for task, seconds, name in answers:
        if problem := _answer(task, seconds, name):
            raise InputError(f"{name} {problem}")


def has_node_for(demand: ResourceSettings) -> bool:
    """Whether a node that can hold such a worker is up now."""
    return any(workers_on(entry["Resources"], demand) for entry in _live_nodes())


def can_hold(demand: ResourceSettings) -> bool:
    """Whether the nodes that are up now can hold all workers of such a run, once they are free."""
    return workers_in(_live_groups(), demand) >= demand.workers


def _own_reservations() -> Iterator[Any]:
    ray_job_id = ray.get_runtime_context().get_job_id()
    table = state.state._connect_and_get_accessor().get_placement_group_table()
    for entry in map(PlacementGroupTableData.FromString, table):
        if entry.creator_job_id.hex() == ray_job_id and entry.state != PlacementGroupTableData.REMOVED:
            yield entry


def granted_reservations() -> dict[str, bool]:
    """The ids of this command's reservations that hold cores, each with whether Ray Train made it, and not Tune."""
    return {
        entry.placement_group_id.hex(): not _creator(entry).is_nil()
        for entry in _own_reservations()
        if entry.state == PlacementGroupTableData.CREATED
        and any("CPU" in each.unit_resources for each in entry.bundles)
    }


def _creator(reservation: Any) -> Any:
    return ray.ActorID(reservation.creator_actor_id) if reservation.creator_actor_id else ray.ActorID.nil()


def release_reservation(reservation_id: str) -> None:
    """Frees a reservation, and kills the processes in it."""
    ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(bytes.fromhex(reservation_id))))


def release_orphaned_reservations() -> None:
    """Frees the cores and GPUs that Ray Train had reserved for a trial whose driver died.

    Train's own cleaner does this only with the dashboard on, and may ask the wrong cluster when two are running.
    """
    accessor = state.state._connect_and_get_accessor()
    for entry in _own_reservations():
        creator = _creator(entry)
        described = None if creator.is_nil() else accessor.get_actor_info(creator)
        if described and ActorTableData.FromString(described).state == ActorTableData.DEAD:
            release_reservation(entry.placement_group_id.hex())
