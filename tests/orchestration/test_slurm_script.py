"""cluster/slurm.sbatch against stand-ins for Slurm, Ray and the sweep, with real signals."""

import os
import signal
import sys

import pytest

from tests.support import ROOT

STAND_INS = {
    "scontrol": """
case $1$2 in
  showhostnames) echo node1 ;;
  showjob) echo "JobId=7 $JOB_STATE" ;;
  *) echo "$@" >>"$CALLS" ;;
esac""",
    "srun": 'echo srun "${@:1:5}" >>"$CALLS"; while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "ray": 'echo ray "$@" >>"$CALLS"; exec sleep "${RAY_LIVES:-600}"',
    # Where the script asks Ray for its nodes, this waits for the file `up`.
    "python": f"""
if [[ $1 != - || -n ${{RAY_LIVES:-}} ]]; then exec {sys.executable} "$@"; fi
until [[ -e $FOLDER/up ]]; do sleep 0.05; done""",
    # Told to stop, it writes its checkpoint until the file `written` is there.
    "langdit": """
trap 'echo stopping >>"$CALLS"; until [[ -e $FOLDER/written ]]; do sleep 0.05; done; exit 130' TERM
echo training >>"$CALLS"
while :; do sleep 0.05; done""",
}


def write_stand_ins(folder, *names):
    """Gives the environment in which they are found."""
    (folder / "bin").mkdir()
    for name in names:
        (folder / "bin" / name).write_text(f"#!/usr/bin/env bash\n{STAND_INS[name]}\n")
        (folder / "bin" / name).chmod(0o755)
    (folder / "calls").touch()
    path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "CALLS": str(folder / "calls"), "FOLDER": str(folder), "TMPDIR": str(folder)}


class Job:
    def __init__(self, folder, start, is_up=True, **variables):
        self._folder = folder
        if is_up:
            (folder / "up").touch()
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node1", "JOB_STATE": "JobState=RUNNING Reason=None"}
        environment = write_stand_ins(folder, *STAND_INS) | slurm | variables
        self.script = start(["bash", ROOT / "cluster" / "slurm.sbatch", "ladder"], environment)

    @property
    def calls(self):
        return (self._folder / "calls").read_text()

    def signal_after(self, call, number):
        self.script.wait_for(lambda: call in self.calls, call)
        self.script.process.send_signal(number)


def test_a_stop_in_time_requeues(tmp_path, start):
    job = Job(tmp_path, start)
    (tmp_path / "written").touch()
    job.signal_after("training", signal.SIGUSR1)
    job.script.finish(expect=130)
    assert job.calls.count("requeue 7") == 1


@pytest.mark.parametrize(
    ("state", "requeues"),
    [
        ("JobState=COMPLETING Reason=TimeLimit", 1),
        ("JobState=RUNNING Reason=None", 1),
        ("", 1),
        ("JobState=COMPLETING Reason=None", 0),
    ],
    ids=["the limit", "preempted", "no answer", "scancel"],
)
def test_a_stop_that_outlasts_the_notice_requeues_unless_the_job_is_cancelled(tmp_path, start, state, requeues):
    job = Job(tmp_path, start, JOB_STATE=state)
    job.signal_after("training", signal.SIGUSR1)
    job.signal_after("stopping", signal.SIGTERM)
    job.script.finish(expect=143)
    assert job.calls.count("requeue 7") == requeues


def test_a_job_that_is_ended_without_notice_stays_ended(tmp_path, start):
    job = Job(tmp_path, start)
    job.signal_after("training", signal.SIGTERM)
    job.script.finish(expect=143)
    assert "requeue" not in job.calls


@pytest.mark.parametrize(
    ("notice_after", "seconds", "restarts", "code"),
    [("ray start", 0, 0, 130), ("ray start", 500, 3, 2), ("training", 0, 3, 2), ("training", 500, 30, 130)],
)
def test_a_limit_that_leaves_no_time_is_not_requeued_for_ever(tmp_path, start, notice_after, seconds, restarts, code):
    is_up = notice_after == "training"
    job = Job(tmp_path, start, is_up, SLURM_RESTART_COUNT=str(restarts), SECONDS=str(seconds))
    (tmp_path / "written").touch()
    job.signal_after(notice_after, signal.SIGUSR1)
    (tmp_path / "up").touch()
    assert ("more --time" in job.script.finish(expect=code)) == (code == 2)
    assert ("requeue" in job.calls) == (code != 2)
    assert ("training" in job.calls) == is_up


def test_a_ray_that_dies_ends_the_job_with_that_cause(tmp_path, start):
    job = Job(tmp_path, start, RAY_LIVES="0")
    assert "Ray ended on a node as it started" in job.script.finish(expect=1)


@pytest.mark.parametrize(
    ("variables", "of_step", "cores"),
    [({"SLURM_CPUS_PER_TASK": "4"}, "--cpus-per-task=4", 4), ({}, "--whole", 96)],
    ids=["by task", "by GPU or node"],
)
def test_ray_gets_the_cores_of_the_allocation(tmp_path, start, variables, of_step, cores):
    job = Job(tmp_path, start, SLURM_CPUS_ON_NODE="96", SLURM_GPUS_ON_NODE="8", **variables)
    job.signal_after("ray start", signal.SIGTERM)
    job.script.finish(expect=143)
    assert f"--overlap {of_step}\n" in job.calls
    assert f"--num-cpus={cores} --num-gpus=8 " in job.calls
