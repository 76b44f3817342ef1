"""How many runs a set of machines can hold. A request that can never fit would wait for ever, so it is refused."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from langdit.config.settings import ResourceSettings
from langdit.errors import InputError

_UNLIMITED = 10_000


class NodeGroup(NamedTuple):
    """A number of alike nodes, with the resources of each."""

    resources: Mapping[str, float]
    nodes: int


def total(groups: Iterable[NodeGroup], kind: str) -> float:
    """How much of a resource, such as "GPU", all the nodes have together."""
    return sum(group.resources.get(kind, 0) * group.nodes for group in groups)


def configured_groups(config: Mapping[str, Any]) -> list[NodeGroup]:
    """The largest cluster that an autoscaler's file allows: the head, then the most capable workers up to the cap."""
    types = config.get("available_node_types", {})
    resources = {name: entry.get("resources", {}) for name, entry in types.items()}
    head = config.get("head_node_type")
    groups = [NodeGroup(resources[head], 1)] if head in types else []
    room = config.get("max_workers", _UNLIMITED)
    for name in sorted(types, key=lambda name: [resources[name].get(kind, 0) for kind in ("GPU", "CPU")], reverse=True):
        most = types[name].get("max_workers", 0 if name == head else room)
        nodes = min(most, room)
        groups.append(NodeGroup(resources[name], nodes))
        room -= nodes
    return groups


def worker_bundle(demand: ResourceSettings) -> dict[str, float]:
    """The resources that one worker takes, as Ray names them."""
    if demand.device == "cuda":
        return {"CPU": demand.threads, "GPU": demand.gpu_share}
    return {"CPU": demand.threads}


def _workers_per_gpu(demand: ResourceSettings) -> int:
    return math.floor(1 / demand.gpu_share + 1e-9)


def workers_on(resources: Mapping[str, float], demand: ResourceSettings) -> int:
    """How many such workers a node with these resources can hold."""
    cores = int(resources.get("CPU", 0) // demand.threads)
    return min(cores, int(resources.get("GPU", 0)) * _workers_per_gpu(demand)) if demand.device == "cuda" else cores


def workers_in(groups: Iterable[NodeGroup], demand: ResourceSettings) -> int:
    """How many such workers all the nodes can hold together."""
    return sum(workers_on(group.resources, demand) * group.nodes for group in groups)


def runs_at_once(groups: Sequence[NodeGroup], demand: ResourceSettings, where: str) -> int:
    """How many such runs the nodes can hold. Raises InputError, which calls them `where`, if not even one."""
    workers = workers_in(groups, demand)
    if workers >= demand.workers:
        return min(workers // demand.workers, demand.parallel or _UNLIMITED)
    cores = int(total(groups, "CPU"))
    gpus = int(total(groups, "GPU"))
    if demand.device == "cuda" and gpus == 0:
        raise InputError(
            f"resources.device is cuda, but {where} has no GPU. Use --scale laptop, --set resources.device=cpu, "
            "or --address of a cluster with GPUs."
        )
    raise InputError(
        f"resources.workers is {demand.workers}, but {where} can hold at most {workers}: it has {cores} CPU core(s) "
        f"and {gpus} GPU(s) at most, and a worker takes {demand.threads} core(s)"
        f"{' and a GPU' if demand.device == 'cuda' else ''}. Lower resources.workers or resources.threads."
    )


def _most_gpus_used(groups: Sequence[NodeGroup], demand: ResourceSettings) -> tuple[int, str]:
    """How many GPUs any number of such runs would use, and what keeps that from being more."""
    per_gpu = _workers_per_gpu(demand)
    with_gpus = [group for group in groups if group.resources.get("GPU")]
    workers = workers_in(with_gpus, demand)
    gpus = max(int(group.resources["GPU"]) for group in with_gpus)
    cores = gpus * per_gpu * demand.threads
    limits = [
        (
            workers,
            f"a worker takes {demand.threads} core(s), so a node with {gpus} GPU(s) needs {cores}. Ask for more "
            f"(under Slurm, --cpus-per-task {cores}), or lower resources.threads",
        ),
        (
            workers - workers % demand.workers,
            f"a run takes {demand.workers} of them. Set resources.workers to a number that divides theirs",
        ),
        ((demand.parallel or _UNLIMITED) * demand.workers, f"resources.parallel is {demand.parallel}"),
    ]
    workers, cause = min(limits, key=lambda limit: limit[0])
    return math.ceil(workers / per_gpu), cause


def idle_gpus(groups: Sequence[NodeGroup], demands: Sequence[ResourceSettings]) -> str | None:
    """A warning if runs with these demands, one for each run, would leave some GPUs idle from the start."""
    gpus = int(total(groups, "GPU"))
    on_gpus = [demand for demand in demands if demand.device == "cuda"]
    if not gpus:
        return None
    used, cause = 0, "resources.device is cpu. Use --scale gpu or paper, or --set resources.device=cuda"
    if on_gpus:
        used, cause = max(_most_gpus_used(groups, demand) for demand in set(on_gpus))
        wanted = math.ceil(sum(demand.workers / _workers_per_gpu(demand) for demand in on_gpus) - 1e-9)
        if wanted < used:
            used, cause = wanted, f"only {len(on_gpus)} run(s) are left. Raise resources.workers, or ask for fewer GPUs"
    return f"This sweep can use only {used} of the {gpus} GPU(s), since {cause}." if used < gpus else None


def allowed_cores() -> int:
    """The cores that this process may use. `taskset` and Slurm may allow fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def this_machine(device: str) -> list[NodeGroup]:
    """This machine's cores, and for the device `cuda` its GPUs."""
    gpus = 0
    if device == "cuda":
        import torch

        gpus = torch.cuda.device_count()
    return [NodeGroup({"CPU": allowed_cores(), "GPU": gpus}, 1)]


def runs_on_this_machine(demand: ResourceSettings) -> int:
    """`runs_at_once` for this machine. The scheduler later asks Ray, which knows a container's limits."""
    return runs_at_once(this_machine(demand.device), demand, "this machine")


def check_this_device(demand: ResourceSettings, bfloat16: bool) -> None:
    """Checks the GPU's driver and age, and the compiler. A CPU run that is not compiled needs none of them."""
    if demand.device == "cuda" or demand.compile:
        import torch

        from langdit.training.preflight import require_supported

        require_supported(torch.device(demand.device), bfloat16, demand.compile)
