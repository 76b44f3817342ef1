"""cluster/slurm.sbatch under a real Slurm of one node, on loopback."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.orchestration.test_slurm_script import write_stand_ins
from tests.processes import TRAPPED, free_port, isolated, wait_for
from tests.support import ROOT, assert_identical, run_folder, run_here, write_sweep

needs_slurm = pytest.mark.skipif(not shutil.which("slurmctld") or os.getuid(), reason="needs Slurm's daemons, and root")
pytestmark = [pytest.mark.clusters, isolated, needs_slurm]
SCRIPT = ROOT / "cluster" / "slurm.sbatch"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
AuthType=auth/munge
AuthInfo=socket={folder}/munge,cred_expire=5
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=10
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def slurm(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout.strip()


def described(job, field):
    return slurm("squeue", "-h", "--states=all", "-j", job, "-O", field)


@pytest.fixture
def controller(tmp_path_factory, start, monkeypatch):
    folder = tmp_path_factory.mktemp("slurm")
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host, ports=[free_port(), free_port()]))
    (folder / "key").write_bytes(os.urandom(64))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    # Slurm's lookups fail while 127.0.0.1 is the only address. This one is loopback too, in the tests' own namespace.
    subprocess.run(["ip", "address", "replace", "127.0.0.2/8", "dev", "lo"], check=True)
    files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
    munge = start(["munged", "--foreground", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items())])
    munge.wait_for((folder / "munge").exists, "munge")
    start(["slurmctld", "-D"])
    node = start(["slurmd", "-D"])
    node.wait_for(
        lambda: "idle\n" in subprocess.run(["sinfo", "-ho%t"], capture_output=True, text=True).stdout, "Slurm"
    )
    yield node
    slurm("scancel", "--me")
    wait_for(lambda: not slurm("squeue", "-h"), "the jobs to end")


def test_the_job_checkpoints_at_its_time_limit_and_requeues_itself(
    tmp_path, scorer, workspace, traps, controller, monkeypatch
):
    path = write_sweep(tmp_path, scorer, TRAPPED, plugins=["trap.py"])
    log = tmp_path / "job.log"
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    traps.arm("training")
    submit = ["sbatch", "--parsable", "--time=30", "--cpus-per-task=1", f"--output={log}", f"--chdir={tmp_path}"]
    job = slurm(*submit, SCRIPT, path, "--name", "my study")

    def reached(condition):
        def check():
            assert condition() or described(job, "State") != "FAILED", log.read_text()
            return condition()

        wait_for(check, "the job")

    reached((tmp_path / "training.sprung").exists)
    worker = traps.caught("training", controller)
    (head,) = [
        each
        for each in psutil.process_iter(["name"])
        if each.info["name"] == "gcs_server" and str(job) == each.environ().get("SLURM_JOB_ID")
    ]
    assert head.environ()["RAY_AUTH_MODE"] == "token"
    assert len(head.environ()["RAY_AUTH_TOKEN"]) == 64
    assert {each.laddr.ip for each in head.net_connections() if each.status == "LISTEN"} <= {
        "127.0.0.1",
        "::ffff:127.0.0.1",
    }
    slurm("scontrol", "update", f"JobId={job}", f"TimeLimit=0:{described(job, 'TimeUsed').partition(':')[0]}:599")
    reached(lambda: "Stopping" in log.read_text())
    traps.release("training")
    reached(lambda: described(job, "RestartCnt") == "1")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    reached(lambda: described(job, "State") == "COMPLETED")
    assert not worker.is_running()
    assert list((tmp_path / "temporary").iterdir()) == []
    folder = run_folder(workspace, "R1")
    first, second = folder.state().attempts
    assert first["resumed_from"] <= 5
    assert second["resumed_from"] > 5
    run_here(path, "--workspace", tmp_path / "plain")
    assert_identical(folder, run_folder(tmp_path / "plain", "R1"))


@pytest.mark.parametrize("ending", ["the limit", "scancel"])
def test_a_checkpoint_that_outlasts_the_notice(ending, tmp_path, controller, monkeypatch):
    """Slurm is real, and Ray and the sweep are stand-ins. The job is given no --cpus-per-task."""
    for name, value in write_stand_ins(tmp_path, "ray", "python", "langdit").items():
        monkeypatch.setenv(name, value)
    (tmp_path / "up").touch()
    calls = tmp_path / "calls"
    log = tmp_path / "job.log"
    job = slurm("sbatch", "--parsable", "--time=30", "--exclusive", f"--output={log}", SCRIPT, "ladder")
    wait_for(lambda: "training" in calls.read_text() and "--num-cpus=2 " in calls.read_text(), "the sweep")
    slurm("scancel", "--batch", "--signal=USR1", job)
    wait_for(lambda: "stopping" in calls.read_text(), "the stop")
    if ending == "scancel":
        slurm("scancel", job)
        wait_for(lambda: described(job, "State") == "CANCELLED", "the end")
        assert "back into the queue" not in log.read_text()
    else:
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=1")
        wait_for(lambda: described(job, "RestartCnt") == "1", "the requeue")
        assert "DUE TO TIME LIMIT" in log.read_text()
        wait_for(lambda: calls.read_text().count("training") == 2, "the next allocation")
    (tmp_path / "written").touch()
