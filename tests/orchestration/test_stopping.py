"""Runs that hang, and every way of stopping a sweep, with real processes and real signals."""

import os
import pty
import signal
import subprocess
import time

import pytest

from langdit.orchestration.messages import STOP_GRACE_SECONDS
from tests.processes import TRAPPED, wait_for
from tests.support import (
    assert_equal_up_to_rounding,
    assert_identical,
    command,
    evaluation_keys,
    run_folder,
    run_here,
    write_sweep,
)

pytestmark = pytest.mark.clusters
ENDLESS = {"train.steps": 100_000, "resources.checkpoint_every": 100_000, "resources.log_every": 1, "train.lr": 1e-4}
SLOW_DISK = """
import time
from langdit import plugins
from langdit.training.checkpoint import Checkpoint
from langdit.training.optimizers import adamw

plugins.optimizer("slow-disk")(adamw)
write = Checkpoint.write
Checkpoint.write = lambda *arguments: time.sleep({seconds}) or write(*arguments)
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_a_run_that_hangs_is_restarted_from_its_checkpoint(workers, tmp_path, scorer, workspace, start, traps):
    """One worker is frozen. Of two, one is stuck in a step and the other in the exchange."""
    settings = {"resources.stall_after": 10, "resources.workers": workers}
    traps.arm("training")
    running = start(command("sweep", "run", write_sweep(tmp_path, scorer, settings | TRAPPED, plugins=["trap.py"])))
    worker = traps.caught("training", running)
    running.wait_for(run_folder(workspace, "R1").checkpoint_steps, "the first checkpoint")
    if workers == 1:
        worker.suspend()
    assert "is tried again (1 of 2): it made no progress" in running.finish()
    folder = run_folder(workspace, "R1")
    log = (workspace / folder.path / "log.txt").read_text()
    assert " in trapped" in log
    assert (" in all_reduce" in log) == (workers == 2)
    assert [each["resumed_from"] for each in folder.state().attempts] == [0, 4]
    assert running.family() == []
    run_here(write_sweep(tmp_path, scorer, name="plain"), "--workspace", tmp_path / "plain")
    assert_same = assert_identical if workers == 1 else assert_equal_up_to_rounding
    assert_same(folder, run_folder(tmp_path / "plain", "R1"))


def on_a_slow_disk(tmp_path, scorer, seconds, settings):
    (tmp_path / "slow.py").write_text(SLOW_DISK.format(seconds=seconds))
    return write_sweep(tmp_path, scorer, ENDLESS | settings | {"train.optimizer": "slow-disk"}, plugins=["slow.py"])


def has_stopped_at_a_checkpoint(workspace):
    folder = run_folder(workspace, "R1")
    return folder.checkpoint_steps()[-1:] == [folder.journal.read()[-1]["step"]]


def test_two_quick_presses_wait_for_a_write_that_is_slower_than_the_least_grace(tmp_path, scorer, workspace, start):
    running = start(
        command("sweep", "run", on_a_slow_disk(tmp_path, scorer, STOP_GRACE_SECONDS + 3, {"resources.keep": 1}))
    )
    running.wait_for(lambda: list(workspace.glob("trials/*/checkpoints/*/manifest.json")), "the first write")
    time.sleep(3)  # For the worker's next report to reach the scheduler.
    for _ in range(2):
        os.killpg(running.process.pid, signal.SIGINT)
        time.sleep(0.2)
    output = running.finish(expect=130)
    assert "One more Ctrl-C" in output
    assert "ended before" not in output
    assert has_stopped_at_a_checkpoint(workspace)


@pytest.mark.parametrize(("grace", "presses"), [(1, 1), (3000, 3)], ids=["out of time", "insisting"])
def test_a_stop_without_a_checkpoint_says_so(grace, presses, tmp_path, scorer, workspace, start):
    running = start(command("sweep", "run", on_a_slow_disk(tmp_path, scorer, 2000, {"resources.stop_grace": grace})))
    running.wait_for(lambda: list(workspace.glob("trials/*/journal/*.json")), "training")
    for said in ("Stopping", "One more", "ended before")[:presses]:
        os.killpg(running.process.pid, signal.SIGINT)
        running.wait_for(lambda said=said: said in running.output, said)
    output = running.finish(expect=130)
    assert "ended before they had stopped" in output
    assert ("resources.stop_grace" in output) == (presses == 1)
    assert run_folder(workspace, "R1").checkpoint_steps() == []
    assert running.family() == []


def test_a_closed_terminal_leaves_a_checkpoint_and_rays_log(tmp_path, scorer, workspace, start):
    terminal, side = pty.openpty()
    name = os.ttyname(side)
    # The first terminal that a session's leader opens becomes its own, so that closing it sends a real SIGHUP.
    words = command("sweep", "run", write_sweep(tmp_path, scorer, ENDLESS))
    # Under nohup, the sweep would inherit an ignored SIGHUP, and rightly go on.
    running = start(["env", "--default-signal=HUP", "bash", "-c", 'exec "$@" <>"$0" >&0 2>&0', name, *words])
    os.set_blocking(terminal, False)

    def trains():
        with pytest.raises(BlockingIOError):
            while True:
                os.read(terminal, 2**16)
        return list(workspace.glob("trials/*/journal/*.json"))

    running.wait_for(trains, "training")
    os.close(side)
    os.close(terminal)
    running.finish(expect=130)
    wait_for(lambda: not running.family(), "everything to end")
    assert has_stopped_at_a_checkpoint(workspace)
    assert next(workspace.glob("logs/ray-*.log")).stat().st_size


def test_a_reader_that_leaves_changes_nothing(tmp_path, scorer, workspace):
    words = command("sweep", "run", write_sweep(tmp_path, scorer), "--debug")
    script = 'set -o pipefail; "$@" 2>&1 | head -1 && "$@" | head -1'
    subprocess.run(["bash", "-c", script, "-", *words], check=True, capture_output=True, timeout=600)
    assert len(evaluation_keys(run_folder(workspace, "R1"))) == 1
