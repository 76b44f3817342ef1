"""Starting the embedded cluster or joining another, and finding out what it can do."""

import os
import site
import socket
from collections.abc import Sequence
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
    worker_bundle,
    workers_on,
)
from langdit.orchestration.messages import Setup

HEAD = "node:__internal_head__"
_OBJECT_STORE_BYTES = 100 * 2**20
_CONNECT_SECONDS = 5


def start_embedded(scratch: Path) -> None:
    """Ray's API server asks three clouds for their metadata unless its home holds a cluster file. No flag stops it."""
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


def _autoscaler_config(gcs_address: str) -> Any:
    """Runs on the head. Ray publishes no maximum, so it is read from the file that the autoscaler was started with."""
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(word.split("=", 1) for word in process.info["cmdline"] or () if word[:2] == "--" and "=" in word)
        if "--autoscaling-config" in flags and flags.get("--gcs-address", "").endswith(
            f":{gcs_address.rpartition(':')[2]}"
        ):
            return yaml.safe_load(Path(flags["--autoscaling-config"]).expanduser().read_text())
    return None


def node_groups(embedded: bool) -> list[NodeGroup]:
    """The most that the cluster can ever give: the autoscaler's maximum where there is one, else what is up."""
    live = [NodeGroup(entry["Resources"], 1) for entry in _live_nodes()]
    if embedded or HEAD not in ray.cluster_resources():
        return live
    read: Any = ray.remote(_autoscaler_config)
    config = ray.get(read.options(num_cpus=0, resources={HEAD: 0.001}).remote(ray.get_runtime_context().gcs_address))

    def size(groups: Sequence[NodeGroup]) -> tuple[float, ...]:
        return tuple(sum(group.resources.get(kind, 0) * group.nodes for group in groups) for kind in ("GPU", "CPU"))

    # A list of one's own machines states no resources, so there the live nodes say more.
    return max(configured_groups(config or {}), live, key=size)


def _unfitness(setup: Setup, demand: ResourceSettings) -> str | None:
    """Why this node cannot take a worker, if it cannot."""
    try:
        from langdit.workspace.stores.locations import open_store

        open_store(setup.workspace).read(setup.token_path)
    except Exception as error:  # Reported to the user, whatever it is.
        absent = isinstance(error, FileNotFoundError)
        return (
            f"cannot see the workspace {setup.workspace}: "
            f"{'the files that the head wrote are not there' if absent else first_line(error)}. "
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
    """Asks every node that could take a worker. If none is up, the question itself makes the autoscaler start one."""
    probe: Any = ray.remote(max_calls=1)(_unfitness)  # Its process may have started CUDA, so no run gets it.
    asked = {}
    for demand in setup.demands:
        able = [entry for entry in _live_nodes() if workers_on(entry["Resources"], demand)]
        for entry in able:
            pinned = NodeAffinitySchedulingStrategy(entry["NodeID"], soft=True)
            asked[f"the node {entry['NodeManagerAddress']} ({entry['NodeID'][:8]})", demand] = probe.options(
                num_cpus=0, scheduling_strategy=pinned
            )
        if not able:
            bundle = worker_bundle(demand)
            asked["a new worker node", demand] = probe.options(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0))
    answers = [(name, task.remote(setup, demand)) for (name, demand), task in asked.items()]
    for name, answer in answers:
        try:
            problem = ray.get(answer)
        except ray.exceptions.RayError as error:
            raise InputError(
                f"{name} cannot run langdit; is it installed there? {str(error).strip().splitlines()[-1]}"
            ) from None
        if problem:
            raise InputError(f"{name} {problem}")


def has_node_for(demand: ResourceSettings) -> bool:
    return any(workers_on(entry["Resources"], demand) for entry in _live_nodes())


def release_orphaned_reservations() -> None:
    """Frees the cores and GPUs that Ray Train had reserved for a trial whose driver died.

    Train's own cleaner does this only with the dashboard on, and may ask the wrong cluster when two are running.
    """
    accessor = state.state._connect_and_get_accessor()
    job = ray.get_runtime_context().get_job_id()
    for entry in map(PlacementGroupTableData.FromString, accessor.get_placement_group_table()):
        if entry.creator_job_id.hex() != job or entry.state == PlacementGroupTableData.REMOVED:
            continue
        creator = ray.ActorID(entry.creator_actor_id) if entry.creator_actor_id else ray.ActorID.nil()
        described = None if creator.is_nil() else accessor.get_actor_info(creator)
        if described and ActorTableData.FromString(described).state == ActorTableData.DEAD:
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(entry.placement_group_id)))
