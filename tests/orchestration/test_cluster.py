"""A head and two workers as separate Ray nodes, with a workspace on S3 and a tracking server."""

import json
import os
import shutil
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config

import langdit
from langdit.workspace.workspace import Workspace
from tests.processes import TRAPPED, free_port, is_listening, isolated
from tests.support import (
    PLAID,
    ROOT,
    assert_equal_up_to_rounding,
    command,
    langdit_process,
    run_folder,
    run_here,
    write_sweep,
)

pytestmark = [pytest.mark.clusters, isolated]
BIN = Path(sys.executable).parent


class Cluster:
    def __init__(self, folder, scratch, start):
        self._scratch = scratch
        self._folder = folder
        self._start = start
        self._count = 0
        self.port = free_port()
        self.dashboard = free_port()
        self.address = f"127.0.0.1:{self.port}"
        # With this file in its home, Ray's API server does not ask the clouds for their metadata.
        (folder / "home").mkdir()
        (folder / "home" / "ray_bootstrap_config.yaml").write_text("{}")

    def _node(self, *options, prefix=()):
        self._count += 1
        disk = self._folder / f"node-{self._count}"  # All nodes share one home.
        disk.mkdir()
        environment = {
            "HOME": str(self._folder / "home"),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "LANGDIT_CACHE": "",
            "XDG_CACHE_HOME": "",
            "TMPDIR": str(disk),
            "CXX": "no-such-g++",
            "RAY_JOB_STOP_WAIT_TIME_S": "30",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{self.dashboard}/unused",
        }
        ports = [f"--min-worker-port={20000 + 500 * self._count}", f"--max-worker-port={20499 + 500 * self._count}"]
        common = [
            "--block",
            f"--temp-dir={self._scratch}/{self._count}",
            "--node-ip-address=127.0.0.1",
            "--object-store-memory=100000000",
            "--disable-usage-stats",
            *ports,
        ]
        node = self._start(
            [*prefix, BIN / "ray", "start", *common, *options],
            environment | {"PYTHONUNBUFFERED": "1"},
            cwd=self._folder,
        )
        node.wait_for(lambda: "Ray runtime started" in node.output, "the node")
        return node

    def head(self, *more, dashboard):
        options = [
            f"--include-dashboard={dashboard}",
            f"--dashboard-port={self.dashboard}",
            "--dashboard-host=127.0.0.1",
        ]
        return self._node("--head", f"--port={self.port}", "--num-cpus=0", *options, *more)

    def worker(self, prefix=(), address="127.0.0.1", gpus=0):
        return self._node(
            f"--address={self.address}",
            "--num-cpus=1",
            f"--num-gpus={gpus}",
            "--dashboard-agent-listen-port=0",
            f"--node-ip-address={address}",
            prefix=prefix,
        )


@pytest.fixture
def cluster(tmp_path, start, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    # Ray's socket paths must stay short, and each node gets a folder of its own, as it would have a disk.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        yield Cluster(tmp_path, scratch, start)


def test_a_submitted_sweep_spans_nodes_and_survives_losing_one(
    tmp_path, scorer, workspace, start, traps, aws, cluster, monkeypatch
):
    job = tmp_path / "job"
    remote = f"s3://{aws}/runs"
    port = free_port()
    variants = {"swiglu": {"set": {"model.ff": "swiglu"}}, "plaid": {"set": PLAID}}
    sweep = write_sweep(job, scorer, ladder={}, variants=variants, plugins=["swiglu.py"], name="alone")
    shutil.copy(ROOT / "sweeps" / "swiglu.py", job)
    shutil.copy(tmp_path / "trap.py", job)
    run_here(sweep)
    sweep = write_sweep(
        job, scorer, {"resources.workers": 2} | TRAPPED, ladder={}, variants=variants, plugins=["swiglu.py", "trap.py"]
    )

    Workspace(tmp_path / "server").create()
    server = start(command("ui", "--workspace", tmp_path / "server", "--port", port))
    head = cluster.head(dashboard=True)
    nodes = [cluster.worker(), cluster.worker()]
    server.wait_for(lambda: is_listening(port), "the tracking server")
    traps.arm("training")
    submit = [
        BIN / "ray",
        "job",
        "submit",
        "--address",
        f"http://127.0.0.1:{cluster.dashboard}",
        "--working-dir",
        job,
        "--",
    ]
    variables = [f"MLFLOW_TRACKING_URI=http://127.0.0.1:{port}", "NCCL_DEBUG=WARN"]
    tracked = ["env", *variables, "langdit", "sweep", "run", "tiny.yaml"]
    assert "which Ray deletes" in start([*submit, *tracked, "--workspace", "runs"]).finish(expect=1)
    submitted = start([*submit, *tracked, "--workspace", remote])

    rank_zero = traps.caught("training", submitted)
    assert [sum("RayTrainWorker" in " ".join(process.cmdline()) for process in node.family()) for node in nodes] == [
        1,
        1,
    ]
    seen = json.loads((tmp_path / "environment.json").read_text())
    assert (seen["NCCL_DEBUG"], seen["NCCL_SOCKET_IFNAME"]) == ("WARN", "lo")
    next(node for node in nodes if rank_zero in node.family()).kill()
    replacement = cluster.worker()
    assert "is tried again (1 of 2)" in submitted.finish()
    # Tokens and scorer, cached by both first workers and by the new one.
    assert [len(list(tmp_path.glob(f"node-{number}/*/assets/*/manifest.json"))) for number in (2, 3, 4)] == [2, 2, 2]
    assert not list(tmp_path.glob("home/**/assets"))

    endless = [
        "--set",
        "train.steps=100k",
        "--set",
        "resources.checkpoint_every=100k",
        "--set",
        "resources.log_every=1",
    ]
    named = [*submit[:-1], "--submission-id", "long", "--", "langdit", "sweep", "run", "alone.yaml", "--only", "plaid"]
    stopped = start([*named, *endless, "--workspace", tmp_path / "mount"])
    stopped.wait_for(lambda: list(tmp_path.glob("mount/trials/*/journal/*.json")), "training")
    start([BIN / "ray", "job", "stop", *submit[3:5], "long"]).finish()
    folder = run_folder(tmp_path / "mount", "plaid")
    assert folder.checkpoint_steps() == [folder.journal.read()[-1]["step"]]

    for node in (head, *nodes, replacement):
        node.kill()
    stored = Workspace(remote)
    for name, run in zip(variants, stored.recorded_runs().current, strict=True):
        assert_equal_up_to_rounding(stored.find_run(run), run_folder(workspace, name))
    assert langdit.analysis.load(f"http://127.0.0.1:{port}").runs[["status", "attempts"]].to_numpy().tolist() == [
        ["done", 2],
        ["done", 1],
    ]

    # With the cluster gone, the laptop reads everything from S3.
    server.kill()
    monkeypatch.setenv("LANGDIT_WORKSPACE", remote)
    assert Path(langdit_process("report", sweep, cwd=tmp_path).stdout.strip()).name == "report.html"
    assert "evaluations.parquet: 2 rows" in langdit_process("export", sweep, "--out", tmp_path / "export").stdout
    viewer = start(command("ui", "--port", port))
    viewer.wait_for(lambda: is_listening(port), "the UI")
    assert len(langdit.analysis.load(f"http://127.0.0.1:{port}").evaluations) == 2


# The autoscaler runs for real with this file, but its provider starts nothing: the test adds the node itself.
AUTOSCALING = {
    "cluster_name": "test",
    "max_workers": 3,
    "provider": {"type": "readonly"},
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 3},
    },
}


