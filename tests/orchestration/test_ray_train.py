"""One small sweep through Ray Tune and Ray Train, with real processes."""

import os
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from ray.exceptions import ActorDiedError
from ray.train import WorkerGroupError
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from torch.testing import assert_close

import langdit
from langdit.orchestration.ray.ray_train import raised_in_worker
from langdit.orchestration.ray.rendezvous import use_interface_of
from langdit.tracking.client import connect
from langdit.workspace.workspace import Workspace
from tests.processes import TRAPPED
from tests.support import (
    PLAID,
    RUNGS,
    assert_equal_up_to_rounding,
    assert_identical,
    command,
    final_state,
    logged,
    run_folder,
    run_here,
    write_sweep,
)

# Each breaks the feed-forward layer of whatever process imports it.
SPOILER = """
import torch
from langdit import plugins
torch.nn.functional.gelu = lambda h, **options: 1000 * h
"""
SPOILERS = {
    "norm.py": "plugins.norm('spoiler')(lambda spec: torch.nn.LayerNorm(spec.model.width, bias=False))",
    "sampler.py": "plugins.sampler('spoiler')(lambda model, *rest: model.draw_samples(*rest))",
}


def listeners(started):
    found = set()
    for process in started.family():
        with suppress(psutil.Error):
            found |= {
                connection.laddr.ip for connection in process.net_connections("tcp") if connection.status == "LISTEN"
            }
    return found


@pytest.mark.clusters
def test_workers_launchers_and_other_runs_plugins_change_no_run(tmp_path, scorer, workspace, start, traps):
    changes = {
        "langflow": RUNGS["R7"],
        "plaid": PLAID | {"self_cond.gate": "shuffled"},
        "single": {},
        "direct": {"model.depth": 2},
    }
    resources = {
        "langflow": TRAPPED | {"resources.workers": 2},
        "plaid": {"resources.workers": 2, "resources.micro_batch": 3},
        "single": {"resources.launcher": "train"},
        "direct": {},
    }
    variants = {name: {"set": change | resources[name]} for name, change in changes.items()}
    # One at a time, so that Tune has the spoilt run's actor at hand when the direct run starts.
    variants["spoilt"] = {"set": changes["direct"] | {"model.norm": "spoiler"}}
    variants["direct"] = variants.pop("direct")
    variants["resampled"] = {"from": "direct", "set": {"eval.sampler": "spoiler"}}
    for name, source in SPOILERS.items():
        (tmp_path / name).write_text(SPOILER + source)
    plugins = ["trap.py", *SPOILERS]
    sweep = write_sweep(tmp_path, scorer, {"resources.parallel": 1}, ladder={}, variants=variants, plugins=plugins)
    traps.arm("evaluation")
    running = start(command("sweep", "run", sweep))

    traps.caught("evaluation", running)
    assert listeners(running) - {"::ffff:127.0.0.1"} == {"127.0.0.1"}
    running.wait_for((workspace / "mlflow.db").exists, "the database")
    client = connect(Workspace(workspace))
    live = running.wait_for(
        lambda: client.search_runs(["1"], "metrics.`train/loss` > 0 and attributes.status = 'RUNNING'"), "live curves"
    )
    assert live[0].data.params["seed"] == "1"
    traps.release("evaluation")

    output = running.finish()
    assert "[5/5]" in output
    assert not [word for word in ("INFO", "WARNING", "pid=", "tried again", "\x1b") if word in output]
    assert running.family() == []
    assert langdit.analysis.load(workspace / "mlflow.db").runs["workers"].tolist() == [2, 2, 1, 1, 1, 1]

    alone = write_sweep(
        tmp_path, scorer, name="alone", ladder={}, variants={name: {"set": change} for name, change in changes.items()}
    )
    run_here(alone, "--workspace", tmp_path / "alone")
    for name in ("langflow", "plaid"):
        assert_equal_up_to_rounding(run_folder(workspace, name), run_folder(tmp_path / "alone", name))
    assert_identical(run_folder(workspace, "single"), run_folder(tmp_path / "alone", "single"))

    direct, clean = (run_folder(location, "direct") for location in (workspace, tmp_path / "alone"))
    assert_close(final_state(direct), final_state(clean), rtol=0, atol=0)
    journal, evaluations = logged(direct)
    clean_journal, clean_evaluations = logged(clean)
    (probe_key,) = [key for key in clean_evaluations if key[1].startswith("probe_")]
    assert evaluations.pop(probe_key) == clean_evaluations.pop(probe_key)
    assert direct.evaluation(probe_key)["series"] == clean.evaluation(probe_key)["series"]
    ((eval_key, expected),) = clean_evaluations.items()
    assert journal == clean_journal
    assert evaluations.pop(eval_key) == expected
    # The patch does have its effect where it belongs: on its own run, and on its own sampler's samples.
    ((metrics, samples),) = evaluations.values()
    assert metrics["nelbo"] == expected[0]["nelbo"]
    assert samples != expected[1]
    assert logged(run_folder(workspace, "spoilt"))[0] != journal


@pytest.mark.clusters
def test_an_error_as_a_worker_starts_is_the_one_that_is_reported(tmp_path, scorer, workspace, start):
    sweep = write_sweep(tmp_path, scorer, {"resources.launcher": "train"})
    output = start(command("sweep", "run", sweep), {"GLOO_DEVICE_TRANSPORT": "PIGEON"}).finish(expect=1)
    assert "unsupported gloo device" in " ".join(output.split())
    assert "memory" not in output


def test_a_workers_own_error_is_told_from_its_death():
    death = WorkerHealthCheckFailedError("lost", ActorDiedError())
    own = RuntimeError("the driver is too old")
    assert raised_in_worker(WorkerGroupError("failed", {0: death})) is None
    assert raised_in_worker(WorkerGroupError("failed", {0: death, 1: own})) is own


@pytest.mark.parametrize(
    ("other", "given", "expected"),
    [
        ("virbr0", {}, "eth1"),
        ("virbr0", {"NCCL_SOCKET_IFNAME": "mine"}, "mine"),
        ("virbr0", {"NCCL_CONF_FILE": __file__}, None),
        ("ib0", {}, None),
    ],
)
def test_nccl_takes_rays_interface_unless_something_better_is_known(other, given, expected, tmp_path, monkeypatch):
    interfaces = {other: [SimpleNamespace(address="192.0.2.1")], "eth1": [SimpleNamespace(address="192.0.2.2")]}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)} | given)
    use_interface_of("192.0.2.2")
    assert os.environ["GLOO_SOCKET_IFNAME"] == "eth1"
    assert os.environ.get("NCCL_SOCKET_IFNAME") == expected
