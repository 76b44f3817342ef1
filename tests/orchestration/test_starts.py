"""A start that hangs or keeps failing ends, with its cause. The faults are planted in Ray's real workers."""

import os
import time

import pytest

from langdit.orchestration.capacity import allowed_cores
from tests.support import command, run_folder, write_sweep

pytestmark = pytest.mark.clusters
IN_EVERY_WORKER = """
import os, sys, time

def title():
    with open("/proc/self/cmdline") as file:
        return file.read()

def on_event(event, arguments):
    if {when}:
        {fault}

if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    sys.addaudithook(on_event)
"""
AS_RANK_ONE_JOINS = 'event == "os.putenv" and arguments[0] == b"MASTER_ADDR" and os.environ["RANK"] == "1"'
AS_TRAIN_LOADS_A_WORKER = 'event == "import" and arguments[0] == "torch" and "RayTrainWorker" in title()'
HANG = "time.sleep(3600)"


@pytest.mark.parametrize(
    ("when", "fault", "stall_after", "code", "cause"),
    [
        (AS_RANK_ONE_JOINS, "os._exit(1)", None, 1, "a worker died or hung as it started"),
        (AS_TRAIN_LOADS_A_WORKER, HANG, 2, 1, "a worker died or hung as it started"),
        (AS_RANK_ONE_JOINS, HANG, 4, 1, "after 40 s, its workers on 127.0.0.1 had not connected"),
        ('event == "import" and arguments[0] == "langdit"', HANG, 1.5, 1, "for 45 s, Ray held cores for the runs"),
        ("True", HANG, 0.5, 2, "Ray did not start in 15 s"),
    ],
    ids=["one dies", "they hang while loading", "one never joins", "none loads", "Ray hangs"],
)
def test_the_sweep_ends(when, fault, stall_after, code, cause, tmp_path, scorer, workspace, start):
    (tmp_path / "planted").mkdir()
    (tmp_path / "planted" / "sitecustomize.py").write_text(IN_EVERY_WORKER.format(when=when, fault=fault))
    path = os.pathsep.join(filter(None, [str(tmp_path / "planted"), os.environ.get("PYTHONPATH")]))
    workers = 2 if when in (AS_RANK_ONE_JOINS, AS_TRAIN_LOADS_A_WORKER) else 1
    settings = {"resources.workers": workers, "resources.retries": 0, "resources.stall_after": stall_after}
    running = start(command("sweep", "run", write_sweep(tmp_path, scorer, settings)), {"PYTHONPATH": path})
    assert cause in " ".join(running.finish(expect=code).split())
    assert running.family() == []


def test_a_run_at_work_and_one_that_waits_for_its_cores_are_left_alone(tmp_path, scorer, workspace, start):
    endless = {"train.steps": 10**6, "resources.launcher": "train", "resources.stall_after": 4, "train.lr": 1e-5}
    cores = min(allowed_cores(), 2)
    variants = {"wide": {"set": {"resources.threads": cores}}, "narrow": {"set": {"model.depth": 2}}}
    sweep = write_sweep(tmp_path, scorer, endless | {"resources.checkpoint_every": 10**6}, ladder={}, variants=variants)
    on_two_cores = ["taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
    running = start([*on_two_cores, *command("sweep", "run", sweep)])
    running.wait_for(lambda: list(workspace.glob("trials/*/journal/*.json")), "training")
    time.sleep(20 * 4 + 10)  # Past the limit of a reservation from which nobody reports.
    assert running.process.poll() is None
    assert "died or hung" not in running.output
    assert sorted(len(run_folder(workspace, name).state().attempts) for name in variants) == [0, 1]
