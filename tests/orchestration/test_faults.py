"""Faults, with real processes and real signals."""

import os
import re
import signal
import subprocess
import sys
import urllib.request
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient

import langdit
from langdit.orchestration.messages import STOP_GRACE_SECONDS
from langdit.workspace.workspace import Workspace
from tests.processes import TRAPPED, free_port, is_listening, isolated, wait_for
from tests.support import (
    PLAID,
    RUNGS,
    assert_equal_up_to_rounding,
    assert_identical,
    command,
    langdit_here,
    langdit_process,
    run_folder,
    run_here,
    write_sweep,
)

pytestmark = pytest.mark.clusters
NOISY = {"model.dropout": 0.1, "resources.micro_batch": 2}
TWO = {"resources.workers": 2}
SCHEDULER = "langdit.orchestration.ray.launcher._run_scheduler"


HUNGRY = """
import os, torch
from langdit import plugins

@plugins.gate("hungry")
class Hungry(torch.nn.Identity):
    def forward(self, confidence, draws):
        return torch.empty(2**58) if os.environ["RANK"] == "1" else confidence
"""


def traced(folder):
    """In a namespace that has a network card of its own, wired to nothing, so that Ray has a LAN address to prefer."""
    network = (
        "ip link set lo up && ip link add lan type veth peer name void && "
        "ip address add 10.99.0.2/24 dev lan && ip link set lan up && ip route add default dev lan"
    )
    strace = "strace -f --seccomp-bpf -qq -e trace=connect,bind,listen,sendto -e signal=none -s 0 -yy -o"
    return ["unshare", "--net", "bash", "-c", f'{network} && exec "$@"', "-", *strace.split(), folder / "calls"]