def test_capacity_goes_by_the_autoscalers_maximum_and_a_hidden_workspace_is_refused(tmp_path, scorer, start, cluster):
    sweep = write_sweep(tmp_path, scorer)
    shared = tmp_path / "shared"
    shared.mkdir()
    arguments = ["sweep", "run", sweep, "--address", cluster.address, "--workspace", shared / "runs"]
    assert "no Ray cluster answers" in langdit_process(*arguments, expect=2).stderr
    (tmp_path / "autoscaling.yaml").write_text(yaml.safe_dump(prepare_config(AUTOSCALING)))
    cluster.head(f"--autoscaling-config={tmp_path}/autoscaling.yaml", dashboard=False)
    assert "can hold at most 3" in langdit_process(*arguments, "--set", "resources.workers=4", expect=2).stderr

    waiting = start(command(*arguments))
    waiting.wait_for(lambda: "Waiting for the autoscaler" in waiting.output, "the wait for a node")
    cluster.worker(
        prefix=["unshare", "--mount", "bash", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', shared], gpus=2
    )
    assert "cannot see the workspace" in waiting.finish(expect=2)
    assert not (shared / "runs" / "trials").exists()

    arguments[-1] = tmp_path / "visible"
    refused = langdit_process(*arguments, "--set", "resources.compile=true", expect=2)
    assert "cannot run this sweep: resources.compile needs no-such-g++" in " ".join(refused.stderr.split())
    assert not (tmp_path / "visible" / "data").exists()
    assert "can use only 0 of the 2 GPU(s)" in " ".join(langdit_process(*arguments).stderr.split())
    assert not list(tmp_path.glob("*/**/assets"))  # A mounted workspace is read in place.
    run_here(sweep, "--workspace", tmp_path / "alone")
    assert_equal_up_to_rounding(run_folder(tmp_path / "visible", "R1"), run_folder(tmp_path / "alone", "R1"))


class SpotNotice(BaseHTTPRequestHandler):
    """A stand-in for a node's metadata service, which gives a token and then wants it."""

    def do_PUT(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"secret")

    def do_GET(self):
        asked = self.path, self.headers["X-aws-ec2-metadata-token"]
        self.send_response(200 if asked == ("/latest/meta-data/spot/instance-action", "secret") else 404)
        self.end_headers()


@pytest.mark.parametrize("launcher", ["direct", "train"])
def test_a_spot_notice_moves_a_run_without_losing_a_step(launcher, tmp_path, scorer, workspace, start, cluster):
    endless = {"train.steps": 100_000, "resources.checkpoint_every": 100_000, "resources.log_every": 1}
    sweep = write_sweep(tmp_path, scorer, endless | {"resources.launcher": launcher, "resources.retries": 0})
    cluster.head(dashboard=False)
    cluster.worker(address="127.0.0.2")
    running = start(command("sweep", "run", sweep, "--address", cluster.address))
    running.wait_for(lambda: list(workspace.glob("trials/*/journal/*.json")), "training")
    with HTTPServer(("127.0.0.1", 0), SpotNotice) as metadata:
        threading.Thread(target=metadata.serve_forever, daemon=True).start()
        on_the_node = {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{metadata.server_port}",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        start(["bash", ROOT / "cluster" / "spot-notice.sh", cluster.address, "127.0.0.2"], on_the_node).finish()
        metadata.shutdown()
    running.wait_for(lambda: "Ray is draining its node" in running.output, "the notice")
    folder = run_folder(workspace, "R1")
    (step,) = folder.checkpoint_steps()
    assert step == folder.journal.read()[-1]["step"]
    cluster.worker()
    running.wait_for(lambda: folder.journal.read()[-1]["step"] > step, "the run to go on")
    assert [attempt["resumed_from"] for attempt in folder.state().attempts] == [0, step]
