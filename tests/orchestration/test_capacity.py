import pytest

from langdit.errors import InputError
from langdit.orchestration.capacity import NodeGroup, runs_at_once
from langdit.orchestration.planning import make_jobs
from langdit.spec.expand import load_sweeps
from langdit.spec.settings import ResourceSettings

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


def test_jobs_go_seed_by_seed_and_once_each():
    jobs = make_jobs(load_sweeps(["ladder", "removal"]))
    assert [job.seed for job in jobs] == [42] * 12 + [43] * 12 + [44] * 12
    assert [job.label for job in jobs[:7]] == [f"R{rung} seed 42" for rung in range(1, 8)]