@pytest.fixture(scope="module")
def on_two_workers(tmp_path_factory, scorer):
    """One start of Ray, with its system calls traced where that can be done: two sound runs, and two that fail."""
    folder = tmp_path_factory.mktemp("two")
    (folder / "home").mkdir()
    (folder / "hungry.py").write_text(HUNGRY)
    changes = {
        "langflow": RUNGS["R7"],
        "plaid": PLAID,
        "wild": {"train.lr": 1e30},
        "hungry": {"self_cond.gate": "hungry"},
    }
    variants = {name: {"set": change} for name, change in changes.items()}
    sweep = write_sweep(folder, scorer, TWO | NOISY, ladder={}, variants=variants, plugins=["hungry.py"])
    online = {
        name: value for name, value in os.environ.items() if not name.startswith(("HF_HUB_OFFLINE", "MLFLOW_", "RAY_"))
    }
    is_isolated = "LANGDIT_TEST_ISOLATED" in os.environ
    result = subprocess.run(
        [*(traced(folder) if is_isolated else []), *command("sweep", "run", sweep, "--workspace", folder / "runs")],
        env=online | {"HOME": str(folder / "home")} if is_isolated else None,
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert result.returncode == 1, result.stderr
    return SimpleNamespace(folder=folder, workspace=folder / "runs", errors=result.stderr)


def assert_mirrored_once(workspace, address=None):
    address = address or f"sqlite:///{workspace}/mlflow.db"
    client = MlflowClient(address)
    stored = langdit.analysis.load(workspace)
    runs = client.search_runs([client.get_experiment_by_name("tiny/mini").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * len(stored.runs)
    mirrored = langdit.analysis.load(address).metrics
    assert not mirrored.duplicated(["run_id", "step", "metric"]).any()
    assert sorted(mirrored["value"]) == sorted(stored.metrics["value"])


@pytest.mark.parametrize(
    ("settings", "victims"),
    [
        (RUNGS["R7"] | TWO, ("worker", "driver", "sweep")),
        (PLAID | TWO, ("driver", "sweep", "worker")),
        (RUNGS["R7"] | {"resources.launcher": "train"}, ("sweep", "worker", "driver")),
        (PLAID, ("worker", "scheduler", "worker")),
    ],
    ids=["langflow, two workers", "plaid, two workers", "langflow, Ray Train", "plaid, direct"],
)
def test_kill_9_changes_no_bit(settings, victims, tmp_path, scorer, workspace, start, traps, request):
    sweep = write_sweep(tmp_path, scorer, settings | NOISY | TRAPPED, plugins=["trap.py"])
    if "resources.workers" in settings:
        name = settings.get("formulation.name", "langflow")
        undisturbed = run_folder(request.getfixturevalue("on_two_workers").workspace, name)
    else:
        run_here(write_sweep(tmp_path, scorer, settings | NOISY, name="plain"), "--workspace", tmp_path / "undisturbed")
        undisturbed = run_folder(tmp_path / "undisturbed", "R1-seed1")
    phases = ("training", "checkpoint", "evaluation")
    traps.arm(*phases)
    running = start(command("sweep", "run", sweep))
    for phase, victim in zip(phases, victims, strict=True):
        worker = traps.caught(phase, running)
        running.wait_for(run_folder(workspace, "R1-seed1").checkpoint_steps, "the first checkpoint's background write")
        if victim == "worker":
            worker.kill()
        elif victim == "driver":
            (driver,) = [process for process in running.family() if "ImplicitFunc" in " ".join(process.cmdline())]
            driver.kill()
        elif victim == "scheduler":
            (scheduler,) = [process for process in running.family() if SCHEDULER in process.cmdline()]
            scheduler.kill()
            assert "Run the same command again" in running.finish(expect=1)
            assert running.family() == []
        if victim in ("sweep", "scheduler"):
            running.kill()
            running = start(command("sweep", "run", sweep))
    running.finish()
    folder = run_folder(workspace, "R1-seed1")
    assert [attempt["resumed_from"] for attempt in folder.state().attempts] == [0, 4, 4, 12]
    assert_identical(folder, undisturbed)
    assert_mirrored_once(workspace)


@pytest.mark.parametrize(
    ("number", "settings"),
    [(signal.SIGINT, TWO), (signal.SIGTERM, {}), (signal.SIGKILL, {})],
    ids=["Ctrl-C", "SIGTERM", "parent killed"],
)
def test_a_signal_checkpoints_and_leaves_nothing_and_any_workers_continue(
    number, settings, tmp_path, scorer, workspace, start
):
    endless = {
        "train.steps": 100_000,
        "resources.checkpoint_every": 100_000,
        "resources.log_every": 1,
        "train.lr": 1e-4,
    }
    sweep = write_sweep(tmp_path, scorer, endless)
    running = start(command("sweep", "run", sweep, *(f"--set={key}={value}" for key, value in settings.items())))
    running.wait_for(lambda: list(workspace.glob("trials/*/journal/*.json")), "training")
    os.killpg(running.process.pid, number)  # As a terminal or a batch system does.
    if number == signal.SIGKILL:
        running.finish(expect=-9)
        wait_for(lambda: not running.family(), "the orphans to end", 4 * STOP_GRACE_SECONDS)
    else:
        assert f"run the same command:\n  langdit sweep run {sweep}" in running.finish(expect=130)
    assert running.family() == []
    assert len(list(workspace.glob("logs/ray-*.log"))) == 1
    folder = run_folder(workspace, "R1-seed1")
    (step,) = folder.checkpoint_steps()
    assert step == folder.journal.read()[-1]["step"]
    for location in (workspace, tmp_path / "undisturbed"):
        run_here(sweep, "--set", f"train.stop_at={step + 3}", "--workspace", location)
    assert [attempt["resumed_from"] for attempt in folder.state().attempts] == [0, step]
    assert_same = assert_equal_up_to_rounding if settings else assert_identical
    assert_same(folder, run_folder(tmp_path / "undisturbed", "R1-seed1"))


def test_two_sweeps_at_once_train_each_run_once(tmp_path, scorer, workspace, start, traps):
    ladder = {"R1": {}, "R2": {"model.norm": "rms"}, "R3": {"model.depth": 2}}
    sweep = write_sweep(tmp_path, scorer, {"resources.parallel": 1} | TRAPPED, ladder=ladder, plugins=["trap.py"])
    traps.arm("training")
    first = start(command("sweep", "run", sweep))
    traps.caught("training", first)
    assert "partial (training)" in langdit_process("sweep", "status", sweep).stdout
    second = start(command("sweep", "run", sweep))
    second.wait_for(lambda: "R3 seed 1: done" in second.output, "the second sweep's own runs")
    assert "R1 seed 1 is held by another process" in second.output
    assert "another sweep is training" in langdit_process("sweep", "run", sweep, "--retrain", "R1", expect=2).stderr
    traps.release("training")
    first.finish()
    second.finish()
    assert [len(run_folder(workspace, f"{name}-seed1").state().attempts) for name in ladder] == [1, 1, 1]
    assert_mirrored_once(workspace)


def test_divergence_and_errors_on_two_workers(on_two_workers):
    errors = on_two_workers.errors
    workspace = on_two_workers.workspace
    assert re.search(r"wild seed 1 diverged: .*NaN.*\n  Log: .*log\.txt", errors)
    assert re.search(r"hungry seed 1 failed: .*resources\.micro_batch.*\n  Log: .*log\.txt", errors)
    assert [len(run_folder(workspace, name).state().attempts) for name in ("wild", "hungry")] == [1, 1]


def test_a_tracking_server_that_is_down_catches_up(tmp_path, scorer, workspace, start, monkeypatch):
    sweep = write_sweep(tmp_path, scorer)
    port = free_port()
    Workspace(tmp_path / "server").create()
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    assert "MLflow is behind" in run_here(sweep, mirror=True)[1]
    # An empty workspace's `langdit ui` serves as the team's server.
    server = start(command("ui", "--workspace", tmp_path / "server", "--port", port), {"MLFLOW_TRACKING_URI": ""})
    server.wait_for(lambda: is_listening(port), "the server")
    assert b"MLflow" in urllib.request.urlopen(address).read()
    assert "Warning" not in run_here(sweep, mirror=True)[1]
    assert not (workspace / "mlflow.db").exists()
    assert_mirrored_once(workspace, address)


@isolated
@pytest.mark.parametrize("room", [0, 100_000])
def test_a_full_disk_harms_nothing(room, tmp_path, scorer, workspace):
    sweep = write_sweep(tmp_path, scorer)
    run_here(sweep, "--workspace", tmp_path / "undisturbed")
    workspace.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", workspace], check=True)
    try:
        run_here(sweep, "--set", "train.stop_at=4")
        space = os.statvfs(workspace)
        (workspace / "filler").write_bytes(bytes(space.f_bavail * space.f_frsize - room))
        assert "the disk is full" in run_here(sweep, expect=1)[1]
        assert run_folder(workspace, "R1-seed1").checkpoint_steps() == [4]
        (workspace / "filler").unlink()
        assert "Warning" not in run_here(sweep)[1]
        assert_identical(run_folder(workspace, "R1-seed1"), run_folder(tmp_path / "undisturbed", "R1-seed1"))
    finally:
        subprocess.run(["umount", "--lazy", workspace], check=True)


@isolated
def test_the_embedded_cluster_binds_and_calls_only_loopback(on_two_workers):
    calls = (on_two_workers.folder / "calls").read_text().splitlines()
    called = {
        address
        for line in calls
        if "bind(" not in line
        for address in re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', line)
    }
    listening = {
        address for line in calls for address in re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)\]?:\d+\]", line)
    }
    for addresses in (called, listening):
        assert addresses - {"::ffff:127.0.0.1", "::1"} == {"127.0.0.1"}
    assert not (on_two_workers.folder / "home" / ".ray").exists()


