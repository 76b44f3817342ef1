"""A start that hangs or keeps failing ends, with its cause. The faults are planted in Ray's real workers."""

import os

import pytest

from tests.support import command, write_sweep

pytestmark = pytest.mark.clusters
IN_EVERY_WORKER = """
import os, sys, time

def on_event(event, arguments):
    if event == "os.putenv" and arguments[0] == b"MASTER_ADDR" and os.environ.get("RANK") == "1":
        {fault}

if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    sys.addaudithook(on_event)
"""


def planted(folder, source):
    (folder / "planted").mkdir()
    (folder / "planted" / "sitecustomize.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "planted"), os.environ.get("PYTHONPATH")]))}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("os._exit(1)", "a worker's process died as it started"),
        ("time.sleep(3600)", "after 40 s, its workers on 127.0.0.1 had not connected"),
    ],
    ids=["dies", "hangs"],
)
def test_a_worker_that_never_joins_fails_its_run(fault, cause, tmp_path, scorer, workspace, start):
    settings = {"resources.workers": 2, "resources.retries": 0, "resources.stall_after": 4}
    environment = planted(tmp_path, IN_EVERY_WORKER.format(fault=fault))
    running = start(command("sweep", "run", write_sweep(tmp_path, scorer, settings)), environment)
    assert cause in " ".join(running.finish(expect=1).split())
    assert running.family() == []


def test_a_sweep_whose_workers_never_start_ends(tmp_path, scorer, workspace, start):
    source = "import sys, time\nif any(word.endswith('default_worker.py') for word in sys.orig_argv): time.sleep(3600)"
    sweep = write_sweep(tmp_path, scorer, {"resources.stall_after": 0.2})
    running = start(command("sweep", "run", sweep), planted(tmp_path, source))
    assert "for 6 s, Ray held cores for the runs and started no worker" in " ".join(running.finish(expect=1).split())
    assert running.family() == []
