"""How many runs a cluster holds, and in which order they go."""

import pytest
import yaml

from langdit.config.settings import ResourceSettings
from langdit.errors import InputError
from langdit.orchestration.capacity import NodeGroup, configured_groups, idle_gpus, runs_at_once
from langdit.sweep.plan import distinct_runs
from langdit.sweep.planner import plan_sweeps
from tests.support import ROOT

CLUSTER = [NodeGroup({"CPU": 0}, 1), NodeGroup({"CPU": 32, "GPU": 4}, 3)]


@pytest.mark.parametrize(
    ("demand", "expected"),
    [
        ({"workers": 8}, 1),
        ({"workers": 4}, 3),
        ({"gpu_share": 0.3}, 36),
        ({"gpu_share": 0.1, "threads": 2}, 48),
        ({"parallel": 2}, 2),
    ],
)
def test_runs_at_once(demand, expected):
    assert runs_at_once(CLUSTER, ResourceSettings(device="cuda", **demand), "the cluster") == expected


@pytest.mark.parametrize("demand", [{"device": "cuda", "workers": 13}, {"threads": 33}])
def test_what_can_never_fit_is_refused(demand):
    with pytest.raises(InputError, match="can hold at most"):
        runs_at_once(CLUSTER, ResourceSettings(**demand), "the cluster")


def test_the_shipped_cluster_can_hold_a_run_while_only_its_head_is_up():
    config = yaml.safe_load((ROOT / "cluster" / "gpu.yaml").read_text())
    config["available_node_types"]["gpu"] |= {
        "resources": {"CPU": 192, "GPU": 8},
        "max_workers": 5,
    }  # As `ray up` does.
    groups = configured_groups(config | {"max_workers": 2})
    assert runs_at_once(groups, ResourceSettings(device="cuda", workers=4), "the cluster") == 4


def test_runs_go_seed_by_seed_and_once_each():
    runs = distinct_runs(plan_sweeps(["ladder", "removal"]))
    assert [run.seed for run in runs] == [42] * 12 + [43] * 12 + [44] * 12
    assert [run.label for run in runs[:7]] == [f"R{rung} seed 42" for rung in range(1, 8)]


@pytest.mark.parametrize(
    ("cores", "runs", "demand", "expected"),
    [
        (32, 21, {}, None),
        (16, 2, {"workers": 8}, None),
        (32, 32, {"gpu_share": 0.5}, None),
        (4, 21, {}, "only 4 of the 16 GPU(s), since a worker takes 2 core(s), so a node with 8 GPU(s) needs 16."),
        (8, 21, {}, "only 8 of the 16 GPU(s), since a worker takes 2 core(s)"),
        (16, 64, {"gpu_share": 0.25}, "only 4 of the 16 GPU(s), since a worker takes 2 core(s), so a node with 8"),
        (32, 21, {"workers": 6}, "only 12 of the 16 GPU(s), since a run takes 6 of them."),
        (32, 21, {"parallel": 3}, "only 3 of the 16 GPU(s), since resources.parallel is 3."),
        (32, 7, {}, "only 7 of the 16 GPU(s), since only 7 run(s) are left."),
        (32, 21, {"device": "cpu"}, "only 0 of the 16 GPU(s), since resources.device is cpu."),
    ],
)
def test_idle_gpus_are_named_with_their_cause(cores, runs, demand, expected):
    nodes = [NodeGroup({"CPU": 64}, 1), *[NodeGroup({"CPU": cores, "GPU": 8}, 1)] * 2]
    warning = idle_gpus(nodes, [ResourceSettings(**{"device": "cuda", "threads": 2} | demand)] * runs)
    assert expected in warning if expected else warning is None
    assert idle_gpus(nodes[:1], [ResourceSettings()]) is None