PEAK = """
from langdit.cli import main
try:
    main()
finally:
    print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_preparation_is_flat_in_memory_and_survives_a_kill(tmp_path, scorer, start):
    sweep = write_sweep(tmp_path, scorer, {"data.source": "big.txt"})
    peaks = []
    reports = []
    block = "".join(f"{number} {'some words of text ' * 50}\n" for number in range(1050))
    for megabytes in (30, 250):
        with (tmp_path / "big.txt").open("w") as file:
            file.writelines([block] * megabytes)
        arguments = ["data", "prepare", sweep, "--workspace", tmp_path / "whole"]
        *report, peak = subprocess.run(
            [sys.executable, "-c", PEAK, *arguments], capture_output=True, text=True, check=True
        ).stdout.splitlines()
        peaks.append(int(peak))
        reports.append(report)
        for file in (tmp_path / "whole").glob("data/*/*.bin"):
            file.unlink()
    print(f"Peak KiB at 30 MB and 250 MB: {peaks}")
    assert peaks[1] - peaks[0] < 0.05 * (250 - 30) * 1000  # KiB: a twentieth of a byte for each further byte.

    running = start(command("data", "prepare", sweep, "--workspace", tmp_path / "killed"))
    while not list(tmp_path.glob("killed/data/*/progress.json")):
        assert running.process.poll() is None
    running.process.kill()
    running.kill()
    assert not list(tmp_path.glob("killed/data/*/manifest.json"))
    assert langdit_here("data", "prepare", sweep, "--workspace", tmp_path / "killed")[1].splitlines() == reports[1]
